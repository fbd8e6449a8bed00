"""Tables for the terminal and the docs."""

from collections.abc import Iterable, Sequence


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from tabulate import tabulate  # The ops must import on a host that has only torch and cuda-python.

    return tabulate(list(rows), headers, "github", disable_numparse=True)
