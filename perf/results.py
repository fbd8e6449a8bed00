"""Result files: JSON in perf/results/, with the card, the versions and the kernel source that they were measured on."""

import argparse
import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from cutenorm.cubins.hashes import source_hash
from cutenorm.launch.driver import driver_version
from cutenorm.planning.device import card
from cutenorm.specs.target import Target

from .contenders import PACKAGES

FOLDER = Path(__file__).parent / "results"
FORMAT_VERSION = 1
Results = dict[str, Any]


def card_name() -> str:
    return torch.cuda.get_device_name().removeprefix("NVIDIA ").split()[0].lower()


def installed_versions(names: Sequence[str]) -> dict[str, str]:
    versions = {}
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            package = metadata.distribution(name)
            versions[package.name] = package.version
    return versions


def save(kind: str, measurements: Results, folder: Path) -> Path:
    versions = installed_versions(PACKAGES)
    results = {
        "format": FORMAT_VERSION,
        "card": torch.cuda.get_device_name(),
        "date": str(date.today()),
        "source": source_hash(),
        "versions": {"driver CUDA": driver_version(), "cudnn": torch.backends.cudnn.version(), **versions},
        **measurements,
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{kind}-{card_name()}.json"
    path.write_text(json.dumps(results, indent=1) + "\n")
    return path


def load(path: Path) -> Results:
    results = json.loads(path.read_bytes())
    if results.get("format") != FORMAT_VERSION:
        raise SystemExit(f"{path} has result format {results.get('format')}, and this version reads {FORMAT_VERSION}")
    return results


def output_folder(description: str) -> Path:
    """The command line of a benchmark that has no other option."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, default=FOLDER, help="a folder for the JSON")
    return parser.parse_args().output


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This measurement needs a CUDA GPU, and torch sees none.")


def current_target() -> Target:
    return card(torch.cuda.current_device()).target
