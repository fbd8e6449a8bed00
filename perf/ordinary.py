"""A sweep of shapes that models have and that no tiling rule was made for, to find those that are far from a copy."""

from .blocks import Block, both_ways
from .cases import Case

ELEMENTS = 2**24
NARROW_WIDTHS = (4, 8, 12, 16, 20, 24, 32, 48, 50, 72, 100, 200, 300)
LONG_WIDTHS = (150528, 1_000_000, 4_000_000)
HEAD_SIZES = (26, 40, 72, 80, 112)
IMAGES = [
    (32, 256, 56, 56), (64, 512, 28, 28), (128, 1024, 14, 14), (128, 2048, 7, 7), (1024, 256, 8, 8), (128, 128, 30, 30),
    (256, 64, 32, 32), (64, 256, 1000), (2, 512, 31999), (32, 64, 128, 128), (64, 96, 56, 56), (2, 32, 64, 64, 64),
]  # fmt: skip
# Each has the channels of a norm over dim=1, and the pixels of one of its 128 images.
CHANNELS = ((32, 64 * 64), (192, 28 * 28), (384, 14 * 14), (768, 7 * 7), (1536, 7 * 7))
ORDINARY_KINDS: dict[str, list[Case] | list[Block]] = {
    "narrow rows": [Case(op, ELEMENTS // width, width) for op in ("ln", "ln_bwd") for width in NARROW_WIDTHS],
    "a few long rows": [Case(op, ELEMENTS // width, width) for op in ("ln", "ln_bwd") for width in LONG_WIDTHS],
    "dim=1": [Case(op, 128 * pixels, width) for op in ("channels", "channels_bwd") for width, pixels in CHANNELS],
    "unusual heads": both_ways("rope_halves", *((4, 2048, 32, size) for size in HEAD_SIZES)),
    "GroupNorm": both_ways("group_norm", *IMAGES),
    "GroupNorm, channels-last": both_ways("group_norm_last", *IMAGES),
}
ORDINARY: dict[Case | Block, str] = {case: kind for kind, cases in ORDINARY_KINDS.items() for case in cases}
