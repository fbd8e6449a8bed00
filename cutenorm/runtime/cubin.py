"""A compiled kernel, its name in caches and bundles, and its checksummed form on disk."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..tiling import Variant

PACKAGE = Path(__file__).parent.parent


def digest_of(*patterns: str) -> str:
    """Line endings do not count, so a checkout on any system gives the same hash."""
    files = sorted(file for pattern in patterns for file in PACKAGE.glob(pattern))
    return hashlib.sha256("".join(file.read_text(encoding="utf-8") for file in files).encode()).hexdigest()[:16]


@cache
def source_hash() -> str:
    """Identifies all that a kernel is made from."""
    return digest_of("dtypes.py", "spec.py", "slabs.py", "tiling.py", "formula/*.py", "kernels/**/*.py", "tuning/*.py")


@cache
def package_hash() -> str:
    return digest_of("**/*.py")


def entry_name(variant: Variant) -> str:
    return f"{variant.target.arch}-{variant.spec.kernel}-{variant!r}.kernel"


@dataclass(frozen=True)
class Cubin:
    image: bytes
    symbol: str
    shared_memory: int
    cuda_major: int  # of the compiler, and so of the oldest driver that loads it

    def to_bytes(self) -> bytes:
        """Three parts, separated by newlines: the SHA-256 of the rest, a JSON header, the image."""
        header = {"symbol": self.symbol, "shared_memory": self.shared_memory, "cuda_major": self.cuda_major}
        body = json.dumps(header).encode() + b"\n" + self.image
        return hashlib.sha256(body).hexdigest().encode() + b"\n" + body

    @staticmethod
    def from_bytes(data: bytes) -> "Cubin":
        checksum, _, body = data.partition(b"\n")
        if checksum != hashlib.sha256(body).hexdigest().encode():
            raise ValueError("its checksum does not match")
        header, _, image = body.partition(b"\n")
        return Cubin(image, **json.loads(header))
