"""One rank's kernels of a norm over a sharded axis, on one GPU: `python -m perf.sharded`.

No bytes travel. The other seven ranks are taken to hold the same shard, so this rank's states stand for theirs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import cutenorm
from cutenorm.commands.timing import capture_stream, copy_time, device_time, input_sets
from cutenorm.ops import staged
from cutenorm.tables import table

from . import results
from .cases import EPS
from .model_blocks import rotate_half
from .turns import Measurement, workers

RANKS, GROUPS = 8, 32
Times = dict[str, float]


@contextmanager
def mirrored_ranks(size: int) -> Iterator[Any]:
    """Gives a process group of that size, in which every rank seems to send what this one does."""
    group = mock.Mock(dist.ProcessGroup, group_name="mirrored", size=lambda: size, rank=lambda: 0)
    with mock.patch.multiple(
        staged, process_group_named=lambda name: group, gathered=lambda states, name: states.expand(size, -1)
    ):
        yield group


def eager_rms(x: Tensor, weight: Tensor) -> Tensor:
    """Serving stacks compute so in fp32, round an all-reduce of the mean squares, which is left out here."""
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS) * weight.float()).to(x.dtype)


def eager_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    h = x.float()
    variance, mean = torch.var_mean(h, -1, correction=0, keepdim=True)
    return ((h - mean) * torch.rsqrt(variance + EPS) * weight.float() + bias.float()).to(x.dtype)


def eager_groups(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    h = x.float().unflatten(1, (GROUPS, -1))
    variance, mean = torch.var_mean(h, (2, 3, 4), correction=0, keepdim=True)
    n = ((h - mean) * torch.rsqrt(variance + EPS)).flatten(1, 2).to(x.dtype)
    return F.silu(n * weight[:, None, None] + bias[:, None, None])


def eager_rope(q: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    normed = [eager_rms(x.flatten(-2), weight).view(x.shape) for x, weight in ((q, q_weight), (k, k_weight))]
    return [n * cos[:, None] + rotate_half(n) * sin[:, None] for n in normed]


class Sharded(NamedTuple):
    kind: str  # The shard is "rows", "heads" or "image".
    shape: tuple[int, ...]
    letters: str  # Each names an input: x is full-size, p a parameter, and t a table of angles.
    ours: Callable[..., Sequence[Tensor]]
    eager: Callable[..., Sequence[Tensor]]
    passes: tuple[int, int] = (2, 3)  # An unsharded forward and backward move so many tensors of the shard's size.
    channels_last: bool = False

    def inputs(self, shape: tuple[int, ...], device: str) -> list[Tensor]:
        width = {"rows": shape[-1], "heads": shape[-2] * shape[-1], "image": shape[1]}[self.kind]
        shapes = {"x": shape, "p": (width,), "t": (shape[0], shape[-1])}
        made = [torch.randn(shapes[each], dtype=torch.bfloat16, device=device) for each in self.letters]
        made[0] = made[0].contiguous(memory_format=torch.channels_last) if self.channels_last else made[0]
        return [each.requires_grad_(letter != "t") for each, letter in zip(made, self.letters, strict=True)]


def group_norm(x: Tensor, weight: Tensor, bias: Tensor, group: Any) -> list[Tensor]:
    return [cutenorm.group_norm(x, GROUPS, weight, bias, EPS, activation="silu", group=group)]


def alone(function: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    return lambda *tensors, **options: [function(*tensors, **options)]


# Wan 14B's width of 5120 over eight or two ranks, at 720p; and an eighth of a VAE's image of 2048 x 2048.
MIRRORED = {
    "RMSNorm": Sharded("rows", (75600, 640), "xp", alone(cutenorm.rmsnorm), alone(eager_rms)),
    "RMSNorm, wide": Sharded("rows", (32760, 2560), "xp", alone(cutenorm.rmsnorm), alone(eager_rms)),
    "LayerNorm": Sharded("rows", (65536, 1024), "xpp", alone(cutenorm.layernorm), alone(eager_layer)),
    "add, RMSNorm": Sharded(
        "rows", (65536, 1024), "xxp", cutenorm.add_rmsnorm, lambda x, r, w: (eager_rms(h := x + r, w), h), (4, 4)
    ),
    "Q and K with RoPE": Sharded(
        "heads", (75600, 5, 128), "xxpptt", partial(cutenorm.qk_norm_rope, across_heads=True), eager_rope, (4, 6)
    ),
    "GroupNorm": Sharded("image", (1, 128, 256, 2048), "xpp", group_norm, alone(eager_groups)),
    "GroupNorm, channels-last": Sharded(
        "image", (1, 128, 256, 2048), "xpp", group_norm, alone(eager_groups), channels_last=True
    ),
}


def timed_call(function: Callable[..., Sequence[Tensor]], tensors: list[Tensor], backward: bool) -> Callable[[], Any]:
    if not backward:
        return partial(function, *(each.detach() for each in tensors))
    outputs, leaves = function(*tensors), [each for each in tensors if each.requires_grad]
    return partial(torch.autograd.grad, outputs, leaves, [*map(torch.randn_like, outputs)], retain_graph=True)


def prepare(name: str, backward: bool) -> Measurement:
    case = MIRRORED[name]
    torch.cuda.set_stream(capture_stream())
    first = case.inputs(case.shape, "cuda")
    with mirrored_ranks(RANKS) as group:
        timed_call(partial(case.ours, group=group), first, backward)()
    tables = sum(each.nbytes for each in first if not each.requires_grad)
    moved = case.passes[backward] * first[0].nbytes + tables

    def measure() -> Times:
        sets = [case.inputs(case.shape, "cuda") for _ in range(input_sets(moved))]
        with mirrored_ranks(RANKS) as group:
            ways: dict[str, Any] = {"cutenorm": partial(case.ours, group=group), "eager fp32": case.eager}
            times = {way: device_time([timed_call(ways[way], each, backward) for each in sets]) for way in ways}
        return {way: round(time, 2) for way, time in {"copy": copy_time(moved), **times}.items()}

    return measure


def sharded_table(measured: dict[str, Times]) -> str:
    lines = [
        [title, f"{times['copy']:.1f}", *(f"{times[way] / times['copy']:.2f}" for way in ("cutenorm", "eager fp32"))]
        for title, times in measured.items()
    ]
    return table(["One rank's shard", "Copy, us", "cutenorm", "eager fp32"], lines)


def main() -> None:
    output = results.output_folder(__doc__)
    results.require_gpu()
    jobs = {
        f"{name} {'x'.join(map(str, case.shape))}{', backward' if backward else ''}": (name, backward)
        for backward in (False, True)
        for name, case in MIRRORED.items()
    }
    with workers(len(jobs)) as submit:
        futures = {title: submit(prepare, *job) for title, job in jobs.items()}
        measured = {title: future.result() for title, future in futures.items()}
    print(sharded_table(measured), "\nSaved", results.save("sharded", {"us": measured}, output))


if __name__ == "__main__":
    main()
