"""The disk cache of cubins. Entries appear by rename and carry a checksum, so any number of processes can share it."""

import os
import uuid
import warnings
from pathlib import Path

import torch.hub

from ..tiling import Variant
from .cubin import Cubin, entry_name, source_hash


def cache_folder() -> Path:
    root = os.environ.get("CUTENORM_CACHE_DIR") or Path(torch.hub.get_dir(), "cutenorm")
    return Path(root).expanduser() / source_hash()


def read(variant: Variant) -> Cubin | None:
    """A damaged entry counts as a missing one, and is overwritten by the next `write`."""
    try:
        return Cubin.from_bytes((cache_folder() / entry_name(variant)).read_bytes())
    except (OSError, ValueError):
        return None


def write(variant: Variant, cubin: Cubin) -> None:
    folder = cache_folder()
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
