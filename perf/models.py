"""Whole models, eager and compiled, with and without cutenorm: `python -m perf.models`.

It needs transformers, timm and diffusers.
"""

import argparse
import copy
import random
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import cutenorm
from cutenorm.tables import table

from . import results
from .every_norm import take_every_norm
from .latency import wall_time
from .library_models import LIBRARY_WORKLOADS
from .model_zoo import WORKLOADS as OWN_WORKLOADS
from .model_zoo import Backend, Workload
from .other_models import OTHER_WORKLOADS
from .report import times_table
from .turns import Measurement, workers

WORKLOADS = OWN_WORKLOADS | LIBRARY_WORKLOADS | OTHER_WORKLOADS
SUITES = {"models": OWN_WORKLOADS, "library-models": LIBRARY_WORKLOADS, "other-models": OTHER_WORKLOADS}
# Whether the model is patched, and the backend that compiles it. A patched model gives Dynamo the original's graph.
WAYS: dict[str, tuple[bool, Backend]] = {
    "eager": (False, None),
    "patched": (True, None),
    "Inductor": (False, "inductor"),
    "backend": (False, "cutenorm"),
    "patched, Inductor": (True, "inductor"),
    "every norm": (False, take_every_norm),
}
COMPILED: tuple[str, ...] = ("Inductor", "backend")
USUAL = ("eager", "patched", *COMPILED, "patched, Inductor")
RIVALS = {"patched": "eager", "backend": "Inductor", "patched, Inductor": "Inductor", "every norm": "Inductor"}
FEWEST_TURNS, TURN_US, MOST_SECONDS = 20, 15e3, 20.0
LARGEST_ERROR = 0.005  # of each ratio, so that a difference of 2% is four times that
PRODUCTS = re.compile(r"gemm|nvjet|cutlass(?!.*cutenorm)|xmma|cudnn|conv(?!ert)|flash|fmha|sdpa|wgrad|dgrad", re.I)
TITLES = {
    "us": ("Milliseconds a step", "{:.3f}", 1e3),
    "outside_us": ("Device milliseconds outside GEMMs, convolutions and attention", "{:.3f}", 1e3),
    "peak_bytes": ("Peak MiB of a step", "{:.0f}", 2**20),
    "ratio": ("Time over the rival's in the same turn", "{:.3f}", 1),
    "error": ("Standard error of that ratio", "{:.3f}", 1),
}
HEADLINE: tuple[str, ...] = ("Qwen3", "Gemma 3", "ViT-B", "DiT", "VAE decoder", "UNet")
HEADLINE += ("Llama 8B", "Qwen3-MoE", "DeepSeek-V3", "Flux", "Wan 14B", "Wan's VAE", "HunyuanVideo's VAE")
Step = Callable[[], object]
Turn = dict[str, float]  # microseconds a step, for each way that took part
Figures = dict[str, dict[str, float]]


def step_of(workload: Workload, model: Any, inputs: dict[str, Any], patched: bool, backend: Backend) -> Step:
    """Forward and perhaps backward, with no optimiser."""
    model = copy.deepcopy(model, {id(each): each for each in model.parameters()})  # All ways share the weights.
    if patched:
        cutenorm.patch(model)
    run, gradients = workload.runner(model, backend), list[Tensor]()

    def step() -> None:
        with torch.set_grad_enabled(workload.trains), torch.autocast("cuda", torch.bfloat16, workload.autocast):
            y = run(**inputs)
        if workload.trains:
            y = y if isinstance(y, Tensor) else y[0]
            gradients[:] = gradients or [torch.randn_like(y)]
            y.backward(gradients[0])
            model.zero_grad()

    return step


def warm_time(step: Step, count: int) -> float:
    """A short step is bound by the host, whose caches hold the code of the way before it."""
    if count > 1:
        step()
    return wall_time(step, count)


