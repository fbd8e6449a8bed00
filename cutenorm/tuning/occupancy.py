"""How many of a forward's blocks may share an SM. A launch enforces it with shared memory that it leaves unused."""

from ..specs.target import Target
from ..specs.tiling import ForwardTiling, ceil_div

RESERVED_BYTES, GRANULE_BYTES = 1024, 128  # Each block's shared memory has this overhead and this granularity.
MOST_PLAIN_ELEMENTS, MOST_PLAIN_WIDTH = 2**25, 5120


def block_limit(tiling: ForwardTiling, blocks: int, fitting: int, multiprocessors: int) -> int:
    """Returns the most blocks that may share an SM, for a grid of `blocks` of which an SM has room for `fitting`.

    The next launch's blocks move in while this one runs. If only some of them find room, the rest crowd onto the SMs
    that end first: an add at 365 x 2880 took 1.28 that way.
    """
    even_share = ceil_div(blocks, multiprocessors)
    if 2 * even_share <= fitting:
        return fitting
    limit = min(fitting, tiling.blocks_per_sm) if tiling.few_blocks else fitting
    return min(limit, even_share) if tiling.cluster <= 2 else limit  # Larger clusters leave some SMs idle.


def is_plain_after_gemms(tiling: ForwardTiling, rows: int, width: int) -> bool:
    """Tests whether a launch should neither limit its blocks nor prefetch when it follows a GEMM.

    Much of its input is then in the L2 cache, and it cannot start early. An add at 2048 x 4096 added 18.3 us to a layer
    with both, and 16.3 with neither. At 2048 x 8192 it added 34 with both, and 37 with neither.
    """
    return tiling.few_blocks and width <= MOST_PLAIN_WIDTH and bool(rows <= MOST_PLAIN_ELEMENTS // width)


def limiting_shared_memory(limit: int, target: Target) -> int:
    """Returns the least shared memory that keeps a further block out, which leaves the most for the L1 cache."""
    return (target.shared_memory + RESERVED_BYTES) // (limit + 1) - RESERVED_BYTES + GRANULE_BYTES
