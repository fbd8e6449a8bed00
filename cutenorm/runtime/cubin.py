"""A compiled kernel, its name in caches and bundles, and its checksummed form on disk."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..tiling import Variant

PACKAGE = Path(__file__).parent.parent


@cache
def source_hash() -> str:
    """Identifies the kernel source. Line endings do not count, so a checkout on any system gives the same hash."""
    files = [
        *(PACKAGE / f"{name}.py" for name in ("spec", "tiling")),
        *sorted([*PACKAGE.glob("kernels/**/*.py"), *PACKAGE.glob("tuning/*.py")]),
    ]
    return hashlib.sha256("".join(file.read_text(encoding="utf-8") for file in files).encode()).hexdigest()[:16]


def entry_name(variant: Variant) -> str:
    digest = hashlib.sha256(repr(variant).encode()).hexdigest()[:24]
    return f"{variant.target.arch}-{variant.spec.kernel}-{digest}.kernel"


@dataclass(frozen=True)
class Cubin:
    image: bytes
    symbol: str
    shared_memory: int

    def to_bytes(self) -> bytes:
        """Three parts, separated by newlines: the SHA-256 of the rest, a JSON header, the image."""
        body = json.dumps({"symbol": self.symbol, "shared_memory": self.shared_memory}).encode() + b"\n" + self.image
        return hashlib.sha256(body).hexdigest().encode() + b"\n" + body

    @staticmethod
    def from_bytes(data: bytes) -> "Cubin":
        checksum, _, body = data.partition(b"\n")
        if checksum != hashlib.sha256(body).hexdigest().encode():
            raise ValueError("its checksum does not match")
        header, _, image = body.partition(b"\n")
        return Cubin(image, **json.loads(header))