def wall_times(steps: dict[str, Step], most_us: float = 1e6 * MOST_SECONDS) -> list[Turn]:
    """The ways take turns. Each goes on, with its rival, until its ratio is certain enough or the time is up."""
    # A way takes its rival's count, since steps in a row share one wait for the GPU and so each reads shorter.
    rivals = {name: max(1, round(TURN_US / wall_time(step, 1))) for name, step in steps.items() if name not in RIVALS}
    counts = {name: rivals[RIVALS.get(name, name)] for name in steps}
    turns, running, spent = list[Turn](), list(steps), 0.0
    while running:
        random.shuffle(running)  # a card's clock depends on what ran just before
        turns.append({name: warm_time(steps[name], counts[name]) for name in running})
        spent += sum(turns[-1][name] * counts[name] for name in running)
        if len(turns) >= FEWEST_TURNS or (spent > most_us and len(turns) > 3):
            uncertain = [way for way, ratios in ratios_of(turns).items() if spent < most_us and not is_settled(ratios)]
            running = sorted({*uncertain, *(RIVALS[way] for way in uncertain)})
    return turns


def ratios_of(turns: Sequence[Turn]) -> dict[str, list[float]]:
    """Turn by turn, since a host's speed drifts."""
    ways = [way for way in RIVALS if way in turns[0]]
    return {way: [turn[way] / turn[RIVALS[way]] for turn in turns if way in turn] for way in ways}


def error_of(ratios: Sequence[float]) -> float:
    """The standard error of their median, from the quartiles of a normal distribution."""
    return 0.93 * spread_of(ratios) / len(ratios) ** 0.5


def is_settled(ratios: Sequence[float]) -> bool:
    """A large difference needs less precision than one of 2%."""
    return error_of(ratios) < max(LARGEST_ERROR, abs(statistics.median(ratios) - 1) / 10)


def kernel_times(step: Step) -> dict[str, float]:
    """Returns the time of each kernel outside GEMMs, convolutions and attention.

    A kernel that starts early is charged from the end of the one before it. Inductor names its own kernels after their
    neighbours, so those count whatever their names are.
    """
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    launches = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    times, busy_until = defaultdict[str, float](float), 0.0
    for each in sorted(
        (each for each in launches if not each.is_user_annotation), key=lambda each: each.time_range.end
    ):
        times[each.name] += each.time_range.end - max(each.time_range.start, busy_until)
        busy_until = each.time_range.end
    return {name: each for name, each in times.items() if name.startswith("triton") or not PRODUCTS.search(name)}


def peak_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def built(name: str) -> tuple[torch.nn.Module, dict[str, Any]]:
    workload = WORKLOADS[name]
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, inputs = workload.build().train(workload.trains), workload.inputs()
    if not workload.autocast:
        model.bfloat16()
    images = [each for each in inputs.values() if isinstance(each, Tensor) and not each.is_contiguous()]
    for weight in (each for each in model.parameters() if images and each.dim() == images[0].dim()):
        weight.data = weight.data.movedim(1, -1).contiguous().movedim(-1, 1)
    return model, inputs


def prepare(name: str, chosen: Sequence[str], seconds: float, verbose: bool) -> Measurement:
    workload, (model, inputs) = WORKLOADS[name], built(name)
    ways = {way: how for way, how in WAYS.items() if way in chosen and not (workload.eager_only and how[1])}
    steps = {way: step_of(workload, model, inputs, *how) for way, how in ways.items()}
    for step in [*steps.values()] * 2:
        step()
        torch.cuda.empty_cache()

    def measure() -> Figures:
        turns, kernels = wall_times(steps, 1e6 * seconds), {way: kernel_times(step) for way, step in steps.items()}
        samples, ratios = {way: [turn[way] for turn in turns if way in turn] for way in steps}, ratios_of(turns)
        for way, times in kernels.items() if verbose else ():
            longest = sorted(times, key=times.__getitem__, reverse=True)[:14]
            print(f"{name}, {way}:", *(f"{times[key]:9.0f} us  {key[:90]}" for key in longest), sep="\n", flush=True)
        return {
            "us": {way: round(statistics.median(times), 1) for way, times in samples.items()},
            "quartiles_us": {way: round(spread_of(times), 1) for way, times in samples.items()},
            "ratio": {way: round(statistics.median(each), 4) for way, each in ratios.items()},
            "error": {way: round(error_of(each), 4) for way, each in ratios.items()},
            "outside_us": {way: round(sum(times.values()), 1) for way, times in kernels.items()},
            "peak_bytes": {way: peak_bytes(step) for way, step in steps.items()},
        }

    return measure


