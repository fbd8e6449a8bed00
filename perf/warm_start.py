"""The first step of a compiled model in a new process whose caches are full: `python -m perf.warm_start`."""

import argparse
import re
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from . import results
from .models import COMPILED, WAYS, WORKLOADS, built, step_of
from .report import times_table


def first_step_seconds(name: str, way: str) -> float:
    model, inputs = built(name)
    torch.cuda.synchronize()
    start = time.perf_counter()
    step_of(WORKLOADS[name], model, inputs, *WAYS[way])()
    torch.cuda.synchronize()
    return round(time.perf_counter() - start, 2)


def in_new_processes(jobs: list[tuple[str, str]]) -> list[float]:
    with ProcessPoolExecutor(len(jobs), get_context("spawn")) as pool:
        return list(pool.map(first_step_seconds, *zip(*jobs, strict=True)))


def warm_start_table(measured: dict[str, dict[str, float]]) -> str:
    return times_table("Seconds for the first step", measured, "{:.2f}".format)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--match", default="Llama|Flux|Wan 14B|Wan's VAE$", help="a regular expression that picks models"
    )
    parser.add_argument("--output", type=Path, default=results.FOLDER, help="a folder for the JSON")
    arguments = parser.parse_args()
    results.require_gpu()
    jobs = [(name, way) for name in WORKLOADS if re.search(arguments.match, name) for way in COMPILED]
    if not jobs:
        parser.error(f"--match {arguments.match!r} picks no model")
    measured: dict[str, dict[str, float]] = {}
    # The first round fills the caches, unless they are full already.
    for (name, way), *seconds in zip(jobs, in_new_processes(jobs), in_new_processes(jobs), strict=True):
        measured.setdefault(name, {})[way] = min(seconds)
    print(warm_start_table(measured))
    print("Saved", results.save("warm-start", {"seconds": measured}, arguments.output))


if __name__ == "__main__":
    main()
