"""The Python half of profile.sh: the call to profile, and a summary of Nsight Compute's CSV."""

import argparse
import csv
import re
import sys

import torch

from cutenorm.tables import table
from perf.cases import ALL, Case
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
    run.add_argument("op", choices=sorted({case.op for case in ALL}))
    run.add_argument("rows", type=int)
    run.add_argument("width", type=int)
    run.add_argument("dtype", nargs="?", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    arguments = parser.parse_args()
    if arguments.step == "summarise":
        print(summary(list(csv.DictReader(sys.stdin))[-1]))
        return
    require_gpu()
    call_of(Case(arguments.op, arguments.rows, arguments.width, arguments.dtype), "cuda")()
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
