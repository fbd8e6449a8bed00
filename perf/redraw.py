"""Redraws the tables in the docs, and the bandwidth plot, from perf/results: `python -m perf.redraw`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from . import results
from .busy_card import busy_table
from .cases import CORE
from .contenders import CONTENDERS, OURS
from .host import host_table
from .latency import between_gemms_table, latency_table
from .models import TITLES, models_table
from .report import Row, case_of, case_table, summary_table
from .scaling import scaling_table

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "docs/performance.md"]
# A table stands between a comment that names it and one that ends it.
MARKED = re.compile(r"(<!-- table: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)
TIME_TABLES = {"busy": busy_table, "host": host_table, "latency": latency_table, "models": models_table}


def recorded_tables() -> dict[str, str]:
    tables = {}
    for path in results.FOLDER.glob("*.json"):
        recorded = results.load(path)
        if "cases" in recorded:
            rows = recorded["cases"]
            tables[path.stem], tables[f"{path.stem} summary"] = case_table(rows), summary_table(rows)
            tables[f"{path.stem} headline"] = summary_table([row for row in rows if case_of(row) in CORE])
        elif "steps" in recorded:
            tables[path.stem] = scaling_table(recorded["steps"])
        else:
            kind = path.stem.partition("-")[0]
            tables[path.stem] = TIME_TABLES[kind](recorded["us"])
            if kind == "models":
                tables |= {f"{path.stem} {key}": models_table(recorded[key], key) for key in TITLES if key in recorded}
            if kind == "latency":
                tables[f"{path.stem} between GEMMs"] = between_gemms_table(recorded["us"])
    return tables


def redrawn(page: Path) -> str:
    tables = recorded_tables()
    return MARKED.sub(lambda match: f"{match[1]}{tables[match[2]]}\n{match[3]}", page.read_text(encoding="utf-8"))


def plot(card: str, rows: list[Row]) -> Figure:
    figure = Figure(figsize=(12, 5.5), layout="constrained")
    axes = figure.subplots()
    times = {"copy": [row["copy_us"] for row in rows]} | {
        name: [row["us"].get(name, float("nan")) for row in rows] for name in CONTENDERS
    }
    for (name, series), marker in zip(times.items(), "_osD^vP*X", strict=True):
        bandwidth = [case_of(row).bytes_moved / time / 1e6 for row, time in zip(rows, series, strict=True)]
        style = {"copy": {"color": "black", "s": 330}, OURS: {"color": "crimson", "s": 60, "zorder": 3}}.get(
            name, {"s": 24, "alpha": 0.75}
        )
        axes.scatter(range(len(rows)), bandwidth, marker=marker, label=name, **style)  # type: ignore[arg-type]
    axes.set_xticks(range(len(rows)), [str(case_of(row)) for row in rows], rotation=60, ha="right", fontsize=8)
    axes.set(ylabel="TB/s (higher is better)", ylim=0, title=f"Bandwidth of the mid and large cases on an {card}, bf16")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right upper")
    return figure


def main() -> None:
    for page in PAGES:
        page.write_text(redrawn(page), encoding="utf-8")
    recorded = results.load(results.FOLDER / "race-h200.json")
    rows = [row for row in recorded["cases"] if case_of(row) in CORE and "decode" not in case_of(row).group]
    plot(recorded["card"], rows).savefig(ROOT / "docs/bandwidth.png", dpi=90)


if __name__ == "__main__":
    main()
