"""Bundles: zip files of cubins for hosts that have no compiler. docs/bundles.md gives the format."""

import json
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from ..launch.cubin import Cubin
from ..specs.tiling import Variant
from .hashes import entry_name, source_hash

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
MANIFEST_TYPES = {"source": str, "command": str, "cuda_major": int, "kernels": list}
REBUILD = "Build it again with `python -m cutenorm compile`"


class BundleError(RuntimeError):
    """A bundle is damaged, does not match this cutenorm, or lacks a kernel that a call needs."""


def write_bundle(path: Path, cubins: Mapping[Variant, Cubin], command: str) -> None:
    entries = {entry_name(variant): cubin for variant, cubin in cubins.items()}
    manifest = {"format": FORMAT_VERSION, "source": source_hash(), "command": command, "kernels": sorted(entries)}
    manifest["cuda_major"] = max(cubin.cuda_major for cubin in cubins.values())
    # The name is unique, in case another process writes a draft too.
    draft = path.with_name(f"{path.name}.{uuid.uuid4().hex}.draft")
    with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(MANIFEST, json.dumps(manifest, indent=1))
        for name, cubin in sorted(entries.items()):
            archive.writestr(name, cubin.to_bytes())
    draft.replace(path)


class Bundle:
    def __init__(self, path: Path) -> None:
        self.path = path
        manifest = self.manifest()
        if manifest.get("format") != FORMAT_VERSION:
            raise BundleError(f"{path} has bundle format {manifest.get('format')}, not {FORMAT_VERSION}. {REBUILD}.")
        for key, kind in MANIFEST_TYPES.items():
            if type(manifest.get(key)) is not kind:
                raise self.damaged(f"{key!r} in {MANIFEST} is no {kind.__name__}")
        if not all(isinstance(name, str) for name in manifest["kernels"]):
            raise self.damaged(f"'kernels' in {MANIFEST} is no list of names")
        self.command: str = manifest["command"]
        self.cuda_major: int = manifest["cuda_major"]
        self.names = frozenset(manifest["kernels"])
        if manifest.get("source") != source_hash():
            raise BundleError(
                f"{path} was built from kernel source {manifest.get('source')}, and this cutenorm has {source_hash()}. "
                f"Build it again with this version: `{self.command}`."
            )

    def member(self, name: str) -> bytes:
        # Opened for each read: forked workers would share the offset of a file that stayed open.
        try:
            with zipfile.ZipFile(self.path) as archive:
                return archive.read(name)
        except OSError as error:
            raise BundleError(f"cannot read the bundle {self.path}: {error.strerror}. {REBUILD}.") from error
        except (
            zipfile.BadZipFile,
            zlib.error,
            KeyError,
            EOFError,
            NotImplementedError,
            RuntimeError,
            ValueError,
        ) as error:
            raise self.damaged(error) from error

    def damaged(self, cause: object) -> BundleError:
        return BundleError(f"{self.path} is damaged or is not a cutenorm bundle ({cause}). {REBUILD}.")

    def manifest(self) -> dict:
        try:
            return dict(json.loads(self.member(MANIFEST)))
        except (ValueError, TypeError, RecursionError) as error:
            raise self.damaged(error) from error

    def read(self, variant: Variant) -> Cubin | None:
        return self.cubin(entry_name(variant)) if entry_name(variant) in self.names else None

    def cubin(self, name: str) -> Cubin:
        try:
            return Cubin.from_bytes(self.member(name))
        except (ValueError, TypeError) as error:
            raise self.damaged(f"{name}: {error}") from error
