"""Races cutenorm against a copy and every installed peer: `python -m perf.race`. docs/performance.md has the method."""

import argparse
import math
import os
import re
from collections.abc import Sequence
from concurrent.futures import as_completed
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from tqdm import tqdm

from cutenorm.commands.accuracy import Expected, error_over_bound
from cutenorm.commands.timing import capture_stream, copy_time, device_time, input_sets

from . import results
from .between_gemms import layer_time
from .block_contenders import called
from .blocks import ALL_BLOCKS, GROUP_SHAPES, HELD_OUT_FORMULAS, Block
from .cases import ALL, AWKWARD, FP8_SCALE, HELD_OUT, QUANTISED, QUANTISERS, Case
from .contenders import NAMES, OURS, Forward, forward_of, prepared
from .model_blocks import MODEL_BLOCKS
from .ordinary import ORDINARY
from .report import Row, case_of, tables
from .turns import Measurement, workers

PROCESSES = min(15, os.cpu_count() or 1)
RACES: dict[str, Sequence[Case | Block]] = {
    "race": ALL, "held-out": HELD_OUT, "blocks": ALL_BLOCKS, "awkward": AWKWARD, "quantised": QUANTISED,
    "formulas": HELD_OUT_FORMULAS, "model-blocks": MODEL_BLOCKS,
    "ordinary": [*ORDINARY], "group-shapes": [block for each in GROUP_SHAPES.values() for block in each],
}  # fmt: skip
ROUNDS = 2  # each contender keeps its faster one: now and then a card is 10% slower for a tenth of a second
COLOURS = re.compile(r"\x1b\[\d+m")
# Peers and blocks round in other places, so they only have to compute the same function: this relative error.
PEER_ERROR, PEER_ERROR_IN_FP8 = 0.03, 0.07
CHECKED_ROWS = 256  # of codes and scales: two swizzled tiles


def expected_outputs(case: Case | Block, tensors: dict[str, Tensor]) -> list[Expected]:
    if isinstance(case, Block):
        exact = prepared(
            "torch",
            case,
            called(case.function),
            {name: each.double() if each.is_floating_point() else each for name, each in tensors.items()},
        )()
        return [Expected(each, torch.zeros(())) for each in ([exact] if isinstance(exact, Tensor) else exact)]
    if case.op in QUANTISERS:  # the tests hold the CPU implementation to an independent reference
        on_cpu = {"x": tensors["x"][:CHECKED_ROWS].cpu(), "weight": tensors["weight"].cpu()}
        return [Expected(each, torch.zeros(())) for each in cast(Forward, forward_of(OURS, case))(on_cpu)]
    if case.op == "transpose":
        return [Expected(tensors["x"].t().double(), torch.zeros((), device="cuda"))]
    moved = {
        name: t.mT if case.norm == "channels" and t.dim() > 1 else t for name, t in tensors.items() if name != "scale"
    }
    expected = case.reference().expected(moved)
    if case.op == "fp8":
        return [Expected((expected["y"].value / FP8_SCALE).clamp(-448, 448), expected["y"].margin / FP8_SCALE)]
    if case.backward:
        return [expected[f"d{name}"] for name in tensors if f"d{name}" in expected]
    return [expected["y"], expected["sum"]] if case.op == "add" else [expected["y"]]


def have_same_start(output: Tensor, wanted: Tensor) -> bool:
    """Another order of summation moves fp32 scales by their last bits, and a few codes across a tie."""
    output = output[: len(wanted)].cpu()
    if output.dtype == torch.float32:
        return torch.allclose(output, wanted, atol=0)
    return bool((output.view(torch.uint8) == wanted.view(torch.uint8)).float().mean() > 0.999)


