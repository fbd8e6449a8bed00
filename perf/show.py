"""Prints the recorded results, case by case: `python -m perf.show blocks-h200`. It needs no GPU."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import results
from .busy_card import busy_table
from .decode import decode_table
from .host import host_table
from .latency import between_gemms_table, latency_table
from .layers import layers_summary, layers_table
from .models import HEADLINE, TITLES, gains_table, models_table
from .report import case_table, far_table, summary_table
from .scaling import scaling_table
from .sharded import sharded_table
from .warm_start import warm_start_table

TIME_TABLES: dict[str, Callable[[Any], str]] = {
    "busy": busy_table,
    "decode": decode_table,
    "host": host_table,
    "latency": latency_table,
    "layers": layers_table,
    "sharded": sharded_table,
}
TIME_SUMMARIES: dict[str, Callable[[Any], str]] = {"latency": between_gemms_table, "layers": layers_summary}


def tables_of(path: Path) -> dict[str, str]:
    recorded, kind = results.load(path), path.stem.partition("-")[0]
    if "cases" in recorded:
        far = {"far": far_table(recorded["cases"])} if kind == "ordinary" else {}
        return {"cases": case_table(recorded["cases"]), "summary": summary_table(recorded["cases"]), **far}
    if "steps" in recorded:
        return {"times": scaling_table(recorded["steps"])}
    if "seconds" in recorded:
        return {"times": warm_start_table(recorded["seconds"])}
    if kind in TIME_TABLES:
        summary = {"summary": TIME_SUMMARIES[kind](recorded["us"])} if kind in TIME_SUMMARIES else {}
        return {"times": TIME_TABLES[kind](recorded["us"])} | summary
    tables = {key: models_table(recorded[key], key) for key in TITLES if key in recorded}
    if "peak_bytes" in recorded:
        headline = [name for name in HEADLINE if name in recorded["us"]]
        tables |= {"summary": gains_table(recorded), "headline": gains_table(recorded, headline)}
    return tables


def main() -> None:
    files = {path.stem: path for path in sorted(results.FOLDER.glob("*.json"))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"result files, or some of {', '.join(files)} (default: all)")
    for name in parser.parse_args().names or files:
        if not (path := files.get(name, Path(name))).is_file():
            parser.error(f"{name} is neither a file nor one of {', '.join(files)}")
        recorded = results.load(path)
        heading = f"{path.stem}: {recorded['card']}, {recorded['date']}, kernel source {recorded['source']}"
        print(heading, *(table for key, table in tables_of(path).items() if key != "headline"), "", sep="\n\n")


if __name__ == "__main__":
    main()
