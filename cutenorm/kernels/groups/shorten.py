"""Between two passes over a large image: merges runs of the blocks' states, so that no block has to read them all."""

from cutlass import Constexpr, Float32, Int32, Int64, Numeric, Uint32, cute

from ...specs.groups import SHORTENED_RUN, ShortenSpec
from ...specs.tiling import WARP, Variant
from ..common.addresses import SharedMemory, copy_if, memory, word_atom
from ..common.coordinates import widened
from ..common.entry import follow_previous_kernel, named_arguments
from ..common.reduce import add, butterfly
from ..common.values import Vector, elements, pairwise, registers, vector_of
from .merging import merge_any_moments


@cute.kernel
def cutenorm_shorten(variant: Constexpr[Variant], shared: Constexpr[SharedMemory], values: tuple[Numeric, ...]) -> None:
    """Merges runs of each group's states. A block is one warp, and takes one run of one group's list."""
    arguments, pitch = named_arguments(variant, values), variant.spec.pitch
    block, runs, lane = Uint32(cute.arch.block_idx()[0]), Uint32(arguments["runs"]), cute.arch.thread_idx()[0]
    follow_previous_kernel(variant.target)
    start = arguments["states"] + widened(block // runs) * arguments["length"] * (4 * pitch)
    total = merged_run(start, widened(block % runs * SHORTENED_RUN) + widened(lane), arguments["length"], variant.spec)
    if lane == 0:
        memory(arguments["merged"] + widened(block) * (4 * pitch), Float32, pitch).store(total)


def merged_run(start: Int64, first: Int64, length: Int64, spec: ShortenSpec) -> Vector:
    merge, size = (merge_any_moments, 3) if spec.moments else (add, spec.pitch)
    entries = [registers(spec.pitch, Int32) for _ in range(SHORTENED_RUN // WARP)]
    for index, entry in enumerate(entries):
        at = first + index * WARP
        copy_if(at < length, word_atom(spec.pitch), memory(start + at * (4 * spec.pitch), Int32, spec.pitch), entry)
    state = butterfly(pairwise([elements(each.load().bitcast(Float32))[:size] for each in entries], merge), merge, WARP)
    return vector_of(state + [0.0] * (spec.pitch - size))
