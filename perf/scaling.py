"""Time and workspace as the rows, or GroupNorm's pixels, grow tenfold: `python -m perf.scaling`."""

from itertools import pairwise
from typing import Any

import torch

from cutenorm.commands.timing import Call, capture_stream, device_time, input_sets
from cutenorm.tables import table

from . import results
from .blocks import Block
from .cases import Case
from .contenders import call_of

OPS, WIDTH = ("rms", "ln", "add", "rms_bwd", "ln_bwd"), 4096
# An image of 128 channels with 32 pixels for each row has as many elements.
IMAGE_OPS, CHANNELS = ("group_norm", "group_norm_last", "group_norm_bwd", "group_norm_last_bwd"), 128
ROWS = [10**power for power in range(6)]
Step = dict[str, Any]


def workspace_bytes(call: Call) -> int:
    """What a call holds at its peak beyond its outputs."""
    torch.cuda.reset_peak_memory_stats()
    outputs = call()
    memory = torch.cuda.memory_stats()
    del outputs
    return memory["requested_bytes.all.peak"] - memory["requested_bytes.all.current"]


def measure(op: str, rows: int) -> Step:
    case = Case(op, rows, WIDTH) if op in OPS else Block(op, (1, CHANNELS, rows, WIDTH // CHANNELS))
    with torch.cuda.stream(capture_stream()):
        calls = [call_of(case, "cuda") for _ in range(input_sets(case.bytes_moved))]
        return {"rows": rows, "us": round(device_time(calls), 3), "workspace": workspace_bytes(calls[0])}


def scaling_table(measured: dict[str, list[Step]]) -> str:
    lines = []
    for op, steps in measured.items():
        growth = [f"{after['us']:.1f} (x{after['us'] / before['us']:.2f})" for before, after in pairwise(steps)]
        lines.append([f"{op}, us", f"{steps[0]['us']:.1f}", *growth])
        if any(step["workspace"] for step in steps):
            lines.append([f"{op}, workspace in KiB", *(step["workspace"] // 1024 for step in steps)])
    return table(["Rows", *(f"{step['rows']:,}" for step in next(iter(measured.values())))], lines)


def main() -> None:
    output = results.output_folder(__doc__)
    results.require_gpu()
    measured = {op: [measure(op, rows) for rows in ROWS] for op in OPS + IMAGE_OPS}
    print(scaling_table(measured), "\nSaved", results.save("scaling", {"width": WIDTH, "steps": measured}, output))


if __name__ == "__main__":
    main()
