"""DTensors whose rows are whole on each rank, DDP and FSDP2, with two gloo ranks on the CPU."""

import copy
import itertools
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import cutenorm
from cutenorm.ops import cpu

from ..helpers import FP32, inputs
from ..patching.test_patch import WIDTH, Written, llama
from .ranks import run_on_ranks


def check_sharded_norm(mesh, axis, weight_shape, compiled):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    torch.manual_seed(0)
    *whole, dy = inputs((4, 6), 32, "cpu", FP32, ("x", "residual", "bias", "dy")).values()
    whole = [tensor.requires_grad_() for tensor in (*whole[:2], torch.randn(weight_shape), whole[2])]
    per_sample = len(weight_shape) == 3 and axis == 0
    placements = [Shard(axis), Shard(axis), Shard(0) if per_sample else Replicate(), Replicate()]
    shards = [distribute_tensor(t.detach(), mesh, [p]).requires_grad_() for t, p in zip(whole, placements, strict=True)]
    sharded_dy = distribute_tensor(dy, mesh, [Shard(axis)])
    if compiled:
        y = torch.compile(lambda *all: cutenorm.add_layernorm(*all)[0], backend="aot_eager", fullgraph=True)(*shards)
        gradients = torch.autograd.grad(y, shards, sharded_dy)
    else:
        with CommDebugMode() as communication:
            y = cutenorm.add_layernorm(*shards)[0]
            gradients = torch.autograd.grad(y, shards, sharded_dy)
        assert communication.get_total_counts() == 0
    assert y.placements == (Shard(axis),)
    wanted = cutenorm.add_layernorm(*whole)[0]
    torch.testing.assert_close(
        [t.full_tensor() for t in (y, *gradients)], [wanted, *torch.autograd.grad(wanted, whole, dy)]
    )


def check_transpose(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    x = torch.randn(4, 32)
    with torch.inference_mode():
        torch.testing.assert_close(cutenorm.transpose(distribute_tensor(x, mesh, [Shard(1)])).full_tensor(), x.t())


def check_patched_and_fused_norms_keep_eagers_placements(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.manual_seed(0)
    theirs = Written(llama)
    theirs.scale = torch.nn.Parameter(distribute_tensor(theirs.scale.detach(), mesh, [Replicate()]))
    cutenorm.patch(patched := copy.deepcopy(theirs), min_elements=0)
    for ours, axis in itertools.product((patched, cutenorm.fuse(theirs)), (0, 1, 2)):
        x = distribute_tensor(torch.randn(4, 6, WIDTH), mesh, [Shard(axis)])
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "cutenorm")
            actual, wanted = ours(x), theirs(x)
        assert actual.placements == wanted.placements == (Shard(axis),)
        torch.testing.assert_close(actual.full_tensor(), wanted.full_tensor())


def check_block_scales(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.manual_seed(0)
    x = torch.randn(4, 64)
    for swizzled, placement in ((False, Shard(0)), (True, Replicate())):
        options = {"scale": "mxfp8", "swizzled": swizzled}
        scales = cutenorm.rmsnorm_quant(distribute_tensor(x, mesh, [Shard(0)]), **options)[1]
        wanted = cutenorm.rmsnorm_quant(x, **options)[1].view(torch.uint8)
        assert scales.placements == (placement,)
        assert torch.equal(
            scales.to_local().view(torch.uint8), wanted if swizzled else wanted.chunk(2)[mesh.get_rank()]
        )


def check_frozen_x(mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    x, weight = torch.randn(4, 32), distribute_tensor(torch.ones(32), mesh).requires_grad_()
    cutenorm.rmsnorm(distribute_tensor(x, mesh, [Shard(0)]), weight).full_tensor().sum().backward()
    torch.testing.assert_close(weight.grad.full_tensor(), cutenorm.rmsnorm(x).sum(0))


def check_group_norm_and_rope(mesh):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    def group_norm(x, weight, embedding):
        return cutenorm.group_norm(x, 2, weight, pre_bias=embedding, activation="silu")

    def rope(q, k, weight, cos):
        return cutenorm.qk_norm_rope(q, k, weight, weight, cos.detach(), cos.detach())[1]

    torch.manual_seed(0)
    for function, shapes, axes in (
        (group_norm, [(4, 6, 5), (6,), (4, 6)], [0, None, 0]),
        (rope, [(3, 4, 8), (3, 2, 8), (8,), (3, 8)], [1, 1, None, None]),
    ):
        whole = [torch.randn(shape, requires_grad=True) for shape in shapes]
        placements = [[Replicate() if axis is None else Shard(axis)] for axis in axes]
        shards = [
            distribute_tensor(t.detach(), mesh, p).requires_grad_() for t, p in zip(whole, placements, strict=True)
        ]
        with CommDebugMode() as communication:
            y = function(*shards)
            gradients = torch.autograd.grad(y, shards[1:3], y.detach())
        assert communication.get_total_counts() == 0 and y.placements == (Shard(axes[0]),)
        wanted = function(*whole)
        torch.testing.assert_close(
            [t.full_tensor() for t in (y, *gradients)],
            [wanted, *torch.autograd.grad(wanted, whole[1:3], wanted.detach())],
        )


def check_fsdp(mesh, rank):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    whole = torch.nn.Sequential(cutenorm.nn.LayerNorm(16), torch.nn.Linear(16, 16), cutenorm.nn.RMSNorm(16))
    sharded, x = fully_shard(copy.deepcopy(whole), mesh=mesh), torch.randn(2, 4, 16)
    whole(x).sin().mean().backward()
    sharded(x[rank]).sin().mean().backward()
    torch.testing.assert_close(
        [p.grad.full_tensor() for p in sharded.parameters()], [p.grad for p in whole.parameters()]
    )


def check_ddp(rank):
    torch.manual_seed(0)
    whole = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), Written(llama))
    cutenorm.patch(patched := copy.deepcopy(whole))
    x, replicated = torch.randn(2, 4, WIDTH), torch.nn.parallel.DistributedDataParallel(patched)
    whole(x).sin().mean().backward()
    replicated(x[rank]).sin().mean().backward()
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in (patched, whole)))


