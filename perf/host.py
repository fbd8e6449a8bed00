"""Host time for each norm in a chain, beside torch's own: `python -m perf.host`. docs/performance.md has the method."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import cutenorm
from cutenorm.tables import table

from . import results
from .cases import EPS

NORMS, ROWS, WIDTH = 64, 8, 2560
TURNS = 41
# Row counts that are new. Their rows are narrow, so that the host and not the GPU sets the time.
MOST_NEW_ROWS, NEW_WIDTH = 8192, 64
Norm = Callable[[Tensor, Tensor], Tensor]
Chain = Callable[[], object]


def torch_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def our_norm(x: Tensor, weight: Tensor) -> Tensor:
    return cutenorm.rmsnorm(x, weight, EPS)


def new(*shape: int, trained: bool = False) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=trained)


def chain(norm: Norm, trained: bool) -> Chain:
    first, dy, weights = (
        new(ROWS, WIDTH, trained=trained),
        new(ROWS, WIDTH),
        [new(WIDTH, trained=trained) for _ in range(NORMS)],
    )

    def run() -> object:
        x = first
        for weight in weights:
            x = norm(x, weight)
        return trained and torch.autograd.grad(x, [first, *weights], dy)

    return run


def module_chain(patched: bool) -> Chain:
    model = nn.Sequential(*(nn.RMSNorm(WIDTH, EPS, device="cuda", dtype=torch.bfloat16) for _ in range(NORMS)))
    if patched:
        cutenorm.patch(model)
    return partial(model.requires_grad_(False), new(ROWS, WIDTH))


def new_rows_chain(norm: Norm, trained: bool) -> Chain:
    """Each norm drops a row of the one before it."""
    rows, weight = new(MOST_NEW_ROWS, NEW_WIDTH), new(NEW_WIDTH, trained=trained)
    firsts: Iterator[int] = count(NORMS + 2, NORMS)

    def run() -> object:
        x = rows[: next(firsts)].detach().requires_grad_(trained)
        for _ in range(NORMS):
            x = norm(x[1:], weight)
        return trained and torch.autograd.grad(x, weight, x)

    return run


def compiled_chain(norm: Norm) -> Chain:
    weights, matrices = [new(WIDTH) for _ in range(NORMS)], [new(WIDTH, WIDTH) / WIDTH**0.5] * NORMS

    def run(x: Tensor) -> Tensor:
        for weight, matrix in zip(weights, matrices, strict=True):
            x = norm(x, weight) @ matrix
        return x

    return partial(torch.compile(run, fullgraph=True), new(ROWS, WIDTH))


def time_in_turns(chains: dict[str, Chain]) -> dict[str, float]:
    """Microseconds a norm, in the median turn. The first turn compiles."""
    samples: dict[str, list[float]] = {name: [] for name in chains}
    for _ in range(TURNS):
        for name, run in chains.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            run()
            samples[name].append(1e6 * (time.perf_counter() - start) / NORMS)
    return {name: round(statistics.median(times[1:]), 2) for name, times in samples.items()}


def host_table(measured: dict[str, dict[str, float]]) -> str:
    lines = []
    for title, times in measured.items():
        ours, theirs, fused = times["cutenorm"], times["torch"], times.get("fuse")
        lines.append([title, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}", fused and f"{fused / ours:.2f}"])
    return table(["Call", "torch, us", "cutenorm, us", "Over torch", "`fuse` over cutenorm"], lines)


def main() -> None:
    output = results.output_folder(__doc__)
    results.require_gpu()
    plain = {"torch": torch_norm, "cutenorm": our_norm}
    norms = plain | {"fuse": cutenorm.fuse(lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, EPS))}
    groups = {
        "forward": {name: chain(norm, False) for name, norm in norms.items()},
        "forward and backward": {name: chain(norm, True) for name, norm in norms.items()},
        "a patched `nn.RMSNorm`": {"torch": module_chain(False), "cutenorm": module_chain(True)},
        "a new row count, forward": {name: new_rows_chain(norm, False) for name, norm in norms.items()},
        "a new row count, forward and backward": {name: new_rows_chain(norm, True) for name, norm in norms.items()},
        "under `torch.compile`, with a GEMM after each": {name: compiled_chain(norm) for name, norm in norms.items()},
    }
    measured = {title: time_in_turns(chains) for title, chains in tqdm(groups.items(), unit="chain", mininterval=5)}
    print(host_table(measured), "\nSaved", results.save("host", {"us": measured}, output))


if __name__ == "__main__":
    main()
