"""The perf gate: `python -m perf.regression`.

It compares what each kernel uses with perf/baseline.json, and shows the recorded timings. On a GPU for which a race is
recorded it also times every case again.
"""

import argparse
import json
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from cutenorm.commands.parallel import on_all_cores
from cutenorm.cubins.hashes import source_hash
from cutenorm.cubins.resources import HEADERS, resources
from cutenorm.specs.target import Target
from cutenorm.specs.tiling import ceil_div
from cutenorm.tables import table

from . import results
from .blocks import BLOCKS, GROUP_NORMS
from .contenders import OURS, main_variants
from .race import RACES, race
from .report import Row, case_of, over_copy, summary_table

BASELINE = Path(__file__).parent / "baseline.json"
GATED_RACES = ("race", "blocks", "quantised")
ALLOWED_GROWTH = 1.05
REGISTER_GRANULE = 8  # a thread's registers are allocated this many at a time
Usage = dict[str, Any]


def kernel_usage() -> dict[str, Usage]:
    """For each case, the kernels that take its time, compiled for sm_90."""
    variants = {}
    for case in (*RACES["race"], *BLOCKS, *GROUP_NORMS, *RACES["quantised"]):
        for variant in main_variants(case, Target.named("sm_90")):
            passes = list(getattr(variant.spec, "passes", ()))
            variants[f"{case}, pass {passes[0] + 1}" if len(passes) == 1 else str(case)] = variant
    used = on_all_cores(resources, list(dict.fromkeys(variants.values())))
    return {name: asdict(used[variant]) for name, variant in variants.items()}


def usage_regressions(now: Usage, before: Usage | None) -> list[str]:
    if before is None:
        return ["not in the baseline"]
    worse = {
        "more registers": ceil_div(now["registers"], REGISTER_GRANULE)
        > ceil_div(before["registers"], REGISTER_GRANULE),
        "more spills": now["spill_bytes"] > before["spill_bytes"],
        "more shared memory": now["shared_bytes"] > before["shared_bytes"],
        "narrower loads": max(now["load_bits"]) < max(before["load_bits"])
        or min(now["load_bits"]) < min(before["load_bits"]),
        "more instructions": now["instructions"] > ALLOWED_GROWTH * before["instructions"],
    }
    return [name for name, found in worse.items() if found]


def compare_usage(usage: dict[str, Usage], baseline: dict[str, Usage]) -> bool:
    lines = []
    for name, now in usage.items():
        before = baseline.get(name, now)
        cells = [value if value == before[key] else f"{before[key]} -> {value}" for key, value in now.items()]
        lines.append([name, *cells, ", ".join(usage_regressions(now, baseline.get(name))) or "ok"])
    print(table(["Kernel, sm_90", *HEADERS, "Verdict"], lines))
    return all(line[-1] == "ok" for line in lines)


def compare_timings(rows: list[Row], recorded: list[Row]) -> bool:
    before = {case_of(row): over_copy(row) for row in recorded}
    pairs = [(case_of(row), before[case_of(row)], over_copy(row)) for row in rows if case_of(row) in before]
    lines = [
        [case, f"{old:.3f}", f"{new:.3f}", "slower" if new > ALLOWED_GROWTH * old else "ok"] for case, old, new in pairs
    ]
    print(table(["Time over copy", "Recorded", "Now", "Verdict"], lines))
    return all(line[-1] == "ok" for line in lines)


def recorded_summary(recorded: results.Results) -> str:
    state = "current" if recorded["source"] == source_hash() else "STALE: the kernels have changed since"
    return f"{recorded['card']}, {recorded['date']} ({state})\n{summary_table(recorded['cases'])}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="accept what the kernels use now as the baseline")
    update = parser.parse_args().update
    usage, compiler = kernel_usage(), metadata.version("nvidia-cutlass-dsl")
    if update:
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(used)}" for name, used in usage.items())
        BASELINE.write_text(f'{{\n "compiler": "{compiler}",\n "kernels": {{\n{lines}\n }}\n}}\n')
    baseline = json.loads(BASELINE.read_bytes())
    passed = compare_usage(usage, baseline["kernels"])
    print(f"The baseline is from CuTe DSL {baseline['compiler']}, and this is {compiler}.")
    for path in (path for kind in GATED_RACES for path in sorted(results.FOLDER.glob(f"{kind}-*.json"))):
        recorded = results.load(path)
        print(f"\n{recorded_summary(recorded)}")
        if torch.cuda.is_available() and recorded["card"] == torch.cuda.get_device_name():
            passed &= compare_timings(race(RACES[path.stem.partition("-")[0]], [OURS]), recorded["cases"])
    raise SystemExit(
        0 if passed else "A kernel has regressed. If that is meant, run with --update or record a new race."
    )


if __name__ == "__main__":
    main()