def check_fsdp_with_the_pass_enabled(mesh, rank):
    from torch.distributed.fsdp import fully_shard

    from cutenorm.backend import inductor_pass

    torch.manual_seed(0)
    whole = torch.nn.Sequential(
        *(torch.nn.Sequential(torch.nn.LayerNorm(16), torch.nn.Linear(16, 16)) for _ in range(2))
    )
    sharded, x = copy.deepcopy(whole), torch.randn(2, 4, 16)
    for layer in sharded:
        layer.forward = torch.compile(layer.forward)
        fully_shard(layer, mesh=mesh)
    inductor_pass.ENABLED_DEVICES = ("cpu",)
    with cutenorm.enable(), mock.patch.object(cpu, "evaluate", wraps=cpu.evaluate) as calls:
        fully_shard(sharded, mesh=mesh)(x[rank]).sin().mean().backward()
    whole(x).sin().mean().backward()
    assert calls.call_count == 4
    torch.testing.assert_close(
        *([p.grad.full_tensor() for p in sharded.parameters()], [p.grad for p in whole.parameters()])
    )


def check_what_compiles(device):
    check_fsdp_with_the_pass_enabled(dist.device_mesh.init_device_mesh(device, (2,)), dist.get_rank())


def check_the_rest(device):
    mesh = dist.device_mesh.init_device_mesh(device, (2,))
    check_sharded_norm(mesh, 1, (32,), compiled=True)
    for axis in (0, 1):
        for weight_shape in ((32,), (4, 1, 32)):
            check_sharded_norm(mesh, axis, weight_shape, compiled=False)
    check_transpose(mesh)
    check_patched_and_fused_norms_keep_eagers_placements(mesh)
    check_block_scales(mesh)
    check_frozen_x(mesh)
    check_group_norm_and_rope(mesh)
    check_fsdp(mesh, dist.get_rank())
    check_ddp(dist.get_rank())


def test_two_ranks(tmp_path):
    run_on_ranks(2, tmp_path, [check_the_rest])


@pytest.mark.long
def test_two_ranks_that_compile(tmp_path):
    run_on_ranks(2, tmp_path, [check_what_compiles])
