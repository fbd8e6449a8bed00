"""Where a variant's cubin comes from: the bundle, then the disk cache, then the compiler."""

import importlib.util
import os
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ..spec import NormSpec
from ..tiling import Variant
from . import cache as disk_cache
from .bundle import Bundle, BundleError
from .cubin import Cubin

compiler_lock = threading.Lock()
open_bundle = cache(Bundle)


def active_bundle() -> Bundle | None:
    path = os.environ.get("CUTENORM_BUNDLE")
    return open_bundle(Path(path).expanduser()) if path else None


def stored(variant: Variant) -> Cubin | None:
    bundle = active_bundle()
    return (bundle and bundle.read(variant)) or disk_cache.read(variant)


def compiled(variant: Variant) -> Cubin:
    """From the disk cache, or compiled into it."""
    with compiler_lock:
        cubin = disk_cache.read(variant)
        if cubin is None:
            from ..kernels.build import build

            result = build(variant)
            cubin = Cubin(result.cubin, result.symbol, result.shared_memory)
            disk_cache.write(variant, cubin)
    return cubin


def find(candidates: Sequence[Variant]) -> tuple[Variant, Cubin]:
    """The first candidate is the fastest. The others give the same results, and serve where it cannot be compiled."""
    if importlib.util.find_spec("cutlass"):
        return candidates[0], stored(candidates[0]) or compiled(candidates[0])
    for variant in candidates:
        if cubin := stored(variant):
            return variant, cubin
    raise BundleError(missing_message(candidates[0]))


def missing_message(variant: Variant) -> str:
    spec, bundle = variant.spec, active_bundle()
    flags, wanted = f"--arch {variant.target.arch}", f"a {spec.kernel} kernel"
    if isinstance(spec, NormSpec):
        dtypes = {operand.name: operand.dtype for operand in spec.operands}
        flags += f" --width {spec.width} --dtype {dtypes['x']}"
        flags += f" --weight-dtype {dtypes['weight']}" if dtypes.get("weight", dtypes["x"]) != dtypes["x"] else ""
        flags += f" --residual-dtype {dtypes['residual']}" if dtypes.get("residual", dtypes["x"]) != dtypes["x"] else ""
        flags += f" --quant-dtype {dtypes['q']}" if "q" in dtypes else ""
        flags += " --training" if "rstd" in dtypes else ""
        wanted += f" for {', '.join(f'{name} {dtype}' for name, dtype in dtypes.items())} and {spec.formula}"
    return (
        f"This call needs {wanted}. The CuTe DSL is not installed, and "
        f"{f'the bundle {bundle.path} does not hold it' if bundle else 'CUTENORM_BUNDLE names no bundle'}. "
        f"Build one with `python -m cutenorm compile {flags} --output kernels.zip` (--help lists the calls that a "
        "bundle can hold), or install nvidia-cutlass-dsl."
    )
