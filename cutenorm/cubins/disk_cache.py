"""The disk cache of cubins. Entries appear by rename and carry a checksum, so any number of processes can share it."""

import os
import uuid
import warnings
from pathlib import Path

import torch.hub

from ..launch.cubin import Cubin
from ..specs.tiling import Variant
from . import compiler
from .hashes import entry_name, source_hash


def cache_folder() -> Path:
    root = os.environ.get("CUTENORM_CACHE_DIR") or Path(torch.hub.get_dir(), "cutenorm")
    return Path(root).expanduser() / source_hash()


def entry_path(variant: Variant) -> Path:
    """Returns the path of a variant's cubin.

    Each build of the compiler has its own folder. A host with no compiler takes what any of them has left.
    """
    if compiler.is_installed():
        return cache_folder() / compiler.identity() / entry_name(variant)
    return next(cache_folder().glob(f"*/{entry_name(variant)}"), cache_folder() / entry_name(variant))


def read(variant: Variant) -> Cubin | None:
    """Returns a variant's cubin, or None.

    A damaged entry counts as a missing one, and is overwritten by the next `write`.
    """
    try:
        return Cubin.from_bytes(entry_path(variant).read_bytes())
    except (OSError, ValueError):
        return None


def write(variant: Variant, cubin: Cubin) -> None:
    folder = entry_path(variant).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{uuid.uuid4().hex}.draft"
        draft.write_bytes(cubin.to_bytes())
        draft.replace(folder / entry_name(variant))
    except OSError as error:
        warnings.warn(
            f"cutenorm cannot write its cache in {folder} ({error.strerror}), so each process compiles its own "
            "kernels. Set CUTENORM_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
