"""CI has no GPU, so a record stands in for it: `run` writes tests/gpu-record.json, and `status` says if it is fresh."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from cutenorm.cubins.hashes import package_hash
from perf.results import installed_versions, require_gpu

ROOT = Path(__file__).parent.parent
RECORD = ROOT / "tests/gpu-record.json"
LONG = "long checks"
Record = dict[str, Any]


def run_tests(marks: str, processes: int, on_spare_cores: bool = False) -> Counter[str]:
    """With `on_spare_cores`, the tests see no GPU, and give way to all others."""
    with tempfile.NamedTemporaryFile(suffix=".xml") as report:
        command = [sys.executable, "-m", "pytest", "-q", "--long", "--disable-warnings", "--tb=short", "-m", marks]
        command += [f"-n{processes}", f"--junitxml={report.name}"]
        command += ["--dist=worksteal"] * (processes > 0)  # a few tests take a hundred times as long as most
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        if on_spare_cores:
            command, environment = ["nice", *command], environment | {"CUDA_VISIBLE_DEVICES": ""}
        if subprocess.run(command, cwd=ROOT, env=environment).returncode:
            raise SystemExit("A test failed, so no record is written.")
        suite = ElementTree.parse(report.name).getroot()[0].attrib
    return Counter(passed=int(suite["tests"]) - int(suite["skipped"]), skipped=int(suite["skipped"]))


def run_sanitizers() -> dict[str, int]:
    result = subprocess.run([ROOT / "scripts/sanitize.sh"], text=True, stdout=subprocess.PIPE)
    print(result.stdout)
    if result.returncode:
        raise SystemExit("A sanitizer reported, so no record is written.")
    kernels, tools = re.findall(r"^(\d+) kernels", result.stdout, re.M), re.findall(r"^\w+check:", result.stdout, re.M)
    return {"kernels": int(kernels[0]), "clean tools": len(tools)}


def on_the_gpu(workers: int) -> Record:
    with ThreadPoolExecutor() as pool:
        sanitizers, slow = pool.submit(run_sanitizers), pool.submit(run_tests, "gpu and slow", workers // 2)
        tests = run_tests("gpu and not huge and not slow", workers)
        tests.update(slow.result())
        tests.update(run_tests("huge", 0))  # They need most of the GPU's memory.
    return stamp() | {"card": torch.cuda.get_device_name(), "sanitizers": sanitizers.result(), "tests": tests}


def long_checks(workers: int) -> Record:
    return {LONG: stamp() | {"tests": run_tests("long and not gpu", workers, on_spare_cores=True)}}


PARTS = {"gpu": on_the_gpu, "long": long_checks}


def stamp() -> Record:
    versions = installed_versions(["torch", "nvidia-cutlass-dsl", "cuda-bindings"])
    return {"source": package_hash(), "date": str(date.today()), "versions": versions}


def stored() -> Record:
    return json.loads(RECORD.read_bytes()) if RECORD.exists() else {}


def run(arguments: argparse.Namespace) -> None:
    parts = [part for name, part in PARTS.items() if arguments.only in (None, name)]
    if on_the_gpu in parts:
        require_gpu()
    record = stored()
    with ThreadPoolExecutor() as pool:
        for entries in pool.map(lambda part: part(arguments.workers), parts):
            record |= entries
    arguments.output.write_text(json.dumps(record, indent=1) + "\n")
    print(f"Wrote {arguments.output}")


def status(arguments: argparse.Namespace) -> None:
    record, command = stored(), "python -m scripts.gpu_record run"
    if record.get("source") != package_hash():
        print(f"The GPU record is STALE: this source has not run on a GPU. Run `{command}` on one.")
    elif record.get(LONG, {}).get("source") != package_hash():
        print(f"The GPU record is STALE: the long checks have not run on this source. Run `{command} --only long`.")
    else:
        on_gpu = f"{record['tests']['passed']} tests passed ({record['card']}, {record['date']})"
        print(f"The GPU record is fresh: {on_gpu}, and {record[LONG]['tests']['passed']} long checks.")
        return
    raise SystemExit(int(arguments.require_fresh))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    record = commands.add_parser("run", help="run the GPU tests, the long checks and the sanitizers")
    record.add_argument("--only", choices=PARTS, help="renew one part of the record; the long checks need no GPU")
    record.add_argument("--workers", type=int, default=min(12, os.cpu_count() or 1))
    record.add_argument("--output", type=Path, default=RECORD)
    record.set_defaults(command=run)
    show = commands.add_parser("status", help="say whether the record is of this source")
    show.add_argument("--require-fresh", action="store_true", help="fail if it is not")
    show.set_defaults(command=status)
    arguments = parser.parse_args()
    arguments.command(arguments)


if __name__ == "__main__":
    main()
