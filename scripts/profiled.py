"""The Python half of profile.sh: the call to profile, and a summary of Nsight Compute's CSV."""

import argparse
import csv
import re
import sys

import torch

from cutenorm.formula.dtypes import KERNEL_FLOATS
from cutenorm.tables import table
from perf.blocks import FORMULAS, Block
from perf.cases import ALL, QUANTISED, Case
from perf.contenders import call_of
from perf.results import require_gpu

STALL = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio")


def summary(metrics: dict[str, str]) -> str:
    def number(name: str) -> float:
        return float(metrics[name].replace(",", ""))

    stalls = {match[1]: number(name) for name in metrics if (match := STALL.fullmatch(name))}
    top, nanoseconds = max(stalls, key=stalls.__getitem__), number("gpu__time_duration.sum")
    moved = number("dram__bytes_read.sum") + number("dram__bytes_write.sum")
    lines = {
        "Time": f"{nanoseconds / 1000:.1f} us",
        "DRAM bandwidth": f"{moved / nanoseconds / 1000:.2f} TB/s",
        "Achieved occupancy": f"{number('sm__warps_active.avg.pct_of_peak_sustained_active'):.0f}%",
        "Issue slots in use": f"{number('smsp__issue_active.avg.pct_of_peak_sustained_active'):.0f}%",
        "Top stall": f"{top} ({stalls[top] / sum(stalls.values()):.0%} of warp time)",
    }
    return table(["Kernel", metrics["Kernel Name"].split("__")[0]], lines.items())


def main() -> None:
    parser = argparse.ArgumentParser("scripts/profile.sh")
    steps = parser.add_subparsers(dest="step", required=True)
    steps.add_parser("summarise")
    run = steps.add_parser("run", prog="scripts/profile.sh")
    row_ops = {case.op for case in ALL + QUANTISED}
    run.add_argument("op", choices=sorted(row_ops | {name + way for name in FORMULAS for way in ("", "_bwd")}))
    run.add_argument("sizes", nargs="+", help=f"of x, and for rows perhaps one of {', '.join(KERNEL_FLOATS)}")
    arguments = parser.parse_args()
    if arguments.step == "summarise":
        print(*map(summary, list(csv.DictReader(sys.stdin))[1:]), sep="\n\n")  # the first line holds the units
        return
    sizes, dtype = arguments.sizes, "bfloat16"
    if arguments.op in row_ops and sizes[-1] in KERNEL_FLOATS:
        *sizes, dtype = sizes
    if not all(size.isdecimal() for size in sizes) or (arguments.op in row_ops and len(sizes) != 2):
        run.error(f"{arguments.op} takes {'ROWS WIDTH [DTYPE]' if arguments.op in row_ops else 'the sizes of x'}")
    require_gpu()
    shape = tuple(map(int, sizes))
    case = Case(arguments.op, shape[0], shape[1], dtype) if arguments.op in row_ops else Block(arguments.op, shape)
    call = call_of(case, "cuda")
    with torch.cuda.profiler.profile():
        call()
        torch.cuda.synchronize()


if __name__ == "__main__":
    main()
