"""Results as tables."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any

from cutenorm.tables import table

from .blocks import FORMULAS, Block
from .cases import Case
from .contenders import BACKEND, NAMES, OURS
from .model_blocks import ModelBlock
from .ordinary import ORDINARY

Row = dict[str, Any]
FAR = 2.5


def case_of(row: Row) -> Case | Block:
    if "shape" in row:
        block = Block(row["op"], tuple(row["shape"]))
        return block if block.norm in FORMULAS else ModelBlock(block.op, block.shape)
    return Case(row["op"], row["rows"], row["width"], row["dtype"])


def group_of(row: Row) -> str:
    case = case_of(row)
    return f"{ORDINARY[case]}, {'backward' if case.backward else 'forward'}" if case in ORDINARY else case.group


def over_copy(row: Row) -> float:
    return row["us"][OURS] / row["copy_us"]


def lead(row: Row) -> float | None:
    """The best peer's time over ours."""
    peers = [time for name, time in row["us"].items() if name not in (OURS, BACKEND)]
    return min(peers) / row["us"][OURS] if peers else None


def case_table(rows: Sequence[Row]) -> str:
    def cell(row: Row, name: str) -> str:
        if name in row["us"]:
            return f"{row['us'][name] / row['copy_us']:.2f}"
        return "fails" if name in row["failures"] else ""

    names = [name for name in NAMES if any(cell(row, name) for row in rows)]
    lines = [[case_of(row), f"{row['copy_us']:.1f}", *(cell(row, name) for name in names)] for row in rows]
    if all("with_gemms_us" in row for row in rows):
        lines = [[*line, lead_between_gemms(row["with_gemms_us"])] for line, row in zip(lines, rows, strict=True)]
        names.append("Speed over compile, between GEMMs")
    return table(["Case", "Copy, us", *names], lines)


def added_by(times: dict[str, float]) -> dict[str, float]:
    """Returns what each way adds to the time of a layer with no norm."""
    return {name: time - times["no norm"] for name, time in times.items() if name != "no norm"}


def lead_between_gemms(times: dict[str, float]) -> str:
    added = added_by(times)
    return f"{added['compile'] / added[OURS]:.2f}" if "compile" in added else ""


def summary_table(rows: Sequence[Row]) -> str:
    lines = []
    for group in dict.fromkeys(group_of(row) for row in rows):
        members = [row for row in rows if group_of(row) == group]
        ratios, leads = [over_copy(row) for row in members], [value for value in map(lead, members) if value]
        figures = [geometric_mean(ratios), max(ratios), *([geometric_mean(leads), min(leads)] if leads else [])]
        lines.append([group, len(members), *(f"{figure:.3f}" for figure in figures)])
    headers = ["Cases", "Count", "Time over copy", "Highest", "Speed over best peer", "Lowest"]
    return table(headers, lines)


def far_table(rows: Sequence[Row]) -> str:
    """Lists the cases that are far from a copy."""
    lines = [[case_of(row), f"{over_copy(row):.1f}"] for row in rows if over_copy(row) > FAR]
    return table(["Case", "Time over copy"], lines)


def tables(rows: Sequence[Row]) -> list[str]:
    return [case_table(rows), summary_table(rows)]


def times_table(heading: str, measured: dict[str, dict[str, float]], cell: Callable[[float], str]) -> str:
    names = list(dict.fromkeys(name for times in measured.values() for name in times))
    lines = [
        [title, *(cell(times[name]) if name in times else "" for name in names)] for title, times in measured.items()
    ]
    return table([heading, *names], lines)
