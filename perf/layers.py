"""What a residual add with RMSNorm adds to the MLP of a real layer, in a CUDA graph. perf/latency.py runs it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import cutenorm
from cutenorm.backend.products import FEWEST_ADDED_ROWS
from cutenorm.commands.timing import device_time

from .blocks import llama_norm
from .turns import Measurement

# Each model's width, and that of its MLP.
MODELS = {"0.6B": (1024, 3072), "1B": (2048, 8192), "8B": (4096, 14336), "14B": (5120, 17408), "70B": (8192, 28672)}
ROWS = (1, 16, 64, 2048)
LAYERS, ROTATED_BYTES, ROUNDS = 12, 200_000_000, 2  # The weights must not stay in the L2 cache.
# (the MLP's activations, its last weight, the stream, the norm's weight) -> the next MLP's input, and the stream.
End = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def add_and_norm(x: Tensor, stream: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return llama_norm(total := stream + x, weight), total


@cutenorm.fuse
def sum_add_and_norm(first: Tensor, second: Tensor, stream: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return add_and_norm((first + second).to(stream.dtype), stream, weight)


fused_norm = cutenorm.fuse(llama_norm)


def rewritten(h: Tensor, down: Tensor, stream: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Does by hand what `rewrite_gemms` does."""
    if len(h) >= FEWEST_ADDED_ROWS:
        return fused_norm(stream.addmm_(h, down.t()), weight), stream
    halves = h.unflatten(1, (2, -1)).transpose(0, 1), down.unflatten(1, (2, -1)).permute(1, 2, 0)
    first, second = torch.bmm(*halves, torch.float32)
    return sum_add_and_norm(first, second, stream, weight)


def after_the_product(block: Callable[..., tuple[Tensor, Tensor]]) -> End:
    return lambda h, down, stream, weight: block(h @ down.t(), stream, weight)


def prepare(model: str) -> Measurement:
    (width, inner), new = MODELS[model], partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    ends: dict[str, End] = {
        "no norm": after_the_product(lambda x, stream, weight: (x, stream)),
        "cutenorm": after_the_product(cutenorm.fuse(add_and_norm)),
        "compile": after_the_product(torch.compile(add_and_norm, dynamic=False)),
        "rewritten": rewritten,
    }
    count, weight = max(2, ROTATED_BYTES // (4 * width * inner)), new(width)
    weights = [(new(inner, width) / width**0.5, new(width, inner) / inner**0.5) for _ in range(count)]

    def chain(end: End, x: Tensor, stream: Tensor) -> None:
        for index in range(max(LAYERS, count)):
            up, down = weights[index % count]
            x, stream = end(x @ up.t(), down, stream, weight)

    chains = {
        f"{model}, {rows} rows": {
            name: partial(chain, end, new(rows, width), new(rows, width)) for name, end in ends.items()
        }
        for rows in ROWS
    }
    for run in (run for ways in chains.values() for run in ways.values()):
        run()

    def times_of(ways: dict[str, partial[None]]) -> dict[str, float]:
        rounds = [{name: device_time([run], replays=9) for name, run in ways.items()} for _ in range(ROUNDS)]
        return {name: round(min(each[name] for each in rounds) / max(LAYERS, count), 3) for name in ways}

    return lambda: {title: times_of(ways) for title, ways in chains.items()}
