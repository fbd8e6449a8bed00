"""Runs the CuTe DSL compiler on a variant. This needs no GPU."""

import re
import tempfile
from dataclasses import dataclass

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Numeric, cute

from ..specs.rows import NormSpec, Role
from ..specs.tiling import PairSpec, Variant
from .common.addresses import SharedMemory
from .few_pixels import cutenorm_few_pixels
from .groups import cutenorm_groups
from .groups.shorten import cutenorm_shorten
from .rows.backward import cutenorm_backward
from .rows.finish import cutenorm_finish
from .rows.forward import cutenorm_forward
from .rows.two_parts import cutenorm_pair
from .transpose import cutenorm_transpose

LEAST_CUDA = {"sm_107": (13, 4), "sm_110": (13, 0)}
KERNELS = {
    "forward": cutenorm_forward,
    "backward": cutenorm_backward,
    "groups": cutenorm_groups,
    "few_pixels": cutenorm_few_pixels,
    "shorten": cutenorm_shorten,
    "pair": cutenorm_pair,
    "finish": cutenorm_finish,
    "transpose": cutenorm_transpose,
}


@dataclass(frozen=True)
class Build:
    cubin: bytes
    symbol: str
    shared_memory: int
    ptx: str
    cuda_major: int


@cute.jit(preprocess=False)
def launch(
    variant: Constexpr[Variant], shared: Constexpr[SharedMemory], grid: tuple[Int32, ...], values: tuple[Numeric, ...]
) -> None:
    """Gives the compiler a launch to compile; it never runs.

    Its grid must be a run-time value, or the block index is folded to a constant.
    """
    KERNELS[variant.spec.kernel](variant, shared, values).launch(
        grid=list(grid),
        block=[variant.threads, 1, 1],
        cluster=[variant.cluster, 1, 1] if variant.cluster > 1 else None,
        min_blocks_per_mp=variant.blocks_per_sm,
        preferred_smem_carveout=0,  # Left out, the DSL asks a GPU for it.
    )


def architecture(variant: Variant) -> str:
    parts = variant.spec.parts if isinstance(variant.spec, PairSpec) else [variant]
    packs = any(isinstance(part.spec, NormSpec) and part.spec.having(Role.PACKED, written=True) for part in parts)
    return variant.target.arch + "a" * (packs and variant.target.fp4_convert)


def build(variant: Variant) -> Build:
    cuda = cutlass.CUDA_VERSION
    if (cuda.major, cuda.minor) < LEAST_CUDA.get(variant.target.arch, (0, 0)):
        raise ValueError(
            f"{variant.target.arch} needs the newest CUDA 13 build of the CuTe DSL, and this one is for CUDA "
            f"{cuda.major}.{cuda.minor}. Run: pip install --upgrade 'nvidia-cutlass-dsl[cu13]'"
        )
    parameters, shared = variant.spec.parameters(), SharedMemory()
    placeholders = tuple(Int64(0) if code == "q" else Float32(0) for _, code in parameters)
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch {architecture(variant)} --keep-cubin --keep-ptx --dump-dir {folder}"
        compiled = cute.compile(launch, variant, shared, (Int32(1),) * 3, placeholders, options=options)
        symbol = next(iter(compiled.kernel_info))
        result = Build(compiled.__cubin__, symbol, shared.size, compiled.__ptx__, cuda.major)
    sizes = re.findall(r"\.param \.[a-z](\d+) ", result.ptx[result.ptx.index(".entry") :].split(")")[0])
    if sizes != ["64" if code == "q" else "32" for _, code in parameters]:
        raise RuntimeError(f"the CuTe DSL changed the parameter list of {variant.spec}; cutenorm cannot launch it")
    return result
