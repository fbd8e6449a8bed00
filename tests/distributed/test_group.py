"""`group=`: each rank's shard against float64 on the whole tensor, with uneven and empty shards."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import cutenorm
from perf.sharded import MIRRORED, mirrored_ranks

from ..helpers import BF16, FP32, long_except
from ..interpreter import interpreted
from .ranks import (
    EPS,
    across_heads,
    assert_near,
    groups_with_silu,
    in_float64,
    layer,
    rms,
    run_on_ranks,
    sending,
    total,
)

# Each rank's columns, pixel rows or heads, by the number of ranks.
WIDTHS = {2: (64, 64), 3: (40, 1, 23), 4: (0, 24, 0, 72)}
HEADS = {2: ((4, 4), (1, 1)), 3: ((2, 1, 3), (1, 0, 1)), 4: ((0, 2, 2, 1), (0, 0, 1, 1))}
ROWS, SHARES = 15, {FP32: 2e-6, BF16: 2**-7}


class Sharded:
    """A whole tensor, and how the ranks share out one of its axes. With no axis, every rank has all of it."""

    def __init__(self, shape, axis=None, sizes=None, trains=True, mean=0.0):
        self.axis, self.sizes = axis, sizes or WIDTHS[dist.get_world_size()]
        self.whole = (
            (torch.randn([sum(self.sizes) if each is None else each for each in shape]) + mean).to(BF16).float()
        )
        self.whole.requires_grad_(trains)

    def own(self, tensor):
        return tensor if self.axis is None else tensor.split(self.sizes, self.axis)[dist.get_rank()]


def compare(ours, reference, given, outputs, device, dtype=FP32, forward=(None,), backward=(None,), traffic=sending):
    """`outputs` are shaped and sharded as the results are, and serve as their gradients."""
    exact = in_float64([each.whole for each in given])
    shards = [
        each.own(each.whole).detach().to(device, dtype).requires_grad_(each.whole.requires_grad) for each in given
    ]
    wanted = reference(*exact)
    with traffic(*forward):
        actual = ours(*shards, group=dist.group.WORLD)
    actual, wanted = ([each] if isinstance(each, torch.Tensor) else each for each in (actual, wanted))
    for own, whole, like in zip(actual, wanted, outputs, strict=True):
        assert own.dtype == dtype
        assert_near(own, like.own(whole), SHARES[dtype], whole)
    incoming = [each.own(each.whole.detach()).to(device, dtype) for each in outputs]
    with traffic(*backward):
        torch.autograd.backward(actual, incoming)
    torch.autograd.backward(wanted, [each.whole.detach().double() for each in outputs])
    for each, shard, whole in zip(given, shards, exact, strict=True):
        if whole.requires_grad:  # What all ranks hold gets this rank's share.
            gradient = total(shard.grad.float()) if each.axis is None else shard.grad
            assert_near(gradient, each.own(whole.grad), 4 * SHARES[dtype], whole.grad)


def rows(count=1, **options):
    return [Sharded((3, ROWS // 3, None), -1, **options) for _ in range(count)]


def columns(count=1):
    return [Sharded((None,), 0) for _ in range(count)]


def message(numbers, count=ROWS):
    """Returns the bytes of so many numbers for each row, and of one width."""
    return (4 * (numbers * count + 1),)


def check_norms(device):
    for dtype in (FP32, BF16):
        sizes = {"forward": message(1), "backward": message(1)}
        compare(partial(cutenorm.rmsnorm, eps=EPS), rms, rows() + columns(), rows(), device, dtype, **sizes)
    sizes = {"forward": message(2), "backward": message(2)}
    compare(partial(cutenorm.layernorm, eps=EPS), layer, rows() + columns(2), rows(), device, **sizes)
    channels = [Sharded((2, None, 8), 1) for _ in range(2)]
    ours, reference = partial(cutenorm.layernorm, eps=EPS, dim=1), lambda x, w: layer(x, w[:, None], axes=1)
    compare(ours, reference, channels[:1] + columns(), channels[1:], device)


def check_adds(device):
    def gated(x, residual, weight, gate, x_scale, group):
        return cutenorm.add_rmsnorm(x, residual, weight, EPS, gate=gate, gate_first=True, x_scale=x_scale, group=group)

    def reference(x, residual, weight, gate, x_scale):
        return rms((x * x_scale + residual) * F.silu(gate), weight), x * x_scale + residual

    compare(gated, reference, [*rows(2), *columns(), *rows(), Sharded((3, 1, 1))], rows(2), device)
    ours, reference = partial(cutenorm.add_layernorm, eps=EPS), lambda x, r, w, b: (layer(x + r, w, b), x + r)
    compare(ours, reference, rows(2) + columns(2), rows(2), device)


def group_norm(x, weight, bias, pre_bias, group):
    return cutenorm.group_norm(x, 4, weight, bias, EPS, activation="silu", pre_bias=pre_bias, group=group)


def images():
    return [Sharded((2, 16, None, 8), 2), Sharded((16,)), Sharded((16,)), Sharded((2, 16))]


def check_group_norm(device):
    def channels_last(x, *others, group):
        return group_norm(x.contiguous(memory_format=torch.channels_last), *others, group)

    for ours in (group_norm, channels_last):
        compare(ours, groups_with_silu, images(), images()[:1], device, forward=message(2, 8), backward=message(2, 8))


def heads():
    counts = HEADS[dist.get_world_size()]
    q_and_k = [Sharded((ROWS, None, 16), 1, each) for each in counts]
    return [*q_and_k, *(Sharded((None, 16), 0, each) for each in counts)] + [
        Sharded((ROWS, 16), trains=False) for _ in range(2)
    ]


def check_q_and_k(device):
    ours, both = partial(cutenorm.qk_norm_rope, across_heads=True), (2 * message(1)[0],)
    compare(ours, across_heads, heads(), heads()[:2], device, forward=both, backward=both)
    given = [each.own(each.whole).detach().to(device).clone() for each in heads()]
    wanted = ours(*given, group=dist.group.WORLD)
    ours(*given, inplace=True, group=dist.group.WORLD)
    torch.testing.assert_close(given[:2], list(wanted), rtol=0, atol=0)


def check_a_large_mean(device):
    (x,), group = rows(), dist.group.WORLD
    whole = x.whole.detach() + 30000.0
    y = cutenorm.layernorm(x.own(whole).to(device), eps=EPS, group=group)
    assert_near(y, x.own(layer(whole.double())), 2e-3, torch.ones(()))  # Half a step of the mean in fp32.
    assert not cutenorm.layernorm(x.own(torch.full_like(whole, 12345.678)).to(device), group=group).any()


def check_all_ranks_get_the_same_statistics(device):
    (x,) = rows(mean=3.0)
    whole = x.whole.detach().clone()
    for shard in whole.split(x.sizes, -1):
        shard[..., :1] = 0.3
    firsts = [None] * dist.get_world_size()
    dist.all_gather_object(firsts, cutenorm.layernorm(x.own(whole).to(device), group=dist.group.WORLD)[..., :1].cpu())
    assert all(torch.equal(each, firsts[1]) for each in firsts if each.numel())


def check_second_derivatives(device):
    def penalty(function, x, weight, dy):
        (dx,) = torch.autograd.grad(function(x, weight), x, dy, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (x, weight))

    given = rows() + columns() + rows(trains=False)
    shards = [each.own(each.whole).detach().to(device).requires_grad_(each.whole.requires_grad) for each in given]
    actual = penalty(partial(cutenorm.layernorm, eps=EPS, group=dist.group.WORLD), *shards)
    for own, whole, like in zip(actual, penalty(layer, *in_float64(each.whole for each in given)), given, strict=False):
        assert_near(own, like.own(whole), 2e-5, whole)


def check_dropout(device):
    x = torch.ones(ROWS, 64, device=device, requires_grad=True)
    y, kept = cutenorm.add_rmsnorm(x, None, dropout_p=0.5, group=dist.group.WORLD)
    masks = [None] * dist.get_world_size()
    dist.all_gather_object(masks, kept.detach().cpu())
    assert 0.35 < (masks[0] == masks[1]).float().mean() < 0.65  # The ranks have one seed.
    assert_near(y, rms(torch.cat(masks, -1).double()).split(64, -1)[dist.get_rank()], 2e-6)
    assert torch.equal(torch.autograd.grad(y, x, torch.randn_like(y))[0] != 0, kept != 0)


def check_bad_arguments(device):
    """Only one rank makes these calls, so a collective that started would never end."""
    x, group, others = torch.ones(4, 2, 8, device=device), dist.group.WORLD, dist.new_group([1])
    table, rope = x[:, 0].clone(), partial(cutenorm.qk_norm_rope, group=group)
    calls = {
        "weight has shape": lambda: cutenorm.rmsnorm(x, x[0, 0, 1:], group=group),
        "eps must be": lambda: cutenorm.layernorm(x, eps=-1.0, group=group),
        "residual has shape": lambda: cutenorm.add_rmsnorm(x, x[1:], group=group),
        "bias is on meta": lambda: cutenorm.layernorm(x, None, x[0, 0].to("meta"), group=group),
        "num_groups is 3": lambda: cutenorm.group_norm(x, 3, group=group),
        "group must be a process group that holds this rank": lambda: cutenorm.rmsnorm(x, group=others),
        "group needs across_heads": lambda: rope(x, x, None, None, table, table),
        "k_weight has shape": lambda: rope(x, x, None, x[0, 0], table, table, across_heads=True),
        "overlaps": lambda: rope(x, x, None, None, table, table, across_heads=True, inplace=True),
    }
    for complaint, call in calls.items() if dist.get_rank() == 0 else ():
        with sending(), pytest.raises((ValueError, TypeError), match=complaint):
            call()


def check_compiled(device):
    def compiled(function, backend):
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, backend=backend)

    run = partial(compare, device=device, traffic=lambda *sizes: nullcontext())
    ours, reference = partial(cutenorm.add_layernorm, eps=EPS), lambda x, r, w, b: (layer(x + r, w, b), x + r)
    run(compiled(lambda *all, group: ours(*all, group=group), "inductor"), reference, rows(2) + columns(2), rows(2))
    run(compiled(group_norm, "aot_eager"), groups_with_silu, images(), images()[:1])
    rope = compiled(lambda *all, group: cutenorm.qk_norm_rope(*all, across_heads=True, group=group), "aot_eager")
    run(rope, across_heads, heads(), heads()[:2])
    norm = compiled(lambda x, group: cutenorm.rmsnorm(x, eps=EPS, group=group), "aot_eager")
    for count in (5, 7, 9):
        run(norm, rms, *([Sharded((count, None), 1)] for _ in range(2)))
    torch.compiler.reset()  # With dynamic shapes, the graphs of jobs of every size look alike to torch's cache.
    run(torch.compile(group_norm, fullgraph=True, dynamic=True), groups_with_silu, images(), images()[:1])


CHECKS = [
    check_norms, check_adds, check_group_norm, check_q_and_k, check_a_large_mean,
    check_all_ranks_get_the_same_statistics, check_second_derivatives, check_dropout, check_bad_arguments,
]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3, 4])
def test_ranks(device, size, tmp_path):
    run_on_ranks(size, tmp_path, CHECKS, device)


def check_a_large_mean_in_the_kernels(device):
    with interpreted("sm_90"):
        check_a_large_mean(device)


@pytest.mark.slow
def test_the_kernels_with_a_large_mean(tmp_path):
    run_on_ranks(4, tmp_path, [check_a_large_mean_in_the_kernels])


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("size", [2, 4])
def test_ranks_that_compile(device, size, tmp_path):
    run_on_ranks(size, tmp_path, [check_compiled], device)


SMALL = {"rows": (5, 72), "heads": (5, 2, 16), "image": (2, 32, 6, 8)}


def mirrored_results(name, device):
    case = MIRRORED[name]
    torch.manual_seed(0)
    tensors = [
        each.float().to(device).requires_grad_(each.requires_grad) for each in case.inputs(SMALL[case.kind], "cpu")
    ]
    with mirrored_ranks(3) as group:
        outputs = case.ours(*tensors, group=group)
        leaves = [each for each in tensors if each.requires_grad]
        return [each.cpu() for each in (*outputs, *torch.autograd.grad(outputs, leaves, [y.sin() for y in outputs]))]


@pytest.mark.parametrize("name", long_except(["LayerNorm", "GroupNorm"], MIRRORED))
def test_the_kernels_of_each_stage(name):
    with interpreted("sm_90"):
        actual = mirrored_results(name, "cpu")
    torch.testing.assert_close(actual, mirrored_results(name, "cpu"), rtol=1e-4, atol=1e-4)
