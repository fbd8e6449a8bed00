"""The installed CuTe DSL: which build it is, found without importing it, and a compile with a lock and a log line."""

import hashlib
import importlib.util
import logging
import threading
import time
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..launch.cubin import Cubin
from ..launch.driver import driver_version
from ..specs.groups import FewPixelsSpec, GroupSpec
from ..specs.rows import NormSpec
from ..specs.tiling import PairSpec, Variant

if TYPE_CHECKING:
    from ..kernels.build import Build

log = logging.getLogger("cutenorm")
lock = threading.RLock()  # The compiler is not thread-safe.


def is_installed() -> bool:
    return importlib.util.find_spec("cutlass") is not None


@cache
def identity() -> str:
    """Returns a name for the installed compiler, which differs between versions of the DSL and between its builds for
    CUDA 12 and 13.
    """
    spec = importlib.util.find_spec("cutlass")
    assert spec and spec.origin
    libraries = sorted(Path(spec.origin).parent.glob("_mlir/_mlir_libs/_cutlass_ir*.so"))
    parts = [f"{library.name} {library.stat().st_size}" for library in libraries]
    if len(libraries) > 1 and torch.cuda.is_available():  # It loads the newest that the driver can run.
        parts.append(driver_version().partition(".")[0])
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def purpose(variant: Variant) -> str:
    spec, text = variant.spec, f"a {variant.spec.kernel} kernel for {variant.target.arch}"
    if isinstance(spec, PairSpec):
        return " joined with ".join(map(purpose, spec.parts))
    if isinstance(spec, GroupSpec | FewPixelsSpec):
        return f"a GroupNorm kernel for {variant.target.arch}, for {spec.channels} channels in {spec.groups} groups"
    if not isinstance(spec, NormSpec):
        return text
    reads, writes = (
        ", ".join(
            f"{each.dtype} {each.role.value} ({each.access.value})" for each in spec.operands if each.written == flag
        )
        for flag in (False, True)
    )
    steps = ", ".join(dict.fromkeys(each.op for each in spec.formula.nodes if each.inputs))
    return f"{text} at width {spec.width} that reads {reads} and writes {writes}, with the steps {steps}"


def compile_variant(variant: Variant) -> "Build":
    with lock:
        start = time.perf_counter()
        from ..kernels.build import build

        result = build(variant)
    log.info("Compiled %s in %.2f s", purpose(variant), time.perf_counter() - start)
    return result


def cubin_of(build: "Build") -> Cubin:
    return Cubin(build.cubin, build.symbol, build.shared_memory, build.cuda_major)
