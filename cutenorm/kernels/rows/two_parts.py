"""One launch for both parts of a formula. A block finds its part and its position in that grid, and runs as usual."""

from cutlass import Constexpr, Int32, Numeric, Uint32, cute

from ...specs.rows import NormSpec
from ...specs.tiling import Variant, shared_memory_bound
from ..common.addresses import SharedMemory, SharedRegion
from ..common.coordinates import Arguments, BlockIndex
from ..common.entry import named_arguments
from ..common.values import Index
from .backward import backward_body
from .forward import forward_body
from .thread_block import ThreadBlock


@cute.kernel
def cutenorm_pair(variant: Constexpr[Variant], shared: Constexpr[SharedMemory], values: tuple[Numeric, ...]) -> None:
    arguments, parts = named_arguments(variant, values), variant.spec.parts
    start = shared.address(max([shared_memory_bound(part.spec, part.tiling) for part in parts]))
    # The second part's blocks are spread evenly among the first's, as the pixels of a sloping line are.
    block, share = Uint32(cute.arch.block_idx()[0]), Uint32(arguments["second_share"])
    before, after = cute.arch.mul_hi(block, share), cute.arch.mul_hi(block + 1, share)
    thread = cute.arch.thread_idx()[0]
    if before == after:
        if thread < parts[0].threads:
            run_part(parts[0], "0.", arguments, start, block - before)
    elif thread < parts[1].threads:
        run_part(parts[1], "1.", arguments, start, before)


def run_part(part: Variant, prefix: str, arguments: Arguments, start: Index, block: Uint32) -> None:
    assert isinstance(part.spec, NormSpec)
    own = {name.removeprefix(prefix): value for name, value in arguments.items() if name.startswith(prefix)}
    width, height = Uint32(own["grid_x"]), Int32(own["grid_y"])
    if part.spec.kernel == "forward":
        forward_body(ThreadBlock(part, own, SharedRegion(start), BlockIndex(Int32(block), 0, Int32(width), 1)))
    else:
        index = BlockIndex(Int32(block % width), Int32(block // width), Int32(width), height, prefix[0])
        backward_body(ThreadBlock(part, own, SharedRegion(start), index))
