"""The names of kernels in caches and bundles, and the hashes of the source that those are tied to."""

import hashlib
from functools import cache
from pathlib import Path

from ..specs.tiling import Variant

PACKAGE = Path(__file__).parent.parent


def digest_of(*patterns: str) -> str:
    """Hashes the package's files that match the patterns.

    Line endings do not count, so a checkout on any system gives the same hash.
    """
    files = sorted(file for pattern in patterns for file in PACKAGE.glob(pattern))
    return hashlib.sha256("".join(file.read_text(encoding="utf-8") for file in files).encode()).hexdigest()[:16]


@cache
def source_hash() -> str:
    """Identifies all that a kernel is made from."""
    return digest_of("specs/*.py", "formula/*.py", "kernels/**/*.py", "tuning/*.py")


@cache
def package_hash() -> str:
    return digest_of("**/*.py")


def entry_name(variant: Variant) -> str:
    return f"{variant.target.arch}-{variant.spec.kernel}-{variant!r}.kernel"
