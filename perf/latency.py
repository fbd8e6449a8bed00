"""What a serving loop and an eager training loop feel: `python -m perf.latency`."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from cutenorm.commands.timing import device_time
from cutenorm.tables import table

from . import layers, results
from .cases import EPS, Case
from .contenders import CONTENDERS, OURS, Forward
from .report import added_by, times_table
from .turns import workers

FIRST_CALL = """
import sys, time, torch, cutenorm
x = torch.ones(16, 4096, dtype=torch.bfloat16, device="cuda")
weight = x[0].clone()
torch.cuda.synchronize()
start = time.perf_counter()
cutenorm.rmsnorm(x, weight)
torch.cuda.synchronize()
print(1e6 * (time.perf_counter() - start), "cutlass" in sys.modules)
"""
LAYERS, PROJECTION = 128, 128


def contenders(case: Case, *names: str) -> dict[str, Forward]:
    found = {}
    for name in names:
        with suppress(ModuleNotFoundError):
            found[name] = CONTENDERS[name](case)
    return {name: forward for name, forward in found.items() if forward}


def wall_time(call: Callable[[], Any], repeats: int) -> float:
    """Microseconds a call, with the GPU's time included."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / repeats


def host_times(calls: dict[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """The contenders take turns, so that they see the same host."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(16):
        for name, call in calls.items():
            samples[name].append(wall_time(call, repeats))
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def eager_forward() -> dict[str, float]:
    case = Case("rms", 16, 4096)
    forwards = contenders(case, OURS, "torch", "FlashInfer", "QuACK")
    forwards["torch.ops.cutenorm"] = lambda t: torch.ops.cutenorm.rmsnorm(t["x"], t["weight"], EPS)
    return host_times({name: partial(forward, case.inputs()) for name, forward in forwards.items()}, 500)


def eager_training_step() -> dict[str, float]:
    case = Case("rms_bwd", 1024, 4096)
    *leaves, dy = (tensors := case.inputs())["x"].requires_grad_(), tensors["weight"].requires_grad_(), tensors["dy"]

    def step(forward: Forward) -> None:
        torch.autograd.grad(forward(tensors), leaves, dy)

    return host_times(
        {name: partial(step, forward) for name, forward in contenders(case, OURS, "torch", "QuACK", "Liger").items()},
        100,
    )


def between_gemms(case: Case) -> dict[str, float]:
    """A chain of layers: each norm reads what a GEMM has just written, and another GEMM reads its output."""
    layers = [case.inputs() for _ in range(LAYERS)]
    down, up = (
        torch.randn(LAYERS, *shape, dtype=torch.bfloat16, device="cuda") / shape[0] ** 0.5
        for shape in [(case.width, PROJECTION), (PROJECTION, case.width)]
    )

    def chain(forward: Forward) -> None:
        x = layers[0]["x"].clone()
        for index, tensors in enumerate(layers):
            y = forward(tensors | {"x": x})
            x = (y[0] if isinstance(y, tuple) else y) @ down[index] @ up[index]

    forwards = {"no norm": lambda t: t["x"], **contenders(case, OURS, "compile", "QuACK", "FlashInfer", "Liger")}
    return {name: device_time([partial(chain, forward)]) / LAYERS for name, forward in forwards.items()}


def first_call() -> dict[str, float]:
    for _ in range(2):  # the first run fills the cache
        elapsed, imported = subprocess.check_output([sys.executable, "-c", FIRST_CALL], text=True).split()
    if imported != "False":
        raise SystemExit("a call with a warm cache imported the CuTe DSL")
    return {OURS: float(elapsed)}


def latency_table(measured: dict[str, dict[str, float]]) -> str:
    return times_table("Microseconds", measured, "{:.2f}".format)


def between_gemms_table(measured: dict[str, dict[str, float]]) -> str:
    """What a norm adds to a layer, which is all that a faster one can win."""
    lines, leads = [], []
    for title, times in measured.items():
        if "no norm" in times:
            added = added_by(times)
            ours = added.pop(OURS)
            best = min(added, key=added.__getitem__)
            leads.append(added[best] / ours)
            lines.append(
                [title.removesuffix(" and two GEMMs"), f"{ours:.2f}", f"{added[best]:.2f} ({best})", f"{leads[-1]:.2f}"]
            )
    lines.append(["geometric mean", "", "", f"{statistics.geometric_mean(leads):.2f}"])
    return table(["Decode between GEMMs", "cutenorm adds, us", "The best peer adds, us", "Speed over best peer"], lines)


def real_layers() -> dict[str, dict[str, float]]:
    with workers(2 * len(layers.MODELS)) as submit:
        futures = [submit(layers.prepare, model, is_few) for is_few in (True, False) for model in layers.MODELS]
        return {title: times for future in futures for title, times in future.result().items()}


def main() -> None:
    output = results.output_folder(__doc__)
    results.require_gpu()
    measured = {
        "eager rms 16x4096": eager_forward(),
        "eager rms 1024x4096, forward and backward": eager_training_step(),
    }
    for case in (Case("rms", 1, 4096), Case("rms", 16, 7168), Case("add", 16, 4096), Case("rms", 128, 4096)):
        measured[f"{case} and two GEMMs"] = between_gemms(case)
    measured["first call, warm cache"] = first_call()
    print(latency_table(measured), "\nSaved", results.save("latency", {"us": measured}, output))
    print(layers.layers_table(times := real_layers()), "\nSaved", results.save("layers", {"us": times}, output))


if __name__ == "__main__":
    main()
