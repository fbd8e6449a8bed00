"""Races cutenorm against a copy and every installed peer: `python -m perf.race`. docs/performance.md has the method."""

import argparse
import multiprocessing
import os
import re
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from cutenorm.accuracy import Expected, error_over_bound
from cutenorm.timing import capture_stream, copy_time, device_time, input_sets

from . import results
from .cases import ALL, FP8_SCALE, Case
from .contenders import CONTENDERS, OURS, Forward, prepared
from .report import tables

COLOURS = re.compile(r"\x1b\[\d+m")
# Peers round in other places, so they are only held to computing the same function: this much relative error.
PEER_ERROR = {"fp8": 0.07, "other": 0.03}


def expected_outputs(case: Case, tensors: dict[str, Tensor]) -> list[Expected]:
    if case.op == "transpose":
        return [Expected(tensors["x"].t().double(), torch.zeros((), device="cuda"))]
    moved = {
        name: t.mT if case.norm == "channels" and t.dim() > 1 else t for name, t in tensors.items() if name != "scale"
    }
    expected = case.reference().expected(moved)
    if case.op == "fp8":
        return [Expected((expected["y"].value / FP8_SCALE).clamp(-448, 448), expected["y"].margin / FP8_SCALE)]
    names = (
        [f"d{name}" for name in tensors if f"d{name}" in expected]
        if case.backward
        else ["y", "sum"][: 1 + (case.op == "add")]
    )
    return [expected[name] for name in names]


def check(name: str, case: Case, outputs: Any, expected: Sequence[Expected]) -> None:
    for output, wanted in zip([outputs] if isinstance(outputs, Tensor) else outputs, expected, strict=True):
        output = output.mT if case.norm == "channels" and output.dim() > 1 else output
        if name == OURS:
            right = error_over_bound(output, wanted) <= 1
        else:
            right = (output.double() - wanted.value).norm() <= PEER_ERROR.get(
                case.op, PEER_ERROR["other"]
            ) * wanted.value.norm()
        if not right:
            raise ArithmeticError(f"{name} is wrong on {case}")


def attempt(name: str, failures: dict[str, str], step: Any) -> Any:
    """A peer that is missing is left out, and one that fails is recorded. Our own failure ends the race."""
    try:
        return step()
    except Exception as error:
        if name == OURS:
            raise
        if not isinstance(error, ModuleNotFoundError):
            first_line = COLOURS.sub("", str(error)).strip().partition("\n")[0]
            failures[name] = f"{type(error).__name__}: {first_line}"[:160]
        return None


class Heat:
    """One case, with every contender that has the op compiled for it."""

    def __init__(self, case: Case, names: Sequence[str]) -> None:
        self.case = case
        self.failures: dict[str, str] = {}
        warmed = {name: attempt(name, self.failures, lambda name=name: self.warm(name)) for name in names}
        self.forwards: dict[str, Forward] = {name: forward for name, forward in warmed.items() if forward}
        torch.cuda.empty_cache()

    def warm(self, name: str) -> Forward | None:
        forward = CONTENDERS[name](self.case)
        if forward:
            prepared(name, self.case, forward, self.case.inputs())()
        return forward

    def time(
        self, name: str, sets: Sequence[dict[str, Tensor]], expected: Sequence[Expected], checked: dict[str, Tensor]
    ) -> float:
        own = {key: tensor.clone() for key, tensor in checked.items()}  # some contenders work in place
        check(name, self.case, prepared(name, self.case, self.forwards[name], own)(), expected)
        return round(device_time([prepared(name, self.case, self.forwards[name], tensors) for tensors in sets]), 3)

    def run(self) -> dict[str, Any]:
        case, checked = self.case, self.case.inputs()
        expected, sets = expected_outputs(case, checked), [case.inputs() for _ in range(input_sets(case.bytes_moved))]
        copy = copy_time(case.bytes_moved)
        times = {
            name: attempt(name, self.failures, lambda name=name: self.time(name, sets, expected, checked))
            for name in self.forwards
        }
        times = {name: time for name, time in times.items() if time}
        return {**asdict(case), "copy_us": round(copy, 3), "us": times, "failures": self.failures}


def run_share(cases: Sequence[Case], names: Sequence[str], all_compiled: Any, gpu: Any) -> list[dict[str, Any]]:
    """Workers compile side by side, which is most of the work, and then take turns on the GPU."""
    with torch.cuda.stream(capture_stream()):
        try:
            heats = [Heat(case, names) for case in cases]
            torch.cuda.synchronize()
        finally:
            all_compiled.wait()
        with gpu:
            rows = [heat.run() for heat in heats]
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    return rows


def race(cases: Sequence[Case], names: Sequence[str], workers: int) -> list[dict[str, Any]]:
    workers, context, rows = min(workers, len(cases)), multiprocessing.get_context("spawn"), []
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with (
        context.Manager() as manager,
        ProcessPoolExecutor(workers, context) as pool,
        tqdm(total=len(cases), unit="case") as bar,
    ):
        all_compiled, gpu = manager.Barrier(workers), manager.Lock()
        for share in as_completed(
            [pool.submit(run_share, cases[first::workers], names, all_compiled, gpu) for first in range(workers)]
        ):
            rows += share.result()
            bar.update(len(share.result()))
    return sorted(rows, key=lambda row: cases.index(Case(row["op"], row["rows"], row["width"], row["dtype"])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="a regular expression that picks cases, such as '^ln '")
    parser.add_argument("--peers", nargs="*", choices=list(CONTENDERS)[1:], default=list(CONTENDERS)[1:])
    parser.add_argument("--workers", type=int, default=min(15, os.cpu_count() or 1))
    parser.add_argument("--output", type=Path, help="a folder for the JSON; a full race goes to perf/results")
    arguments = parser.parse_args()
    cases = [case for case in ALL if re.search(arguments.match, str(case))]
    if not cases:
        parser.error(f"--match {arguments.match!r} picks no case")
    results.require_gpu()
    rows = race(cases, [OURS, *arguments.peers], arguments.workers)
    if arguments.output or (cases == ALL and arguments.peers == parser.get_default("peers")):
        print("Saved", results.save("race", {"cases": rows}, arguments.output or results.FOLDER))
    print(*tables(rows), sep="\n\n")


if __name__ == "__main__":
    main()
