"""Formulas that join, pad, slice, sum a short axis or index, against eager torch."""

import io

import pytest
import torch
import torch.nn.functional as F

import cutenorm
from cutenorm import FusionError, fuse
from perf.blocks import TABLES
from perf.model_blocks import BY_NAME, ModelBlock, rotate_half

from ..helpers import BF16, FP32, assert_same_results, long_except, randn
from ..interpreter import interpreted
from .test_fuse import assert_like_eager, listed

SHAPES = {
    **dict.fromkeys(("joined_tokens", "split_tokens", "indexed", "chosen"), (2, 19, 72)),
    **dict.fromkeys(("joined_rope", "across_heads", "lone_rope", "hyper_connection"), (2, 17, 4, 32)),
    **dict.fromkeys(("zero_pad", "cached_pad", "repeated_pad", "zero_pad_last", "cached_pad_last"), (2, 64, 3, 4, 8)),
    "experts": (21, 8, 64),
    "three_norms": (21, 64),
    "two_widths": (21, 96),
}


def rms(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def by_channel(x):
    return F.normalize(x, dim=1)


def in_groups(x):
    return F.silu(F.group_norm(x, 4))


def first_frame_repeated(norm):
    def function(x):
        y = norm(x)
        return torch.cat([y[:, :, :1]] * 2 + [y], 2)

    return function


def with_cache(x, cache):
    y = by_channel(x)
    return F.pad(torch.cat([cache, y], 2), (1, 1, 1, 1)), y[:, :, -2:].clone()


def both_edges(x):
    y = in_groups(x)
    return F.pad(torch.cat([y[:, :, :1].repeat(1, 1, 2, 1, 1), y, y[:, :, -1:]], 2), (1, 2, 0, 1))


def reshaped_between(x, r):
    total = x + r
    return rms(total.flatten(0, 1)), total


def patches(x, bias, w):
    total = x + bias[:, None, None]
    return rms(total.flatten(2).transpose(1, 2)) * w, total


def streams_one_by_one(r, x, p):
    streams = [r[:, k] + p[:, k, None] * x for k in range(4)]
    return torch.stack(streams, 1), rms(sum(streams))


def partly_rotated(x, cos, sin):
    return torch.cat([x[..., :16] * cos + rotate_half(x[..., :16]) * sin, x[..., 16:]], -1)


def rotated_rows(x, cos, sin):
    n = rms(x)
    return torch.cat([n[:, :3], n[:, 3:] * cos + rotate_half(n[:, 3:]) * sin], 1)


def heads_moved(x, w, cos, sin):
    n = (rms(x) * w).unflatten(-1, (4, 16)).transpose(1, 2)
    return n * cos + rotate_half(n) * sin


def picked_chunks(x, table, index):
    scale, shift = table.index_select(0, index).chunk(2, -1)
    return rms(x) * (1 + scale) + shift


VIDEO, TOKENS, FEW = (2, 16, 3, 4, 8), (2, 11, 64), (2, 3, 64)
# Each has its arguments' shapes. "cos" stands for a table of that shape, and "index" and "mask" for such a tensor.
OTHERS = {
    "a repeated frame": (first_frame_repeated(by_channel), VIDEO),
    "a repeated frame in groups": (first_frame_repeated(in_groups), VIDEO),
    "both edges and zeros": (both_edges, VIDEO),
    "an uneven pad of groups": (lambda x: F.pad(in_groups(x), (3, 2, 1, 0)), (2, 8, 19, 24)),
    "a cache in and out": (with_cache, VIDEO, (2, 16, 2, 4, 8)),
    "a cache in groups": (lambda x, cache: torch.cat([cache, in_groups(x)], 2), VIDEO, (2, 16, 2, 4, 8)),
    "a cat before the norm": (lambda a, b, p: rms(torch.cat([a, b], 1) + p), FEW, TOKENS, (14, 64)),
    "a class token": (lambda c, x: rms(torch.cat([c.expand(2, -1, -1), x], 1)), (1, 1, 64), TOKENS),
    "a cat of equal parts": (lambda a, b: torch.cat([rms(a), rms(b)], 0), TOKENS, TOKENS),
    "a cat of columns": (lambda a, b: torch.cat([rms(a), rms(b)], -1), TOKENS, (2, 11, 24)),
    "a cat of three": (lambda a, b, c: torch.cat([a, rms(b), c * 2], 1), FEW, TOKENS, (2, 5, 64)),
    "a slice of a cat": (lambda a, b: torch.cat([a, rms(b)], 1)[:, 2:9] * 3, FEW, TOKENS),
    "a transposed cat": (lambda a, b: rms(torch.cat([a, b], 1).transpose(0, 1)), FEW, TOKENS),
    "slices with a gap": (lambda x: (rms(x[:, :3]), rms(x[:, 5:9])), TOKENS),
    "slices that overlap": (lambda x: (rms(x[:, :6]), rms(x[:, 2:])), TOKENS),
    "a gate beside x": (lambda x: rms(x[..., :32]) * F.silu(x[..., 32:]), TOKENS),
    "one sample": (lambda x, w: rms(x)[1] * w, TOKENS, (64,)),
    "a reshape between": (reshaped_between, TOKENS, TOKENS),
    "patches": (patches, (2, 64, 3, 4), (64,), (64,)),
    "a mean of streams": (lambda x: rms(x.mean(2)), (2, 11, 4, 64)),
    "experts and a reshape": (lambda y, p, r: rms(r + (y * p).sum(1).view(r.shape)), (22, 2, 64), (22, 2, 1), TOKENS),
    "shared mixing weights": (lambda y, p: rms((y * p).sum(1)), (22, 3, 64), (3, 1)),
    "streams one by one": (streams_one_by_one, (11, 4, 64), (11, 64), (11, 4)),
    "a part rotates": (partly_rotated, TOKENS, ("cos", 11, 16), ("cos", 11, 16)),
    "some rows rotate": (rotated_rows, TOKENS, ("cos", 8, 64), ("cos", 8, 64)),
    "heads moved": (heads_moved, TOKENS, (64,), ("cos", 11, 16), ("cos", 11, 16)),
    "picked chunks": (picked_chunks, TOKENS, (5, 128), ("index", 11)),
    "picked sums": (lambda x, t, i: rms(x) * (1 + t)[i], TOKENS, (5, 64), ("index", 2, 11)),
    "picked rows alone": (lambda t, i: rms(t[i]), (5, 64), ("index", 2, 11)),
    "a mask of rows": (lambda x, m: rms(x).masked_fill(m[..., None], 0), TOKENS, ("mask", 2, 11)),
    "a mask of elements": (lambda x, r, m: rms(torch.where(~m, x, r)), TOKENS, TOKENS, ("mask", *TOKENS)),
    "a comparison": (lambda x, r: rms(torch.where(x >= r, x, 0.25 * r)), TOKENS, TOKENS),
}
NAMES = [*SHAPES, *OTHERS]
QUICK = ["split_tokens", "joined_rope", "cached_pad", "repeated_pad", "hyper_connection", "indexed", "chosen"]


def case(name, device, dtype=BF16):
    """Returns a function and its arguments. Those that can have a gradient ask for one."""
    if name in SHAPES:
        block = ModelBlock(name, SHAPES[name])
        given = {
            key: each.to(dtype) if each.is_floating_point() else each for key, each in block.inputs(device).items()
        }
        return block.function, [each.requires_grad_(key not in TABLES) for key, each in given.items()]
    function, *shapes = OTHERS[name]
    makers = {
        "cos": lambda *shape: randn(*shape, device=device, dtype=dtype),
        "index": lambda *shape: torch.randint(5, shape, device=device),
        "mask": lambda *shape: torch.rand(shape, device=device) < 0.5,
    }
    return function, [
        makers[shape[0]](*shape[1:]) if shape[0] in makers else randn(*shape, device=device, dtype=dtype, grad=True)
        for shape in shapes
    ]


def with_gradients(function, tensors, create_graph=False):
    outputs, leaves = listed(function(*tensors)), [each for each in tensors if each.requires_grad]
    incoming = [torch.arange(each.numel()).view(each.shape).sin().to(BF16).to(each) for each in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, incoming, create_graph=create_graph)]


