"""DTensors that are sharded along the normalised axis: placements, values and collectives, through every way in."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DeviceMesh, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

import cutenorm
from cutenorm.backend import fusing

from ..helpers import long_except
from .ranks import EPS, across_heads, assert_near, groups_with_silu, in_float64, layer, rms, run_on_ranks, sending

R, LAST = Replicate(), Shard(2)


def line_of(device):
    return DeviceMesh.from_group(dist.group.WORLD, device)


def shards_of(whole, mesh, placements):
    """It sends nothing, since every rank has the whole tensor."""
    placements = placements if isinstance(placements, tuple) else (placements,)
    return distribute_tensor(whole.detach().to(mesh.device_type), mesh, placements, src_data_rank=None)


def assert_like_whole(actual, wanted, share):
    summed = [R if each.is_partial() else each for each in actual.placements]
    own = shards_of(wanted, actual.device_mesh, tuple(summed)).to_local().cpu()
    assert actual.shape == wanted.shape
    assert_near(actual.detach().redistribute(placements=summed).to_local(), own, share, wanted)


def compare(ours, reference, mesh, *given, collectives=1, frozen=0):
    """Each of `given` is a shape and its placements. The last `frozen` of them get no gradient."""
    wholes = [torch.randn(shape, requires_grad=at < len(given) - frozen) for at, (shape, _) in enumerate(given)]
    shards = [
        shards_of(whole, mesh, placements).requires_grad_(whole.requires_grad)
        for whole, (_, placements) in zip(wholes, given, strict=True)
    ]
    exact, trained = in_float64(wholes), slice(len(given) - frozen)
    counted = nullcontext if collectives is None else partial(sending, *[None] * collectives)
    with counted(), warnings.catch_warnings():
        warnings.filterwarnings("error", "cutenorm")
        actual = ours(*shards)
    actual, wanted = ([each] if isinstance(each, torch.Tensor) else each for each in (actual, reference(*exact)))
    assert actual[0].placements == shards[0].placements
    incoming = [torch.randn(each.shape) for each in wanted]
    sharded = [shards_of(each, mesh, y.placements) for each, y in zip(incoming, actual, strict=True)]
    with counted():
        gradients = torch.autograd.grad(actual, shards[trained], sharded)
    wanted_gradients = torch.autograd.grad(wanted, exact[trained], [each.double() for each in incoming])
    for own, whole in zip((*actual, *gradients), (*wanted, *wanted_gradients), strict=True):
        assert_like_whole(own, whole, 1e-5)


def add_layernorm(x, residual, weight, bias, x_scale):
    return cutenorm.add_layernorm(x, residual, weight, bias, EPS, x_scale=x_scale)


def group_norm(x, weight, bias, pre_bias):
    return cutenorm.group_norm(x, 4, weight, bias, EPS, activation="silu", pre_bias=pre_bias)


def image(height, placements=LAST, whole=R):
    return ((2, 8, height, 6), placements), ((8,), whole), ((8,), whole), ((2, 8), whole)


def q_and_k(q_heads, k_heads, k_placement=None):
    heads = [((5, q_heads, 8), Shard(1)), ((5, k_heads, 8), k_placement or Shard(1))]
    return *heads, ((q_heads * 8,), R), ((k_heads * 8,), R), ((5, 8), R), ((5, 8), R)


def check_functions(device):
    mesh, size = line_of(device), dist.get_world_size()
    for width in (44, 5, 1):  # With four ranks, the last two leave some of them empty.
        x, row = ((2, 3, width + 4), LAST), (width + 4,)
        compare(partial(cutenorm.rmsnorm, eps=EPS), rms, mesh, x, (row, Shard(0)))
        given = x, x, (row, R), (row, Shard(0)), ((2, 1, 1), R)
        compare(add_layernorm, lambda x, r, w, b, s: (layer(x * s + r, w, b), x * s + r), mesh, *given)
        compare(group_norm, groups_with_silu, mesh, *image(width))
    ours, reference = partial(cutenorm.rmsnorm, eps=EPS, dim=1), lambda x, w: rms(x, w[:, None], 1)
    compare(ours, reference, mesh, ((2, 10, 3), Shard(1)), ((10,), R))
    rope = partial(cutenorm.qk_norm_rope, across_heads=True)
    for heads in ((2 * size, size), (5, 1), (size, 2, R)):
        compare(rope, across_heads, mesh, *q_and_k(*heads), frozen=2)


def check_drop_ins(device):
    mesh, ours = line_of(device), cutenorm.nn.functional
    for axis, shape in ((2, (10,)), (1, (5, 10)), (2, (5, 10))):
        given = ((3, 5, 10), Shard(axis)), (shape, R), (shape, R)
        functions = [lambda x, w, b, module=module: module.layer_norm(x, w.shape, w, b) for module in (ours, F)]
        compare(*functions, mesh, *given)
    functions = [lambda x, w, b, module=module: module.group_norm(x, 4, w, b) for module in (ours, F)]
    compare(*functions, mesh, *image(7)[:3])


def with_its_statistic(x, scale):
    rstd = (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * scale
    return x * rstd, rstd


def check_fuse_and_patch(device):
    mesh, x = line_of(device), ((2, 3, 9), LAST)
    for function, given, collectives in (
        (layer, [x, ((9,), R), ((9,), Shard(0))], 1),
        (lambda x, r: rms(r + rms(x)), [x, x], 2),
        (with_its_statistic, [x, ((2, 3, 1), R)], 1),
        (groups_with_silu, image(5), 1),
        (lambda x: F.normalize(x, dim=1), [((2, 9, 4), Shard(1))], 1),
    ):
        compare(cutenorm.fuse(function), function, mesh, *given, collectives=collectives)
    for module, given in ((nn.LayerNorm(9), x), (nn.RMSNorm(9, EPS), x), (nn.GroupNorm(4, 8), image(5)[0])):
        nn.init.normal_(module.weight)
        patched = copy.deepcopy(module)
        for name, parameter in module.named_parameters():
            setattr(patched, name, nn.Parameter(shards_of(parameter, mesh, R)))
        assert cutenorm.patch(patched).replaced
        compare(patched, module.double(), mesh, given)


def check_other_outputs(device):
    mesh, x = line_of(device), torch.randn(4, 64 * dist.get_world_size())
    sharded = shards_of(x, mesh, Shard(1))
    for scale, collectives in (("token", 2), ("mxfp8", 1)):
        with sending(*[None] * collectives), torch.inference_mode():
            codes, scales = cutenorm.rmsnorm_quant(sharded, scale=scale)
        wanted = cutenorm.rmsnorm_quant(x, scale=scale)
        assert codes.placements == (Shard(1),) and scales.placements == (R if scale == "token" else Shard(1),)
        for own, whole in zip((codes, scales), wanted, strict=True):
            theirs = whole.float().chunk(dist.get_world_size(), 1)[dist.get_rank()] if own.shape[1] > 1 else whole
            assert torch.isclose(own.to_local().float().cpu(), theirs).float().mean() > 0.98


def check_dropout(device):
    sharded = shards_of(torch.ones(4, 64), line_of(device), Shard(1))
    with sending(None):
        kept = cutenorm.add_rmsnorm(sharded, None, dropout_p=0.5)[1]
    assert kept.placements == (Shard(1),) and not torch.equal(*kept.full_tensor().chunk(dist.get_world_size(), 1)[:2])


def check_two_dimensions(device):
    mesh = dist.device_mesh.init_device_mesh(device, (2, 2))
    given = ((4, 3, 7), (Shard(0), LAST)), ((7,), (R, Shard(0))), ((4, 1, 7), (Shard(0), R))
    compare(partial(cutenorm.layernorm, eps=EPS), layer, mesh, *given)
    compare(group_norm, groups_with_silu, mesh, *image(5, (Shard(0), LAST), (R, R)))
    compare(group_norm, groups_with_silu, mesh, *image(5, (LAST, Shard(3)), (R, R)), collectives=2)


def check_compiled(device):
    mesh, x = line_of(device), ((2, 3, 9), LAST)

    def run(function, reference, *given, backend="aot_eager", **options):
        torch.compiler.reset()
        compare(
            torch.compile(function, backend=backend, fullgraph=True),
            reference,
            mesh,
            *given,
            collectives=None,
            **options,
        )

    run(lambda x, w: cutenorm.rmsnorm(x, w, EPS), rms, x, ((9,), Shard(0)), backend="inductor")
    # Each rank cuts its own part of the weight, also the second time, when its graph comes from torch's cache.
    for norm in [lambda x, w: cutenorm.rmsnorm(x, w, EPS), cutenorm.fuse(rms)] * 2:
        dist.barrier()
        run(norm, rms, ((2, 3, 8), LAST), ((8,), R), backend="inductor")
    run(group_norm, groups_with_silu, *image(5))
    run(cutenorm.fuse(layer), layer, x, ((9,), R), ((9,), R))
    for heads in ((4, 2), (5, 1)):
        run(lambda *all: cutenorm.qk_norm_rope(*all, across_heads=True), across_heads, *q_and_k(*heads), frozen=2)
    functions = [lambda x, w, each=each: each.rms_norm(x, (3, 9), w, EPS) for each in (cutenorm.nn.functional, F)]
    run(*functions, x, ((3, 9), R))


def with_the_pass(function, outcomes):
    def backend(module, examples):
        outcomes.extend(fusing.fuse_module(module, fusing.ALL_DEVICES))
        return torch._dynamo.lookup_backend("aot_eager")(module, examples)

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def check_the_pass(device):
    def block(x, residual, weight):
        return rms(x + residual, weight), x + residual

    mesh, outcomes = line_of(device), []
    x = (2, 6, 16), Shard(1)
    compare(with_the_pass(block, outcomes), block, mesh, x, x, ((16,), R), collectives=None)
    assert "add" in outcomes.pop().ops
    split, weight = shards_of(torch.randn(2, 6, 16), mesh, LAST), shards_of(torch.randn(16), mesh, R)
    partial_sum = type(split).from_local(torch.randn(2, 6, 16), mesh, [Partial()])
    for function, x in ((lambda x: F.layer_norm(x, (16,), weight), split), (partial(rms, weight=weight), partial_sum)):
        actual, wanted = with_the_pass(function, outcomes)(x), function(x)
        assert actual.placements == wanted.placements
        torch.testing.assert_close(actual.to_local(), wanted.to_local())


def check_sequence_parallelism(device):
    mesh, whole, x = line_of(device), nn.Sequential(Layer(), Layer(), Layer()), torch.randn(2, 6, 16)
    whole(x).square().sum().backward()
    for is_local in (True, False):
        model, outcomes = copy.deepcopy(whole), []
        plan = {"norm": SequenceParallel(), "up": ColwiseParallel(input_layouts=Shard(1))}
        for each in model:
            parallelize_module(
                each, mesh, plan | {"down": RowwiseParallel(output_layouts=Shard(1), use_local_output=is_local)}
            )
        sharded = shards_of(x, mesh, Shard(1))
        y = with_the_pass(model, outcomes)(sharded.to_local() if is_local else sharded)
        (y if is_local else y.to_local()).square().sum().backward()
        assert [each.ops for each in outcomes] == [("rms_norm",), ("add", "rms_norm"), ("add", "rms_norm")]
        for own, theirs in zip(model.parameters(), whole.parameters(), strict=True):
            assert_like_whole(own.grad, theirs.grad.double(), 1e-4)


CHECKS = [check_functions, check_drop_ins, check_fuse_and_patch, check_other_outputs]


@pytest.mark.slow
@pytest.mark.parametrize("size", long_except([4], [2, 3, 4]))
def test_ranks(size, tmp_path):
    run_on_ranks(size, tmp_path, [*CHECKS, check_dropout, *([check_two_dimensions] if size == 4 else [])])


@pytest.mark.slow
@pytest.mark.gpu
def test_ranks_on_one_gpu(tmp_path):
    run_on_ranks(2, tmp_path, CHECKS, "cuda")


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("check", [check_compiled, check_the_pass, check_sequence_parallelism])
def test_ranks_that_compile(check, tmp_path):
    run_on_ranks(2, tmp_path, [check])
