"""Norms over a sharded axis: `torchrun --standalone --nproc-per-node 2 -m examples.sharded`.

It uses NCCL if each rank can have a GPU, and else gloo on the CPU. Each rank checks its shard against torch's norm of
the whole tensor.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor

import cutenorm


def own_shard(whole: Tensor, axis: int) -> Tensor:
    return whole.detach().tensor_split(dist.get_world_size(), axis)[dist.get_rank()].clone()


def tensor_parallel_norm() -> None:
    """Each rank has some columns of a projection, and the same columns of the weight."""
    x, weight = torch.randn(16, 1000), torch.randn(1000)
    y = cutenorm.rmsnorm(own_shard(x, 1), own_shard(weight, 0), 1e-6, group=dist.group.WORLD)
    torch.testing.assert_close(y, own_shard(F.rms_norm(x, (1000,), weight, 1e-6), 1))


def split_image() -> None:
    """Each rank has some rows of pixels, and the whole weight, whose gradient it computes only for its own pixels."""
    image, weight = torch.randn(1, 64, 21, 16), torch.randn(64, requires_grad=True)
    (wanted,) = torch.autograd.grad(F.silu(F.group_norm(image, 32, weight)).mean(), weight)
    y = cutenorm.group_norm(own_shard(image, 2), 32, weight, activation="silu", group=dist.group.WORLD)
    (gradient,) = torch.autograd.grad(y.sum() / image.numel(), weight)
    dist.all_reduce(gradient)
    torch.testing.assert_close(gradient, wanted)


def patched_module_on_dtensors() -> None:
    """A DTensor says how it is sharded, so the module needs no process group."""
    image, norm = torch.randn(1, 64, 21, 16), nn.GroupNorm(32, 64)
    wanted, mesh = norm(image), dist.device_mesh.init_device_mesh(image.device.type, (dist.get_world_size(),))
    cutenorm.patch(distribute_module(norm, mesh))
    y = norm(distribute_tensor(image, mesh, [Shard(2)]))
    assert y.placements == (Shard(2),)
    torch.testing.assert_close(y.full_tensor(), wanted)


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
    dist.init_process_group("nccl" if has_gpus else "gloo")
    torch.manual_seed(0)  # All ranks draw the same whole tensors.
    for check in (tensor_parallel_norm, split_image, patched_module_on_dtensors):
        check()
        if dist.get_rank() == 0:
            print(f"{check.__name__}: ok")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
