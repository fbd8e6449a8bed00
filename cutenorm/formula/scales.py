"""From a row to its codes and their scales. docs/quantisation.md gives the formats."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from . import steps
from .definition import Output
from .dtypes import CODE_MAX, E4M3, E8M0, FP4, QUANT_BLOCK, QUANT_MAX
from .graph import Node, literal

# A swizzled tile holds the scales of this many rows and blocks.
TILE_ROWS, TILE_BLOCKS = 128, 4


class Format(NamedTuple):
    codes: tuple[str, ...]  # The codes may have these dtypes, of which the first is the usual one.
    scales: str
    block: int | None = None  # Where there are blocks, this is their usual size.


FORMATS = dict.fromkeys(("number", "tensor", "token"), Format(tuple(QUANT_MAX), "float32")) | {
    "block": Format(tuple(QUANT_MAX), "float32", QUANT_BLOCK),
    "mxfp8": Format((E4M3, "float8_e5m2"), E8M0, 32),
    "mxfp4": Format((FP4,), E8M0, 32),
    "nvfp4": Format((FP4,), E4M3, 16),
}


class Scheme(NamedTuple):
    scaling: str  # one of FORMATS
    dtype: str | None = None  # of the codes
    block: int | None = None
    swizzled: int | None = None  # as in Output


def codes_and_scales(name: str, y: Node, scheme: Scheme, given: Node, bound: Node | None = None) -> tuple[Node, Output]:
    """Builds the outputs that store y as codes and scales.

    `given` is the static scale, the least peak of an fp32 scale, or NVFP4's global scale. `bound` caps a peak.
    """
    usual = FORMATS[scheme.scaling]
    largest, block = CODE_MAX[scheme.dtype or usual.codes[0]], scheme.block or usual.block
    if scheme.scaling in ("number", "tensor"):
        return steps.quantise(y, given), Output(name, given, "float32", "one")
    peak = steps.BLOCK_PEAKS[block](y) if block else steps.peak(y)
    if usual.scales == E8M0:
        scale = steps.power_of_two_scale(peak, largest)
        codes = steps.quantise_by_power_of_two(y, scale)
    elif usual.scales == E4M3:
        scale = steps.e4m3_scale(peak * given * (1 / largest))
        codes = steps.quantise_exactly(y, scale * (literal(1) / given))
    else:
        peak = -steps.at_least(-peak, -bound) if bound else peak
        scale = steps.at_least(peak, given) * (1 / largest)
        codes = steps.quantise(y, scale)
    if not block:
        return codes, Output(name, scale, usual.scales, "row")
    block = None if block == QUANT_BLOCK else block
    return codes, Output(name, scale, usual.scales, "block", block=block, swizzled=scheme.swizzled)


def padded_to(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


def scales_shape(shape: Sequence[int], block: int, swizzled: int | None) -> tuple[int, ...]:
    """Returns the shape of the scales for the blocks of a tensor of that shape."""
    leading, blocks = tuple(shape[:-1]), shape[-1] // block
    if swizzled is None:
        return *leading, blocks
    return *leading[:swizzled], padded_to(math.prod(leading[swizzled:]), TILE_ROWS) * padded_to(blocks, TILE_BLOCKS)
