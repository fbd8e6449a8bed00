"""Redraws the tables in the docs, and the blocks' plot, from perf/results: `python -m perf.redraw`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from . import results
from .blocks import BLOCKS, GROUP_NORMS
from .contenders import OURS
from .report import Row, case_of
from .show import tables_of

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md"]
# A table stands between a comment that names its file and its kind, and one that ends it.
MARKED = re.compile(r"(<!-- table: (\S+) ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
SERIES = {
    "torch": {"label": "eager torch", "color": "grey", "marker": "s"},
    "compile": {"label": "torch.compile", "color": "steelblue", "marker": "D"},
    OURS: {"label": OURS, "color": "crimson", "marker": "o"},
}


def redrawn(page: Path) -> str:
    def marked(match: re.Match[str]) -> str:
        return f"{match[1]}{tables_of(results.FOLDER / f'{match[2]}.json')[match[3]]}\n{match[4]}"

    return MARKED.sub(marked, page.read_text(encoding="utf-8"))


def plot(card: str, rows: list[Row]) -> Figure:
    figure = Figure(figsize=(9, 7.5), layout="constrained")
    axes, ticks = figure.subplots(), [1, 1.5, 2, 3, 5, 10, 20, 50]
    axes.axvline(1, color="black", linewidth=1, label="a copy")
    for name, style in SERIES.items():
        ratios = [min(time for own, time in row["us"].items() if own.startswith(name)) / row["copy_us"] for row in rows]
        axes.scatter(ratios, range(len(rows)), s=28, zorder=3, **style)  # type: ignore[arg-type]
    axes.set(xscale="log", xlabel="Time over a copy of the same bytes (lower is better)", ylim=(len(rows), -1))
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(range(len(rows)), [str(case_of(row)) for row in rows], fontsize=9)
    axes.set_title(f"Norms with their neighbours on an {card}, bf16")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(SERIES) + 1)
    return figure


def main() -> None:
    for page in PAGES:
        page.write_text(redrawn(page), encoding="utf-8")
    recorded = results.load(results.FOLDER / "blocks-h200.json")
    rows = [row for row in recorded["cases"] if case_of(row) in BLOCKS + GROUP_NORMS]
    plot(recorded["card"], rows).savefig(ROOT / "docs/blocks.png", dpi=90)


if __name__ == "__main__":
    main()
