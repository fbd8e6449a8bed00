"""Writes out what a kernel computes, its tiling and its PTX, into the folder that CUTENORM_DUMP_DIR names."""

import os
from dataclasses import asdict
from pathlib import Path

from ..formula.text import to_text
from ..specs.rows import FormulaSpec
from ..specs.tiling import PairSpec, Variant
from . import compiler, disk_cache


def description(variant: Variant) -> str:
    if isinstance(variant.spec, PairSpec):
        return "\n".join(map(description, variant.spec.parts))
    lines = [f"This is {compiler.purpose(variant)}."]
    if isinstance(variant.spec, FormulaSpec):
        lines += ["", "Formula:", to_text(variant.spec.formula)]
    if variant.shape:
        lines += ["", "Tiling:", *(f"  {name} = {value}" for name, value in asdict(variant.shape).items())]
    return "\n".join(lines) + "\n"


def dump_if_asked(variant: Variant) -> None:
    """Compiles the kernel whatever the caches hold, because they hold no PTX."""
    if not (setting := os.environ.get("CUTENORM_DUMP_DIR")):
        return
    if not compiler.is_installed():
        raise RuntimeError("CUTENORM_DUMP_DIR needs the CuTe DSL. Install nvidia-cutlass-dsl, or unset it.")
    folder, name = Path(setting).expanduser(), f"{variant.spec.kernel}-{variant!r}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.txt").write_text(description(variant), encoding="utf-8")
    result = compiler.compile_variant(variant)
    (folder / f"{name}.ptx").write_text(result.ptx, encoding="utf-8")
    disk_cache.write(variant, compiler.cubin_of(result))
