"""`fuse`: what it takes, what it follows, what it refuses, and the rest of PyTorch."""

import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cutenorm
from cutenorm import FusionError, fuse
from cutenorm.planning.execution import recording
from cutenorm.specs.target import Target
from cutenorm.specs.tiling import shared_memory_bound
from cutenorm.tracing import cache, errors

from ..helpers import BF16, DTYPES, FP16, FP32, kernels_of, laid_out, randn

WIDTH = 192


def llama(x, weight, eps=1e-6):
    h = x.float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def gemma(x, weight):
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * (1.0 + weight.float())).type_as(x)


def sandwich(x, r, w, b):
    h = r + gemma(x, w)
    return gemma(h, b), h


def gated_adaln(x, r, w, b):
    gate, scale, shift = r[:, :1], r[:, 1:2], r[:, 2:3]
    h = r + gate * x
    return h, F.layer_norm(h, h.shape[-1:], eps=1e-6) * (1 + scale) + shift


def written_layer_norm(x, r, w, b):
    h = x.float()
    mean = h.mean(-1, keepdim=True)
    return ((h - mean) / torch.sqrt((h - mean).pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * w + b


def in_place(x, r, w, b):
    h = x * w
    h += r
    return F.silu(F.rms_norm(h, (WIDTH,), b), inplace=True)


def with_statistics(x, r, w, b):
    variance, mean = torch.var_mean(x.float(), -1, keepdim=True, correction=0)
    return [(x - mean) * (variance + 1e-5).rsqrt(), mean.squeeze(-1), None, r]


fused_llama = fuse(llama)
BLOCKS = {
    "llama": lambda x, r, w, b: llama(x, w),
    "sandwich": sandwich,
    "gated adaLN": gated_adaln,
    "layer scale": lambda x, r, w, b: (h := r + b * x, F.layer_norm(h, (WIDTH,), w, b)),
    "written layer norm": written_layer_norm,
    "every step in x's dtype": lambda x, r, w, b: x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * w,
    "unbiased": lambda x, r, w, b: w * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-5) + b,
    "normalize": lambda x, r, w, b: F.silu(F.normalize(x, dim=-1) * WIDTH**0.5 * w),
    "l2": lambda x, r, w, b: x * torch.rsqrt((x * x).sum(-1).unsqueeze(-1) + 1e-6),
    "channels": lambda x, r, w, b: F.silu(F.normalize(x.mT, dim=1) * w[:, None]) + r.mT,
    "heads": lambda x, r, w, b: F.rms_norm(x.unflatten(-1, (3, -1)), (64,), w[:64]).flatten(-2),
    "views by size": lambda x, r, w, b: llama(x.reshape(x.shape[0] * x.shape[1], -1), w).view_as(x),
    "a view of a parameter's sum": lambda x, r, w, b: llama(x, (1 + r[:, 0])[:, None]),
    "a number for each row and one for all": lambda x, r, w, b: llama(x * r[..., :1] + r, w) * b[0] + r[:, :1, :1],
    "activations": lambda x, r, w, b: (
        F.gelu(llama(x, w)) * r.tanh() + F.gelu(r, approximate="tanh") * x.sigmoid().relu()
    ),
    "clamp and addcmul": lambda x, r, w, b: torch.addcmul(b, llama(x, w).clamp(-1.5, 1), 3 - r),
    "detached statistic": lambda x, r, w, b: x / x.float().norm(dim=-1, keepdim=True).detach() * w,
    "a transposed result": lambda x, r, w, b: llama(x, w).transpose(0, 1) * r[0, :, None] + b,
    "a reshaped result": lambda x, r, w, b: llama(x, w).flatten(0, 1) * b + r.flatten(0, 1),
    "steps on a permuted result": lambda x, r, w, b: F.silu(llama(x, w).mT * b[:, None], inplace=True),
    "a permuted sum": lambda x, r, w, b: F.layer_norm((x.mT + b[:, None]).mT, (WIDTH,), w),
    "two axes": lambda x, r, w, b: F.layer_norm(x.unflatten(-1, (3, -1)), (3, 64), w.view(3, 64)),
    "in place": in_place,
    "another fused function": lambda x, r, w, b: fused_llama(x + r, w) * b,
    "statistics, None and an argument": with_statistics,
}


def tensors_for(device, dtype=BF16, rows=(4, 33), grad=True):
    shapes = [(*rows, WIDTH), (*rows, WIDTH), (WIDTH,), (WIDTH,)]
    return [randn(*shape, device=device, dtype=dtype, grad=grad) for shape in shapes]


def listed(results):
    return [each for each in (results if isinstance(results, tuple | list) else [results]) if each is not None]


def assert_like_eager(actual, wanted):
    assert type(actual) is type(wanted)
    for ours, theirs in zip(listed(actual), listed(wanted), strict=True):
        assert (ours.shape, ours.dtype, ours.stride()) == (theirs.shape, theirs.dtype, theirs.stride())
        if ours.dtype == FP32:
            torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=2e-5)
        else:
            assert (ours == theirs).float().mean() >= 0.99
            torch.testing.assert_close(ours, theirs, rtol=2**-5, atol=2**-5)