def check(name: str, case: Case | Block, outputs: Any, expected: Sequence[Expected]) -> None:
    pairs = list(zip([outputs] if isinstance(outputs, Tensor) else outputs, expected, strict=True))
    for output, wanted in pairs[case.op == "post_norm_bwd" :]:  # that dx depends on the mask
        output = output.mT if case.norm == "channels" and output.dim() > 1 else output
        if case.op in QUANTISERS:
            right = have_same_start(output, wanted.value)
        elif name == OURS and isinstance(case, Case):
            right = error_over_bound(output, wanted) <= 1
        else:
            allowed = PEER_ERROR_IN_FP8 if case.op == "fp8" else PEER_ERROR
            right = (output.double() - wanted.value).norm() <= allowed * wanted.value.norm()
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

    def __init__(self, case: Case | Block, names: Sequence[str]) -> None:
        self.case = case
        self.failures: dict[str, str] = {}
        warmed = {name: attempt(name, self.failures, partial(self.warm, name)) for name in names}
        self.forwards: dict[str, Forward] = {name: forward for name, forward in warmed.items() if forward}
        torch.cuda.empty_cache()

    def warm(self, name: str) -> Forward | None:
        forward = forward_of(name, self.case)
        if forward:
            prepared(name, self.case, forward, self.case.inputs())()
        return forward

    def verified(self, name: str, tensors: dict[str, Tensor], expected: Sequence[Expected]) -> bool:
        own = {key: tensor.clone() for key, tensor in tensors.items()}  # some contenders work in place
        check(name, self.case, prepared(name, self.case, self.forwards[name], own)(), expected)
        return True

    def time(self, name: str, sets: Sequence[dict[str, Tensor]]) -> float:
        return device_time([prepared(name, self.case, self.forwards[name], tensors) for tensors in sets])

    def run(self) -> Row:
        case, sets = self.case, [self.case.inputs() for _ in range(input_sets(self.case.bytes_moved))]
        checked = sets[0] | ({"x": torch.zeros_like(sets[0]["x"])} if case.norm == "post_norm" else {})  # no mask shows
        verify = partial(self.verified, tensors=checked, expected=expected_outputs(case, checked))
        right = [name for name in self.forwards if attempt(name, self.failures, partial(verify, name))]
        copy, times = math.inf, dict.fromkeys(right, math.inf)
        for _ in range(ROUNDS):
            copy = min(copy, copy_time(case.bytes_moved))
            for name in right:
                times[name] = min(times[name], attempt(name, self.failures, partial(self.time, name, sets)) or math.inf)
        finished = {name: round(time, 3) for name, time in times.items() if time < math.inf}
        row = {**asdict(case), "copy_us": round(copy, 3), "us": finished, "failures": self.failures}
        return row | ({"with_gemms_us": self.with_gemms(sets)} if type(case) is Block else {})

    def with_gemms(self, sets: Sequence[dict[str, Tensor]]) -> dict[str, float]:
        written = [tensors["dy" if self.case.backward else "x"] for tensors in sets]
        calls: dict[str, Sequence[Any]] = {"no norm": [each.detach for each in written]}
        for name in (each for each in (OURS, "compile") if each in self.forwards):
            calls[name] = [prepared(name, self.case, self.forwards[name], tensors) for tensors in sets]
        rounds = [{name: layer_time(each, written) for name, each in calls.items()} for _ in range(ROUNDS)]
        return {name: round(min(each[name] for each in rounds), 3) for name in calls}


def prepare_share(cases: Sequence[Case | Block], names: Sequence[str]) -> Measurement:
    torch.cuda.set_stream(capture_stream())
    heats = [Heat(case, names) for case in cases]
    return lambda: [heat.run() for heat in heats]


def race(cases: Sequence[Case | Block], names: Sequence[str], processes: int = PROCESSES) -> list[Row]:
    count, rows = min(processes, len(cases)), []
    with workers(count) as submit, tqdm(total=len(cases), unit="case") as bar:
        for share in as_completed([submit(prepare_share, cases[first::count], names) for first in range(count)]):
            rows += share.result()
            bar.update(len(share.result()))
    return sorted(rows, key=lambda row: cases.index(case_of(row)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="a regular expression that picks cases, such as '^ln '")
    kinds = parser.add_mutually_exclusive_group()
    for kind, meaning in {
        "held-out": "widths that the tiling rules never saw",
        "blocks": "norms with their neighbours, and GroupNorm",
        "formulas": "blocks that the tiling rules never saw",
        "model-blocks": "blocks that join, pad, sum experts or index",
        "group-shapes": "GroupNorm with few or odd pixels, and the backward on UNets' inputs",
        "ordinary": "narrow and very long rows, unusual head sizes, and GroupNorm in other kinds of model",
        "awkward": "odd widths, and the backward along dim=1",
        "quantised": "MXFP8, MXFP4, NVFP4 and other dynamic scales",
    }.items():
        kinds.add_argument(f"--{kind}", dest="kind", action="store_const", const=kind, help=f"race {meaning}")
    parser.add_argument("--peers", nargs="*", choices=NAMES[1:], default=NAMES[1:])
    parser.add_argument("--workers", type=int, default=PROCESSES)
    parser.add_argument("--output", type=Path, help="a folder for the JSON; a full race goes to perf/results")
    arguments = parser.parse_args()
    kind = arguments.kind or "race"
    every_case = RACES[kind]
    cases = [case for case in every_case if re.search(arguments.match, str(case))]
    if not cases:
        parser.error(f"--match {arguments.match!r} picks no case")
    results.require_gpu()
    rows = race(cases, [OURS, *arguments.peers], arguments.workers)
    if arguments.output or (cases == every_case and arguments.peers == parser.get_default("peers")):
        print("Saved", results.save(kind, {"cases": rows}, arguments.output or results.FOLDER))
    print(*tables(rows), sep="\n\n")


if __name__ == "__main__":
    main()
