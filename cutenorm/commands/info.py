"""The card, the versions, and what the cache and the bundle hold. It needs only torch and cuda-python."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib import metadata

import torch

from .. import __version__
from ..cubins.disk_cache import cache_folder
from ..cubins.hashes import source_hash
from ..cubins.sources import active_bundle
from ..launch.driver import driver_version


def census(entry_names: Iterable[str]) -> str:
    counts = Counter(" ".join(name.split("-")[:2]) for name in entry_names)
    return ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items())) or "no kernels"


def versions() -> Iterator[str]:
    """Yields a line for each package that matters, and for each GPU."""
    yield f"cutenorm {__version__}, kernel source {source_hash()}"
    for package in ("torch", "cuda-bindings", "nvidia-cutlass-dsl"):
        yield f"{package} {next((found.version for found in metadata.distributions(name=package)), 'is not installed')}"
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_properties(index)
        yield f"GPU {index}: {card.name}, sm_{card.major}{card.minor}, driver for CUDA {driver_version()}"
    if not torch.cuda.device_count():
        yield "GPU: none"


def run(arguments: Namespace) -> None:
    print(*versions(), sep="\n")
    print(f"Cache {cache_folder()}: {census(file.name for file in cache_folder().glob('*/*.kernel'))}")
    if bundle := active_bundle():
        for name in bundle.names:
            bundle.cubin(name)
        print(f"Bundle {bundle.path}: {census(bundle.names)}; all checksums match\nBuilt by: {bundle.command}")
        print(f"It needs a driver for CUDA {bundle.cuda_major} or newer")
    else:
        print("Bundle: none (CUTENORM_BUNDLE is not set)")