def as_float64(tensors):
    return [
        each.detach().double().requires_grad_(each.requires_grad) if each.is_floating_point() else each
        for each in tensors
    ]


def assert_near(ours, theirs, share):
    for index, (own, other) in enumerate(zip(ours, theirs, strict=True)):
        assert own.shape == other.shape and (own - other).norm() <= share * other.norm(), f"tensor {index}"


def test_every_raced_block_is_tested():
    assert BY_NAME.keys() <= SHAPES.keys()


@pytest.mark.filterwarnings("error:cutenorm runs")
@pytest.mark.parametrize("name", NAMES)
def test_results_are_eagers(device, name):
    function, tensors = case(name, device)
    assert_like_eager(fuse(function)(*tensors), function(*tensors))


@pytest.mark.parametrize("name", NAMES)
def test_gradients(device, name):
    function, tensors = case(name, device, FP32)
    assert_near(with_gradients(fuse(function), tensors), with_gradients(function, as_float64(tensors)), 1e-5)


@pytest.mark.parametrize("name", long_except(["split_tokens", "indexed", "both edges and zeros"], NAMES))
def test_second_derivatives(name):
    function, tensors = case(name, "cpu", FP32)

    def penalty_gradients(function, tensors):
        penalty = sum(each.sin().sum() for each in with_gradients(function, tensors, create_graph=True))
        return torch.autograd.grad(penalty, [each for each in tensors if each.requires_grad])

    assert_near(penalty_gradients(fuse(function), tensors), penalty_gradients(function, as_float64(tensors)), 1e-3)


