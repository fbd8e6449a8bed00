"""Stores vectors of pixels that start anywhere, as those inside a padded image do, in aligned 16-byte vectors.

Each lane joins the end of its neighbour's vector to the start of its own. With a store for each element, the L2 cache
gets eight requests for each sector, and a padded GroupNorm took three times as long.
"""

from cutlass import Boolean, Int32, Int64, Uint32, cute

from ...specs.rows import VECTOR_BYTES
from ..common.addresses import store_element, store_words
from ..common.convert import element_bits, funnelled
from ..common.low_level import when
from ..common.values import Words, select


def store_shifted(address: Int64, words: Words, itemsize: int) -> None:
    """Any lanes of a warp may call this together. A lane with no neighbour stores that end by itself."""
    present, lane = cute.arch.activemask(), cute.arch.lane_idx()

    def from_previous(value: Int32) -> Int32:
        return cute.arch.shuffle_sync(value, (lane - 1) & 31, present)

    before, shift = address - VECTOR_BYTES, Int32(address) & (VECTOR_BYTES - 1)
    is_adjacent = (from_previous(Int32(address)) == Int32(before)) & (
        from_previous(Int32(address >> 32)) == Int32(before >> 32)
    )
    follows = Boolean(is_adjacent & (((Uint32(present) << 1) >> Uint32(lane)) & 1 != 0))
    is_followed = ((Uint32(cute.arch.vote_ballot_sync(follows, present)) >> 1) >> Uint32(lane)) & 1 != 0
    # The aligned vector starts this many bytes into the two lanes' vectors.
    joined, start = [*map(from_previous, words), *words], VECTOR_BYTES - shift
    for skipped in (2, 1):
        joined = [
            select(start & (4 * skipped) != 0, later, own) for own, later in zip(joined, joined[skipped:], strict=False)
        ]
    aligned = [
        select(shift == 0, own, moved)
        for own, moved in zip(words, funnelled(joined[:5], start * 8, itemsize), strict=True)
    ]
    with when(follows | (shift == 0)):
        store_words(address - Int64(shift), aligned)
    with when((shift != 0) & ~(follows & is_followed)):
        for index in range(VECTOR_BYTES // itemsize):
            with when(~select(index * itemsize < start, follows, Boolean(is_followed))):
                store_element(address + index * itemsize, itemsize, element_bits(words, index, itemsize))
