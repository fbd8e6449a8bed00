"""Where a variant's cubin comes from: the bundle, then the disk cache, then the compiler."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ..launch.cubin import Cubin
from ..specs.tiling import Variant
from . import compiler, disk_cache
from .bundle import Bundle, BundleError
from .compiler import cubin_of
from .dump import dump_if_asked

open_bundle = cache(Bundle)


def active_bundle() -> Bundle | None:
    path = os.environ.get("CUTENORM_BUNDLE")
    return open_bundle(Path(path).expanduser()) if path else None


def stored(variant: Variant) -> Cubin | None:
    bundle = active_bundle()
    return (bundle and bundle.read(variant)) or disk_cache.read(variant)


def compiled(variant: Variant) -> Cubin:
    """Returns a variant's cubin from the disk cache, after compiling it into the cache if need be."""
    with compiler.lock:
        cubin = disk_cache.read(variant)
        if cubin is None:
            cubin = cubin_of(compiler.compile_variant(variant))
            disk_cache.write(variant, cubin)
    return cubin


def find(candidates: Sequence[Variant]) -> tuple[Variant, Cubin]:
    """Returns one of the variants with its cubin.

    The first candidate is the fastest. The others give the same results, and serve where it cannot be compiled.
    """
    dump_if_asked(candidates[0])
    if compiler.is_installed():
        return candidates[0], stored(candidates[0]) or compiled(candidates[0])
    for variant in candidates:
        if cubin := stored(variant):
            return variant, cubin
    raise BundleError(missing_message(candidates[0]))


def missing_message(variant: Variant) -> str:
    bundle = active_bundle()
    return (
        f"This call needs {compiler.purpose(variant)}. The CuTe DSL is not installed, and "
        f"{f'the bundle {bundle.path} does not hold it' if bundle else 'CUTENORM_BUNDLE names no bundle'}. "
        "Run the program with CUTENORM_RECORD=kernels.jsonl, and build a bundle with `python -m cutenorm compile "
        f"--record kernels.jsonl --arch {variant.target.arch} --output kernels.zip`; or install nvidia-cutlass-dsl."
    )
