"""Starts gloo ranks, and gives them references in float64 and a count of what they send."""

import multiprocessing
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from perf.model_blocks import rotate_half

EPS = 1e-6


def run_rank(rank, size, store, checks, device):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size, timeout=timedelta(minutes=4))
    for check in checks:
        torch.manual_seed(0)
        check(device)
    dist.destroy_process_group()


def run_on_ranks(size, folder, checks, device="cpu"):
    """The ranks are forks of one process, which spares each of them the seconds that torch's imports take."""
    multiprocessing.set_forkserver_preload([__name__, "torch._dynamo", "torch.distributed.tensor"])
    torch.multiprocessing.start_processes(
        run_rank, (size, folder / "store", checks, device), nprocs=size, start_method="forkserver"
    )


class Traffic(TorchDispatchMode):
    """Lists the bytes that this rank puts into each collective."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(each.__name__ == "DTensor" for each in types):
            return NotImplemented
        if "c10d" in op.namespace and op.name().split("::")[1].startswith(("all", "reduce", "_all", "broadcast")):
            first = args[0] if isinstance(args[0], torch.Tensor) else args[0][0]
            # With CUDA tensors, gloo's all-reduce stands in for an all-gather.
            self.sent.append(first.nbytes // (len(first) if first.is_cuda and "all_reduce" in op.name() else 1))
        return op(*args, **kwargs or {})


@contextmanager
def sending(*sizes):
    """Asserts the number of collectives, and the bytes of each where they are given."""
    with Traffic() as traffic:
        yield
    assert len(traffic.sent) == len(sizes), traffic.sent
    assert all(wanted in (None, sent) for sent, wanted in zip(traffic.sent, sizes, strict=True)), traffic.sent


def total(tensor):
    tensor = tensor.detach().cpu().clone()
    dist.all_reduce(tensor)
    return tensor


def in_float64(tensors):
    return [each.detach().cpu().double().requires_grad_(each.requires_grad) for each in tensors]


def assert_near(actual, wanted, share, whole=None):
    """The error is measured against the whole tensor's size, of which a shard may have little or nothing."""
    assert actual.shape == wanted.shape, (actual.shape, wanted.shape)
    scale = (wanted if whole is None else whole).abs().max()
    assert ((actual.cpu().double() - wanted).abs() <= share * scale).all(), (actual, wanted)


def rms(x, weight=1, axes=-1):
    return x * (x.square().mean(axes, keepdim=True) + EPS).rsqrt() * weight


def layer(x, weight=1, bias=0, axes=-1):
    return rms(x - x.mean(axes, keepdim=True), weight, axes) + bias


def groups_with_silu(x, weight, bias, pre_bias):
    return F.silu(F.group_norm(x + pre_bias[:, :, None, None], 4, weight, bias, EPS))


def across_heads(q, k, q_weight, k_weight, cos, sin):
    normed = (rms(x, weight.view(x.shape[-2:]), (-2, -1)) for x, weight in ((q, q_weight), (k, k_weight)))
    return tuple(n * cos[:, None] + rotate_half(n) * sin[:, None] for n in normed)
