"""Traces a variant and runs the CuTe DSL compiler on it. This needs no GPU."""

import re
import tempfile
from dataclasses import dataclass

from cutlass import Float32, Int32, Int64, cute

from ..spec import FinishSpec, TransposeSpec
from ..tiling import Variant
from .backward import backward
from .block import Block
from .dsl import SharedMemory, Value, ptx
from .finish import finish
from .forward import forward
from .geometry import Arguments
from .transpose import transpose


@dataclass(frozen=True)
class Build:
    cubin: bytes
    symbol: str
    shared_memory: int
    ptx: str


def trace(variant: Variant, arguments: Arguments) -> int:
    """Emits the kernel's body, and returns the bytes of shared memory that it needs."""
    spec, target, shared = variant.spec, variant.target, SharedMemory()
    # The compiler may drop unused parameters, and the launcher packs all of them. This costs no instruction.
    ptx("// every parameter is used", read_only_args=list(arguments.values()))
    if isinstance(spec, FinishSpec):
        finish(spec, target, arguments, shared)
    elif isinstance(spec, TransposeSpec):
        transpose(spec, target, arguments, shared)
    else:
        assert variant.tiling is not None
        (forward if spec.kernel == "forward" else backward)(Block(spec, variant.tiling, target, arguments, shared))
    return shared.peak


def build(variant: Variant) -> Build:
    parameters = variant.spec.parameters()
    shared_memory = 0

    def entry(values: tuple[Value, ...]) -> None:
        nonlocal shared_memory
        shared_memory = trace(variant, {name: value for (name, _), value in zip(parameters, values, strict=True)})

    entry.__name__ = f"cutenorm_{variant.spec.kernel}"
    kernel = cute.kernel(preprocess=False)(entry)

    # This host function never runs. Its grid must be a run-time value, or the block index is folded to a constant.
    @cute.jit(preprocess=False)
    def host(grid: tuple[Value, ...], values: tuple[Value, ...]) -> None:
        kernel(values).launch(
            grid=list(grid),
            block=[variant.threads, 1, 1],
            cluster=[variant.cluster, 1, 1] if variant.cluster > 1 else None,
            min_blocks_per_mp=variant.blocks_per_sm,
            preferred_smem_carveout=0,  # left out, the DSL asks a GPU for it
        )

    placeholders = tuple(Int64(0) if code == "q" else Float32(0) for _, code in parameters)
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch {variant.target.arch} --keep-cubin --keep-ptx --dump-dir {folder}"
        compiled = cute.compile(host, (Int32(1), Int32(1), Int32(1)), placeholders, options=options)
        result = Build(compiled.__cubin__, next(iter(compiled.kernel_info)), shared_memory, compiled.__ptx__)
    sizes = re.findall(r"\.param \.[a-z](\d+) ", result.ptx[result.ptx.index(".entry") :].split(")")[0])
    if sizes != ["64" if code == "q" else "32" for _, code in parameters]:
        raise RuntimeError(f"the CuTe DSL changed the parameter list of {variant.spec}; cutenorm cannot launch it")
    return result