def spread_of(times: Sequence[float]) -> float:
    first, _, third = statistics.quantiles(times)
    return third - first


def models_table(measured: Figures, kind: str = "us") -> str:
    title, form, unit = TITLES[kind]
    return times_table(title, measured, lambda figure: form.format(figure / unit))


def gains_table(recorded: results.Results, names: Sequence[str] | None = None) -> str:
    """Each way's figures over those of the way that it replaces."""
    columns = {
        "`patch` over eager: time": ("us", "patched"),
        "peak memory ": ("peak_bytes", "patched"),
        "Backend over Inductor: time": ("us", "backend"),
        "peak memory": ("peak_bytes", "backend"),
    }
    if not names:
        columns["time outside GEMMs"] = ("outside_us", "backend")
        columns["the same with no rule"] = ("outside_us", "every norm")
    ways = {way for figures in recorded["us"].values() for way in figures}
    columns = {title: column for title, column in columns.items() if column[1] in ways}

    def cell(name: str, kind: str, ours: str) -> str:
        if ours not in (figures := recorded[kind][name]):
            return ""
        is_paired = kind == "us" and "ratio" in recorded
        return f"{recorded['ratio'][name][ours] if is_paired else figures[ours] / figures[RIVALS[ours]]:.2f}"

    lines = [[name, *(cell(name, *column) for column in columns.values())] for name in names or recorded["us"]]
    return table(["Model", *map(str.strip, columns)], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="a regular expression that picks models")
    parser.add_argument("--kernels", action="store_true", help="list the longest kernels beside the products")
    parser.add_argument("--output", type=Path, help="a folder for the JSON; a full run goes to perf/results")
    suites = parser.add_mutually_exclusive_group()
    for flag, suite, meaning in (
        ("--libraries", "library-models", "libraries' own classes"),
        ("--others", "other-models", "more of libraries' classes, for vision, audio and diffusion"),
    ):
        suites.add_argument(
            flag, dest="suite", action="store_const", const=suite, help=f"time {meaning}, only compiled"
        )
    parser.add_argument("--check-rule", action="store_true", help="also time a pass that takes every norm it can")
    parser.add_argument("--seconds", type=float, default=MOST_SECONDS, help="the most time for one model's turns")
    parser.add_argument("--at-once", type=int, default=14, help="how many models share the GPU's memory")
    arguments = parser.parse_args()
    suite = arguments.suite or "models"
    workloads, ways = SUITES[suite], COMPILED if arguments.suite else USUAL
    ways += ("every norm",) * arguments.check_rule
    names = [name for name in workloads if re.search(arguments.match, name)]
    if not names:
        parser.error(f"--match {arguments.match!r} picks no model")
    results.require_gpu()
    measured: dict[str, Figures] = {}
    for first in range(0, len(names), arguments.at_once):
        batch = names[first : first + arguments.at_once]
        with workers(len(batch)) as submit:
            futures = {name: submit(prepare, name, ways, arguments.seconds, arguments.kernels) for name in batch}
            for name, future in futures.items():
                if future.exception():
                    print(f"{name} failed: {future.exception()!r:.2000}")
                    continue
                for kind, figures in future.result().items():
                    measured.setdefault(kind, {})[name] = figures
    print(*(models_table(measured[kind], kind) for kind in TITLES if measured), sep="\n\n")
    if measured and (arguments.output or list(measured["us"]) == list(workloads)):
        print("Saved", results.save(suite, measured, arguments.output or results.FOLDER))
    if failed := [name for name in names if name not in measured.get("us", {})]:
        raise SystemExit(f"Not measured: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
