"""Times other tilings beside the one that cutenorm/tuning/ picks: `python -m scripts.sweep --help`."""

import argparse
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tqdm import tqdm

from cutenorm import tuning
from cutenorm.commands.parallel import on_all_cores
from cutenorm.commands.timing import capture_stream, copy_time, device_time, input_sets
from cutenorm.cubins import sources
from cutenorm.cubins.resources import registers_and_spills
from cutenorm.planning import execution
from cutenorm.specs.rows import NormSpec
from cutenorm.specs.target import Target
from cutenorm.specs.tiling import WARP, ForwardTiling, Tiling, Variant, shared_memory_bound
from cutenorm.tables import table
from cutenorm.tuning import pace
from cutenorm.tuning.row_split import row_split, whole_warps
from perf.cases import ALL, HELD_OUT_WIDTHS, Case
from perf.contenders import call_of, variants_of
from perf.results import current_target, require_gpu

# The rules were drawn from these widths.
WIDTHS = [
    64, 128, 192, 256, 384, 512, 576, 640, 768, 896, 960, 1000, 1024, 1152, 1280, 1408, 1536, 1792, 2048, 2049, 2304,
    2560, 2880, 3072, 3200, 3584, 3840, 4096, 4097, 4608, 5001, 5120, 5376, 6144, 6656, 7168, 8192, 10240, 11111, 12288,
    16384, 18432, 20480, 32768, 65536,
]  # fmt: skip


def fits(variant: Variant) -> bool:
    tiling, spec = variant.tiling, variant.spec
    assert tiling is not None and isinstance(spec, NormSpec)
    shared_memory = shared_memory_bound(spec, tiling) * max(1, tiling.blocks_per_sm)
    complete = tiling.threads % WARP == 0 and (tiling.block_rows <= 16 or tiling.block_rows % 16 == 0)
    resident = tiling.threads <= 1024 and tiling.threads * tiling.blocks_per_sm <= 2048 and tiling.blocks_per_sm <= 32
    return complete and resident and shared_memory <= variant.target.shared_memory


def compile_variant(variant: Variant) -> tuple[int, int]:
    return registers_and_spills(sources.compiled(variant).image)


@contextmanager
def tiled_as(variant: Variant) -> Iterator[None]:
    usual = tuning.tiling_for
    execution.state.clear()
    with mock.patch.object(
        tuning, "tiling_for", lambda spec, *rest: variant.tiling if spec == variant.spec else usual(spec, *rest)
    ):
        yield


def time_variants(case: Case, variants: Sequence[Variant], pool: Any) -> Iterator[float]:
    """Each one's time over a copy's."""
    calls, copy = [call_of(case, "cuda") for _ in range(input_sets(case.bytes_moved))], copy_time(case.bytes_moved)
    for variant in variants:
        with tiled_as(variant):
            yield round(device_time(calls, replays=5, pool=pool) / copy, 4)


def sweep(cases: Sequence[Case], target: Target, output: Path) -> list[dict[str, Any]]:
    """The first row of each case is the tiling of the rules."""
    needed = {case: variants_of(case, target) for case in cases}
    tried = {}
    for case, variants in needed.items():
        usual = variants[case.backward]
        others = [replace(usual, tiling=tiling) for tiling in neighbours(case, usual)]
        tried[case] = list(dict.fromkeys([usual, *filter(fits, others)]))
    everything = list(dict.fromkeys(itertools.chain(*tried.values(), *needed.values())))
    used = on_all_cores(compile_variant, everything)
    rows, anchor = [], torch.cuda.CUDAGraph()
    with torch.cuda.graph(anchor):  # keeps one pool of memory alive, so that each capture need not allocate its own
        torch.zeros(1, device="cuda")
    torch.autograd.set_multithreading_enabled(False)  # plans belong to a thread, and `tiled_as` clears this one's
    with torch.cuda.stream(capture_stream()), output.open("w") as file:
        for case in tqdm(cases, "timing", mininterval=5):
            variants = [variant for index, variant in enumerate(tried[case]) if index == 0 or used[variant][1] <= 16]
            for variant, ratio in zip(variants, time_variants(case, variants, anchor.pool()), strict=True):
                assert variant.tiling is not None
                rows.append({"case": str(case), "over_copy": ratio, "used": used[variant], **asdict(variant.tiling)})
                print(json.dumps(rows[-1]), file=file, flush=True)
    return rows


def neighbours(case: Case, usual: Variant) -> Iterator[Tiling]:
    """Tilings that differ from the rules' in one respect."""
    tiling = usual.tiling
    assert tiling is not None
    for vectors in (1, 2, 3, 4):
        other = replace(tiling, **vars(row_split(case.width, tiling.vector_size, vectors, tiling.cluster)))
        groups = tiling.block_rows if case.backward else tiling.threads // other.threads_per_row
        yield replace(other, block_rows=whole_warps(other, groups))
    yield replace(tiling, early_parameters=not tiling.early_parameters)
    yield replace(tiling, rows_per_thread=3 - min(2, tiling.rows_per_thread))
    if not isinstance(tiling, ForwardTiling):
        yield from (replace(tiling, stages=tiling.stages + more) for more in (-1, 1) if tiling.stages > 2)
        step = WARP // tiling.lanes
        yield from (
            replace(tiling, block_rows=tiling.block_rows + more)
            for more in (-step, step)
            if tiling.block_rows + more > 0
        )
    else:
        yield replace(tiling, stages=1 - tiling.stages)
        yield from (replace(tiling, lookahead=tiling.lookahead * factor) for factor in (0, 2))
        yield replace(tiling, few_blocks=False)


def summary(rows: Sequence[dict[str, Any]]) -> str:
    lines = []
    for case, group in itertools.groupby(rows, lambda row: row["case"]):
        usual, *others = group
        best = min([usual, *others], key=lambda row: row["over_copy"])
        changes = [f"{name}={best[name]}" for name in list(usual)[3:] if best[name] != usual[name]]
        lines.append([case, f"{usual['over_copy']:.3f}", f"{best['over_copy']:.3f}", " ".join(changes)])
    return table(["Time over copy", "Rules", "Best tried", "With"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--ops", nargs="+", default=["rms", "ln"], choices=sorted({case.op for case in ALL} - {"transpose"})
    )
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS)
    parser.add_argument(
        "--held-out",
        dest="widths",
        action="store_const",
        const=HELD_OUT_WIDTHS,
        help="widths that the rules did not see",
    )
    parser.add_argument(
        "--elements", nargs="+", type=int, default=[1, 2**17, 2**22, 2**26], help="in x; they give the row counts"
    )
    parser.add_argument("--share", type=float, default=pace.SHARE, help="of the peak bandwidth, for a backward's pace")
    parser.add_argument("--output", type=Path, default=Path("sweep.jsonl"))
    arguments = parser.parse_args()
    require_gpu()
    pace.SHARE = arguments.share
    sizes = itertools.product(arguments.ops, arguments.widths, arguments.elements)
    cases = list(dict.fromkeys(Case(op, max(1, elements // width), width) for op, width, elements in sizes))
    print(summary(sweep(cases, current_target(), arguments.output)))


if __name__ == "__main__":
    main()
