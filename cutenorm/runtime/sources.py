"""Where a variant's cubin comes from: the bundle, then the disk cache, then the compiler."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ..dtypes import QUANT_MAX
from ..spec import NormSpec, Role
from ..tiling import Variant
from . import compiler, disk_cache
from .bundle import Bundle, BundleError
from .cubin import Cubin

open_bundle = cache(Bundle)


def active_bundle() -> Bundle | None:
    path = os.environ.get("CUTENORM_BUNDLE")
    return open_bundle(Path(path).expanduser()) if path else None


def stored(variant: Variant) -> Cubin | None:
    bundle = active_bundle()
    return (bundle and bundle.read(variant)) or disk_cache.read(variant)


def compiled(variant: Variant) -> Cubin:
    """From the disk cache, or compiled into it."""
    with compiler.lock:
        cubin = disk_cache.read(variant)
        if cubin is None:
            result = compiler.compile_variant(variant)
            cubin = Cubin(result.cubin, result.symbol, result.shared_memory, result.cuda_major)
            disk_cache.write(variant, cubin)
    return cubin


def find(candidates: Sequence[Variant]) -> tuple[Variant, Cubin]:
    """The first candidate is the fastest. The others give the same results, and serve where it cannot be compiled."""
    if compiler.is_installed():
        return candidates[0], stored(candidates[0]) or compiled(candidates[0])
    for variant in candidates:
        if cubin := stored(variant):
            return variant, cubin
    raise BundleError(missing_message(candidates[0]))


def bundle_flags(spec: NormSpec) -> str:
    x, *others = [each.dtype for each in spec.having(Role.STREAM)] or [spec.row_dtype]
    dtypes = {
        "weight": [each.dtype for each in spec.having(Role.PARAMETER)],
        "residual": others,
        "quant": [each.dtype for each in spec.operands if each.dtype in QUANT_MAX],
    }
    flags = [f"--{name}-dtype {dtype}" for name, found in dtypes.items() for dtype in sorted(set(found) - {x})]
    saves_statistics = not dtypes["quant"] and spec.having(Role.SIDE, written=True)
    flags += ["--training"] * bool(saves_statistics or spec.kernel == "backward")
    return " ".join([f" --width {spec.width} --dtype {x}", *flags])


def missing_message(variant: Variant) -> str:
    spec, bundle, wanted = variant.spec, active_bundle(), compiler.purpose(variant)
    flags = f"--arch {variant.target.arch}{bundle_flags(spec) if isinstance(spec, NormSpec) else ''}"
    return (
        f"This call needs {wanted}. The CuTe DSL is not installed, and "
        f"{f'the bundle {bundle.path} does not hold it' if bundle else 'CUTENORM_BUNDLE names no bundle'}. "
        f"Build one with `python -m cutenorm compile {flags} --output kernels.zip` (--help lists the calls that a "
        "bundle can hold), or install nvidia-cutlass-dsl."
    )