@pytest.mark.parametrize("name", ["split_tokens", "hyper_connection", "cached_pad", "indexed", "slices with a gap"])
def test_one_gradient_at_a_time(device, name):
    function, tensors = case(name, device, FP32)
    for leaf in (each for each in tensors if each.requires_grad):
        given = [each if each is leaf else each.detach() for each in tensors]
        for position in range(len(listed(function(*given)))):
            ours, theirs = (listed(each(*given))[position] for each in (fuse(function), function))
            if theirs.requires_grad:
                assert_near(*(torch.autograd.grad(each.sin().sum(), leaf) for each in (ours, theirs)), 1e-4)


@pytest.mark.parametrize("name", long_except(QUICK, NAMES))
def test_the_kernels_give_the_cpu_implementations_results(name):
    function, tensors = case(name, "cpu")
    with interpreted("sm_90") as launched:
        actual = with_gradients(fuse(function), tensors)
    assert launched
    assert_same_results(actual, with_gradients(fuse(function), tensors))


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "indexed"])
def test_autograd_copies_no_slice(name):
    function, tensors = case(name, "cpu")
    results = listed(fuse(function)(*tensors))
    pending, steps = [each.grad_fn for each in results], set()
    while pending:
        steps.add(type(step := pending.pop()).__name__)
        pending += [each for each, _ in step.next_functions if each]
    assert not [each for each in steps if each.startswith(("Cat", "Slice", "Select", "Split", "Unbind", "Constant"))]


@pytest.mark.parametrize(
    "name", long_except(["split_tokens"], ["split_tokens", "hyper_connection", "indexed", "zero_pad"])
)
def test_with_the_rest_of_torch(device, name, fresh_dynamo):
    function, tensors = case(name, device, FP32)
    fused, wanted = fuse(function), with_gradients(function, tensors)
    assert_near(with_gradients(torch.compile(fused, fullgraph=True), tensors), wanted, 1e-4)

    class Model(torch.nn.Module):
        def forward(self, *arguments):
            return fused(*arguments)

    torch.export.save(torch.export.export(Model(), tuple(tensors)), file := io.BytesIO())
    assert_near(with_gradients(torch.export.load(file).module(), tensors), wanted, 1e-4)

    batch, axes = [torch.stack([tensors[0], tensors[0] * 2]), *tensors[1:]], (0, *[None] * len(tensors[1:]))
    assert_near(*(with_gradients(torch.vmap(each, axes), batch) for each in (fused, function)), 1e-4)