def gradients(function, tensors):
    outputs = listed(function(*tensors))
    incoming = [torch.arange(each.numel()).view(each.shape).sin().to(BF16).to(each) for each in outputs]
    return torch.autograd.grad(outputs, tensors, incoming, allow_unused=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", BLOCKS)
def test_eagers_bits_dtypes_and_strides(device, name, dtype):
    tensors = tensors_for(device, dtype, grad=False)
    assert_like_eager(fuse(BLOCKS[name])(*tensors), BLOCKS[name](*tensors))


@pytest.mark.parametrize("name", BLOCKS)
def test_gradients(device, name):
    tensors = tensors_for(device, FP32)
    for ours, theirs in zip(gradients(fuse(BLOCKS[name]), tensors), gradients(BLOCKS[name], tensors), strict=True):
        assert ours is theirs is None or (ours - theirs).norm() < 1e-5 * theirs.norm()


@pytest.mark.parametrize("layout", ["swapped", "slice", "columns"])
@pytest.mark.parametrize("name", ["llama", "layer scale", "sandwich"])
def test_strides_follow_the_input(device, name, layout):
    function, (x, *others) = fuse(BLOCKS[name]), tensors_for(device, grad=False)
    for each in (x, laid_out(x, layout)):
        assert_like_eager(function(each, *others), BLOCKS[name](each, *others))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sandwich", "layer scale", "written layer norm", "heads"])
def test_one_launch_forward_and_two_backward(name):
    function, tensors = fuse(BLOCKS[name]), tensors_for("cuda")
    assert len(kernels_of(lambda: function(*tensors))) == 1
    outputs = listed(function(*tensors))
    launched = kernels_of(lambda: torch.autograd.grad(outputs, tensors, outputs, retain_graph=True, allow_unused=True))
    assert sum("cutenorm" in kernel for kernel in launched) == 2 and (name == "heads" or len(launched) == 2)


@pytest.mark.parametrize("width", [1, 3, 4097, 2**16, 2**18 + 8])
def test_two_norms_at_every_kind_of_width(device, width):
    def function(x, residual, weight, row_scale):
        total = residual + row_scale * F.rms_norm(x, x.shape[-1:], weight, 0.1)
        return F.silu(llama(total, weight, 0.1)), total

    tensors = [
        randn(*shape, device=device, dtype=FP32, grad=True)
        for shape in ((2, 3, width), (2, 3, width), (width,), (2, 1, 1))
    ]
    assert_like_eager(fuse(function)(*tensors), function(*tensors))
    exact = gradients(function, [each.detach().double().requires_grad_() for each in tensors])
    for ours, wanted in zip(gradients(fuse(function), tensors), exact, strict=True):
        assert (ours - wanted).norm() < 1e-5 * max(wanted.norm(), width**0.5)


def test_the_largest_formula_gets_a_tiling_at_any_width():
    def function(*tensors):
        total = F.layer_norm(sum(tensors[:4]), tensors[0].shape[-1:], *tensors[4:6])
        return total, F.gelu(llama(total, tensors[6])), total * tensors[7], total.tanh()

    for arch in ("sm_86", "sm_90"):
        for width in (8, 129, 1152, 4097, 8192, 11111, 32768, 2**18 + 1):
            shapes = [(70, width)] * 4 + [(width,)] * 4
            tensors = [torch.empty(shape, dtype=FP32, device="meta", requires_grad=True) for shape in shapes]
            with recording(target := Target.named(arch)) as recorder:
                outputs = fuse(function)(*tensors)
                torch.autograd.grad(outputs, tensors, outputs)
            for variant in list(recorder.fastest)[:2]:
                assert (
                    variant.threads <= 1024
                    and shared_memory_bound(variant.spec, variant.tiling) <= target.shared_memory
                )


def test_it_saves_the_fewest_bytes(device):
    def saved_by(function, tensors):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
            outputs = fuse(function)(*tensors)
        return outputs, [tensor.data_ptr() for tensor in saved if tensor.shape == tensors[0].shape]

    x, *others = tensors = tensors_for(device)
    (_, total), saved = saved_by(lambda x, r, w, b: (llama(h := x + r, w), h), tensors)
    assert saved == [total.data_ptr()]
    assert len(saved_by(sandwich, tensors)[1]) == 2
    assert saved_by(BLOCKS["llama"], tensors)[1] == [x.data_ptr()]


def test_a_new_row_count_traces_and_compiles_nothing(monkeypatch):
    traces, function, real = [], fuse(lambda *tensors: sandwich(*tensors)), cache.attempt
    monkeypatch.setattr(cache, "attempt", lambda *arguments: traces.append(arguments) or real(*arguments))
    with recording(Target.named("sm_90")) as recorder:
        for rows in range(2, 40):
            gradients(function, tensors_for("meta", rows=(3, rows)))
    assert len(traces) == 1 and [variant.spec.kernel for variant in recorder.fastest] == [
        "forward",
        "backward",
        "finish",
    ]


OFFSET = 0.25


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.scales, self.bias = nn.LayerNorm(WIDTH), {"branch": 0.3}, None

    def forward(self, x, r):
        y = self.norm(r + self.scales["branch"] * x) + OFFSET
        return y if self.bias is None else y + self.bias


def changes(block, monkeypatch):
    yield
    monkeypatch.setitem(globals(), "OFFSET", 3.5)
    yield
    block.norm.eps = 0.7
    yield
    block.scales["branch"] = -2.5
    yield
    block.norm.weight = nn.Parameter(torch.randn_like(block.norm.weight))
    yield
    block.bias = torch.randn_like(block.norm.weight)
    yield
    block.norm = nn.RMSNorm(WIDTH, device=block.bias.device)
    yield


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_it_follows_what_a_module_reads(device, monkeypatch, compiled):
    torch.compiler.reset()
    block, tensors = Block().to(device), tensors_for(device, FP32)[:2]
    function = torch.compile(fuse(block), backend="aot_eager", fullgraph=True) if compiled else fuse(block)
    for _ in changes(block, monkeypatch):
        assert_like_eager(function(*tensors), block(*tensors))
        ours, theirs = (
            torch.autograd.grad(each(*tensors).sin().sum(), block.norm.weight) for each in (function, block)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_it_follows_arguments_closures_sizes_and_dtypes(device, compiled):
    def function(x, weight, eps, *, center=False):
        x = x - x.mean(-1, keepdim=True) if center else x
        return llama(x, weight, eps) * factor if len(x) < 6 else llama(x, weight) / x.shape[0]

    torch.compiler.reset()
    ours = torch.compile(fuse(function), backend="aot_eager", fullgraph=True) if compiled else fuse(function)
    for rows, width, dtype, eps, center, factor in [  # noqa: B007
        (4, 64, BF16, 1e-6, False, 1.5),
        (4, 64, BF16, 0.5, False, 1.5),
        (4, 64, BF16, 0.5, False, 7.0),
        (4, 64, FP16, 0.5, True, 7.0),
        (7, 64, FP16, 0.5, True, 7.0),
        (9, 128, FP32, 0.5, True, 7.0),
        (1, 128, FP32, 0.5, True, 7.0),
    ]:
        tensors = randn(rows, width, device=device, dtype=dtype), randn(width, device=device, dtype=dtype)
        assert_like_eager(ours(*tensors, eps, center=center), function(*tensors, eps, center=center))


def test_going_back_to_an_earlier_state_compiles_nothing():
    torch.compiler.reset()
    block, tensors = Block(), tensors_for("cpu", FP32)[:2]
    compiled = torch.compile(fuse(block), backend="eager", fullgraph=True)
    for index, bias in enumerate([None, torch.ones(WIDTH)] * 3):
        block.bias = bias
        with torch._dynamo.config.patch(error_on_recompile=index > 1):
            assert_like_eager(compiled(*tensors), block(*tensors))


def test_a_tensor_that_becomes_none_is_followed():
    block, tensors = Block(), tensors_for("cpu", FP32)[:2]
    function = fuse(block)
    for bias in (torch.ones(WIDTH), None):
        block.bias = bias
        assert_like_eager(function(*tensors), block(*tensors))


def test_it_keeps_no_module_alive():
    block = Block()
    fuse(block)(*tensors_for("cpu", FP32)[:2])
    block = weakref.ref(block)
    gc.collect()
    assert block() is None


@pytest.mark.parametrize("name", ["layer scale", "every step in x's dtype", "normalize"])
def test_autocast(device, name):
    function, tensors = fuse(BLOCKS[name]), tensors_for(device, grad=False)
    for enabled in (False, True, False):
        with torch.autocast(device, BF16, enabled):
            assert_like_eager(function(*tensors), BLOCKS[name](*tensors))


@pytest.mark.parametrize("name", ["sandwich", "heads"])
def test_compile_with_changing_row_counts(device, name):
    torch.compiler.reset()
    function = fuse(BLOCKS[name])
    compiled = torch.compile(function, fullgraph=True, dynamic=True)
    for index, rows in enumerate((5, 17, 300)):
        tensors = tensors_for(device, rows=(2, rows))
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            actual = [*listed(compiled(*tensors)), *gradients(compiled, tensors)]
        wanted = [*listed(function(*tensors)), *gradients(function, tensors)]
        torch.testing.assert_close(actual, wanted, rtol=0, atol=0)


fused_sandwich = fuse(sandwich)


class Exported(nn.Module):
    def forward(self, x, r, w, b):
        return fused_sandwich(x, r, w, b)


@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(device, strict):
    rows, file = {1: torch.export.Dim("rows")}, io.BytesIO()
    arguments = tuple(tensors_for(device))
    program = torch.export.export(Exported(), arguments, dynamic_shapes=(rows, rows, None, None), strict=strict)
    assert str(program.graph).count("torch.ops.cutenorm") == 1 and "aten" not in str(program.graph)
    torch.export.save(program, file)
    loaded, tensors = torch.export.load(file).module(), tensors_for(device, rows=(4, 9))
    torch.testing.assert_close(loaded(*tensors), fused_sandwich(*tensors), rtol=0, atol=0)
    torch.testing.assert_close(gradients(loaded, tensors), gradients(fused_sandwich, tensors), rtol=0, atol=0)


@pytest.mark.gpu
def test_the_first_call_may_be_captured():
    function, tensors, graph = fuse(sandwich), tensors_for("cuda", grad=False), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = function(*tensors)
    tensors[0].normal_()
    graph.replay()
    assert_like_eager(outputs, sandwich(*tensors))


def test_no_rows_and_inference_mode(device):
    with torch.inference_mode():
        for rows in ((0, 3), (2, 5)):
            tensors = tensors_for(device, rows=rows, grad=False)
            torch.testing.assert_close(fuse(sandwich)(*tensors), sandwich(*tensors), rtol=2**-5, atol=2**-5)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def endless(x, w):
    while True:
        x = x + w


REFUSED = {
    "aten.sin": lambda x, w: llama(x, w).sin(),
    "aten.matmul": lambda x, w: llama(x, w) @ w,
    "aten.softmax": lambda x, w: x.softmax(-1),
    "aten.item": lambda x, w: x * w[0].item(),
    "aten.is_nonzero": lambda x, w: x if w[0] > 0 else w,
    "aten.pow with exponent 4": lambda x, w: x.pow(4),
    "aten.add_ on an argument": lambda x, w: llama(x.add_(w), w),
    "aten.mul under no_grad or in a custom autograd.Function": lambda x, w: llama(Doubled.apply(x), w),
    "aten.mean over 3 axes": lambda x, w: x / x.mean(),
    "aten.mean along axis -2, after a reduction along axis -1": lambda x, w: llama(x, w).mean(1, keepdim=True),
    "aten.mul on aten.select of a result": lambda x, w: llama(x, w)[..., 0] * 2,
    "aten.slice of a result, other than in a rotation": lambda x, w: llama(x, w)[..., :8] * 2,
    "aten.cat other than to join the pairs": lambda x, w: torch.cat(llama(x, w).chunk(2, -1)[::-1], -1),
    "aten.to .*with a result of int32": lambda x, w: llama(x, w).int(),
    "aten.dropout of a tensor that is broadcast": lambda x, w: llama(x, F.dropout(w)),
    "result 1 has neither": lambda x, w: (llama(x, w), w + 1),
    "result 0 is a dict": lambda x, w: {"y": llama(x, w)},
    "computes nothing": lambda x, w: x,
    f"at most {errors.MOST_OPS} ops": endless,
    "at most 3 norms": lambda x, w: llama(llama(F.layer_norm(F.normalize(x, dim=-1), (WIDTH,)), w), w),
    "at most 6 results": lambda x, w: tuple(x * number for number in range(7)),
    "at most 6 reductions": lambda x, w: sum((x * number).sum(-1, keepdim=True) for number in range(7)) * x,
    "at most 16 tensors": lambda x, w: sum(x * w[index] for index in range(16)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_it_cannot_take_is_named(device, message):
    x, _, weight, _ = tensors_for(device, grad=False)
    before = x.clone()
    with pytest.raises(FusionError, match=message):
        fuse(REFUSED[message])(x, weight)
    assert torch.equal(x, before)


def test_bad_arguments_are_named(device):
    x, _, weight, _ = tensors_for(device)
    with pytest.raises(FusionError, match="weight is a Linear"):
        fuse(llama)(x, nn.Linear(1, 1))
    with pytest.raises(RuntimeError, match="broadcast|must match"):
        fuse(llama)(x, weight[:7])
    with pytest.raises(TypeError, match="function must be callable"):
        cutenorm.fuse(3)


def test_a_transformers_module_as_it_is(device):
    from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
    from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

    x = tensors_for(device, grad=False)[0]
    for module in (Gemma3RMSNorm(WIDTH), Qwen3RMSNorm(WIDTH)):
        nn.init.normal_(module.to(device, BF16).weight)
        assert_like_eager(fuse(module)(x), module(x))


def test_a_post_norm_saves_its_sum_in_place_of_both_terms(device):
    def function(x, r, w, b):
        return F.layer_norm(x + r, (WIDTH,), w, b)

    y = fuse(function)(*(tensors := tensors_for(device)))
    (saved,) = [each for each in y.grad_fn.saved_tensors if each.shape == y.shape]
    assert torch.equal(saved, tensors[0] + tensors[1])

    def penalty_gradients(norm):
        (dx,) = torch.autograd.grad(norm(*tensors).sin().sum(), tensors[0], create_graph=True)
        return torch.autograd.grad(dx.square().sum(), tensors)

    tensors = tensors_for(device, FP32)
    torch.testing.assert_close(penalty_gradients(fuse(function)), penalty_gradients(function), rtol=1e-3, atol=1e-3)