@pytest.mark.parametrize("name", ["experts", "hyper_connection", "indexed", "joined_tokens"])
def test_other_sizes_of_a_traced_function(device, name):
    fused = fuse(BY_NAME[name])
    for rows in (9, 30, 4, 1, 30):
        shape = (rows, *SHAPES[name][1:]) if name == "experts" else (2, rows, *SHAPES[name][2:])
        tensors = [
            each.float() if each.is_floating_point() else each
            for each in ModelBlock(name, shape).inputs(device).values()
        ]
        assert_near(listed(fused(*tensors)), listed(BY_NAME[name](*tensors)), 1e-5)


def check_indices_out_of_range(device):
    table, x = randn(7, 64, device=device, grad=True), randn(6, 64, device=device)
    index = torch.tensor([0, -1, -5, 5, -6, 2**40], device=device)
    y = fuse(lambda x, table, index: rms(x) * table[index])(x, table[1:6], index)
    assert_like_eager(y[:3], rms(x[:3]) * table[1:6][index[:3]])
    assert not y[3:].any()
    (gradient,) = torch.autograd.grad(y, table, torch.ones_like(y))
    assert gradient.any(-1).tolist() == [False, True, False, False, False, True, False]


def test_an_index_out_of_range_reads_zeros(device):
    check_indices_out_of_range(device)


@pytest.mark.parametrize("rows", [6, 100])
def test_a_row_that_many_tokens_pick_sums_their_gradients_in_fp32(device, rows):
    x, table = randn(4096, 8, device=device), randn(rows, 8, device=device, grad=True)
    y = cutenorm.fuse(lambda x, table, index: F.rms_norm(x, (8,)) + table[index])(x, table, x.new_ones(4096).long())
    assert torch.autograd.grad(y, table, torch.ones_like(y))[0][1].tolist() == [4096] * 8


def test_an_index_out_of_range_reads_no_memory():
    with interpreted("sm_90"):
        check_indices_out_of_range("cpu")


REFUSED = {
    "no step after a pad": lambda x: F.pad(rms(x), (0, 0, 1, 0)) + 1,
    "pads with zeros": lambda x: F.pad(rms(x), (0, 0, 1, 0), value=1.0),
    "negative size": lambda x: F.pad(rms(x), (0, 0, -1, 0)),
    "parts of a `cat`": lambda x: rms(torch.cat([x, x[..., :8] * 2], -1)),
    "at most 4 shapes of rows": lambda x: torch.cat([rms(x[:, :count]) for count in range(1, 6)], 1),
    "only a rotation and pointwise steps": lambda x: rms(rms(x).unflatten(-1, (4, -1))),
    "is a mask": lambda x: rms(x) > 0,
    "which bfloat16 does not hold": lambda x: torch.where(x > 0.1, rms(x), x),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_it_cannot_take_is_named(message):
    with pytest.raises(FusionError, match=message):
        fuse(REFUSED[message])(randn(*TOKENS, device="cpu"))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("[-2,3,14,14", "[-2,2,13,14", "overlap"),
        ("[-2,3,14,14", "[-2,4,15,14", "impossible"),
        ("14,14", "14,15", "two sizes"),
    ],
)
def test_damaged_windows_are_refused(old, new, complaint):
    function, tensors = case("a cat before the norm", "cpu")
    program = torch.export.export(
        type("Model", (torch.nn.Module,), {"forward": lambda _, *given: fuse(function)(*given)})(), tuple(tensors)
    )
    (text,) = [each for node in program.graph.nodes for each in node.args if isinstance(each, str)]
    assert old in text
    with pytest.raises(cutenorm.FormulaError, match=complaint):
        torch.ops.cutenorm._evaluate(tensors, -1, text.replace(old, new), [1e-6])
