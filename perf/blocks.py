"""Norms with their neighbours, in plain torch as models write them, and the shapes that they are raced on."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .cases import DECODE_BYTES, EPS, Timed

GROUPS, DROPOUT = 32, 0.1
# These shapes of x have another number of groups: audio models', InstanceNorm, PoolFormer's and a 3-D UNet's.
OTHER_GROUP_COUNTS: dict[tuple[int, ...], int] = {
    (65536, 64): 8, (8, 512, 15999): 1, (2, 512, 31999): 512, (32, 64, 128, 128): 64, (64, 96, 56, 56): 1,
    (2, 32, 64, 64, 64): 8,
}  # fmt: skip


def llama_norm(x: Tensor, weight: Tensor) -> Tensor:
    h = x.float()
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def gemma_norm(x: Tensor, weight: Tensor) -> Tensor:
    h = x.float()
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS) * (1 + weight.float())).type_as(x)


def add(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
    total = x + residual
    return llama_norm(total, weight), total


def sandwich(x: Tensor, residual: Tensor, weight: Tensor, second_weight: Tensor) -> Any:
    total = residual + gemma_norm(x, weight)
    return gemma_norm(total, second_weight), total


def rope_halves(x: Tensor, k: Tensor, weight: Tensor, second_weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
    def rotated(n: Tensor) -> Tensor:
        first, second = n.chunk(2, -1)
        return n * cos + torch.cat([-second, first], -1) * sin

    return rotated(llama_norm(x, weight)), rotated(llama_norm(k, second_weight))


def rope_adjacent(x: Tensor, k: Tensor, weight: Tensor, second_weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
    def rotated(n: Tensor) -> Tensor:
        first, second = n.unflatten(-1, (-1, 2)).unbind(-1)
        return (n.float() * cos + torch.stack([-second, first], -1).flatten(-2).float() * sin).to(n.dtype)

    return rotated(F.rms_norm(x, x.shape[-1:], weight, EPS)), rotated(F.rms_norm(k, k.shape[-1:], second_weight, EPS))


def gated_adaln(x: Tensor, residual: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Any:
    total = residual + gate * x
    return F.layer_norm(total, total.shape[-1:], eps=EPS) * (1 + scale) + shift, total


def layer_scale(x: Tensor, residual: Tensor, gamma: Tensor, weight: Tensor, bias: Tensor) -> Any:
    total = residual + gamma * x
    return F.layer_norm(total, total.shape[-1:], weight, bias, EPS), total


def post_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return F.layer_norm(F.dropout(x, DROPOUT) + residual, x.shape[-1:], weight, bias, EPS)


def channel_l2(x: Tensor, channel_gain: Tensor) -> Any:
    return F.silu(F.normalize(x, dim=1) * x.shape[1] ** 0.5 * channel_gain)


def add_after_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
    """OLMo 2's."""
    return residual + F.rms_norm(x, x.shape[-1:], weight, EPS)


def gate_before_norm(x: Tensor, z: Tensor, weight: Tensor) -> Any:
    """Mamba 2's."""
    h = x.float() * F.silu(z.float())
    return weight * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def norm_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    """As after wav2vec 2's convolutions."""
    return F.gelu(F.layer_norm(x, x.shape[-1:], weight, bias, EPS))


def groups_in(x: Tensor) -> int:
    return OTHER_GROUP_COUNTS.get(tuple(x.shape), GROUPS)


def group_norm(x: Tensor, channel_weight: Tensor, channel_bias: Tensor) -> Any:
    return F.silu(F.group_norm(x, groups_in(x), channel_weight, channel_bias, EPS))


# Each with the fewest tensors of x's size that it can move, forward and backward.
FORMULAS: dict[str, tuple[Callable[..., Any], float, float]] = {
    "add": (add, 4, 4),
    "sandwich": (sandwich, 4, 6),
    "rope_halves": (rope_halves, 2.5, 3.75),
    "rope_adjacent": (rope_adjacent, 4, 6),
    "gated_adaln": (gated_adaln, 4, 6),
    "layer_scale": (layer_scale, 4, 6),
    "post_norm": (post_norm, 3, 4),
    "channel_l2": (channel_l2, 2, 3),
    "add_after_norm": (add_after_norm, 3, 3),
    "gate_before_norm": (gate_before_norm, 3, 5),
    "norm_gelu": (norm_gelu, 2, 3),
    "group_norm": (group_norm, 2, 3),
    "group_norm_last": (group_norm, 2, 3),  # channels-last
}
TWO_OUTPUTS = (add, sandwich, rope_halves, rope_adjacent, gated_adaln, layer_scale)
TABLES = ("cos", "sin", "index")  # They get no gradient.


@dataclass(frozen=True)
class Block(Timed):
    """Its norm is a key of FORMULAS."""

    shape: tuple[int, ...]  # of x

    def __str__(self) -> str:
        return f"{self.op} {'x'.join(map(str, self.shape))}"

    @property
    def function(self) -> Callable[..., Any]:
        return FORMULAS[self.norm][0]

    @property
    def bytes_moved(self) -> int:
        return int(2 * math.prod(self.shape) * FORMULAS[self.norm][1:][self.backward])

    @property
    def group(self) -> str:
        way = "backward" if self.backward else "decode" if self.bytes_moved < DECODE_BYTES else "forward"
        if kinds := [kind for kind, own in GROUP_SHAPES.items() if self in own]:
            return f"GroupNorm, {kinds[0]}, {way}"
        family = "GroupNorm" if self.function is group_norm else "formulas" if self in HELD_OUT_FORMULAS else "blocks"
        return f"{family}, {way}" if self in BLOCKS + GROUP_NORMS else f"other {family}, {way}"

    def inputs(self, device: str = "cuda") -> dict[str, Tensor]:
        """The function's arguments, and for a backward the incoming gradients, "dy" and "dsum"."""
        shape, rank, (*leading, width) = self.shape, len(self.shape), self.shape
        k_shape = (*leading[:-1], leading[-1] // 4, width) if self.norm == "rope_halves" else shape
        shapes = {
            **dict.fromkeys(("x", "residual", "z", "dy"), shape),
            **dict.fromkeys(("k", "dsum"), k_shape),
            **dict.fromkeys(("cos", "sin"), (*leading[:-1], 1, width)),
            **dict.fromkeys(("gate", "scale", "shift"), (shape[0], 1, width)),
            **dict.fromkeys(("channel_weight", "channel_bias"), shape[1:2]),
            "channel_gain": (shape[1], *[1] * (rank - 2)),
        }
        names = list(inspect.signature(self.function).parameters)
        names += ["dy", "dsum"][: self.backward * (2 if self.function in TWO_OUTPUTS else 1)]

        def new(name: str) -> Tensor:
            dtype = torch.float32 if name in TABLES and self.norm == "rope_adjacent" else torch.bfloat16
            order = (0, *range(2, rank), 1) if self.norm == "group_norm_last" and name in ("x", "dy") else None
            size = shapes.get(name, (width,))
            return torch.empty_permuted(size, order or tuple(range(len(size))), dtype=dtype, device=device).normal_()

        return {name: new(name) for name in names}


def blocks(op: str, *shapes: tuple[int, ...]) -> list[Block]:
    return [Block(op, shape) for shape in shapes]


def both_ways(op: str, *shapes: tuple[int, ...]) -> list[Block]:
    return blocks(op, *shapes) + blocks(f"{op}_bwd", *shapes)


BLOCKS = [
    *blocks("add", (16, 4096)),
    *both_ways("add", (8192, 4096)),
    *blocks("sandwich", (16, 2560)),
    *both_ways("sandwich", (16384, 2560)),
    *blocks("rope_halves", (16, 1, 32, 128)),
    *both_ways("rope_halves", (4, 2048, 32, 128)),
    *both_ways("rope_adjacent", (1, 4608, 24, 128)),
    *both_ways("gated_adaln", (1, 4608, 3072), (64, 256, 1152)),
    *both_ways("layer_scale", (32896, 1024)),
    *both_ways("post_norm", (32768, 768)),
    *blocks("channel_l2", (1, 96, 4, 480, 832)),
]
GROUP_NORMS = [
    *blocks("group_norm", (2, 1280, 32, 32), (2, 320, 128, 128), (1, 128, 1024, 1024)),
    *blocks("group_norm_bwd", (2, 320, 128, 128)),
    *blocks("group_norm_last", (2, 1280, 32, 32), (2, 320, 128, 128), (32, 256, 64, 64), (1, 128, 1024, 1024)),
    *blocks("group_norm_last_bwd", (2, 320, 128, 128), (32, 256, 64, 64)),
]
# From SDXL's UNet, Flux's VAE, and the VAEs of HunyuanVideo and CogVideoX.
MORE_GROUP_NORMS = [
    *(each for op in ("group_norm", "group_norm_last") for each in blocks(op, (2, 640, 64, 64), (2, 2560, 32, 32))),
    *blocks("group_norm_last", (2, 960, 128, 128), (1, 512, 128, 128), (1, 256, 512, 512), (1, 512, 5, 32, 32)),
    *blocks("group_norm", (1, 512, 256, 256), (1, 128, 9, 240, 360)),
    *blocks("group_norm_bwd", (4, 1280, 32, 32), (1, 256, 512, 512)),
    *blocks("group_norm_last_bwd", (4, 1280, 32, 32), (1, 256, 512, 512)),
]
FEW_PIXELS = [
    *both_ways("group_norm", (16384, 2048), (65536, 64), (65536, 32, 3, 3), (4096, 512, 4, 4), (256, 2048, 7, 7)),
    *both_ways("group_norm_last", (65536, 32, 3, 3), (4096, 512, 4, 4)),
]
ODD_PIXELS = both_ways("group_norm", (8, 512, 15999), (256, 1024, 14, 14), (8, 320, 65, 65))
# These have 10, 20, 30 and 40 channels in a group, and inputs of 10 to 50 MB. No tiling rule was drawn from the others.
UNETS = [
    (4, 320, 64, 64), (8, 320, 96, 96), (8, 640, 32, 32), (4, 640, 64, 64),
    (2, 960, 64, 64), (8, 960, 48, 48), (16, 1280, 16, 16), (8, 1280, 32, 32),
    (6, 320, 72, 72), (4, 320, 128, 128), (12, 640, 40, 40), (6, 640, 80, 80),
    (3, 960, 56, 56), (16, 960, 32, 32), (10, 1280, 24, 24), (4, 1280, 64, 64),
]  # fmt: skip
OTHER_UNETS = [
    (7, 320, 56, 56), (3, 320, 112, 112), (9, 640, 36, 36), (5, 640, 88, 88),
    (6, 960, 44, 44), (2, 960, 96, 96), (14, 1280, 20, 20), (7, 1280, 40, 40),
]  # fmt: skip
GROUP_SHAPES = {"few pixels": FEW_PIXELS, "odd pixels": ODD_PIXELS} | {
    kind: blocks("group_norm_bwd", *shapes) + blocks("group_norm_last_bwd", *shapes)
    for kind, shapes in (("UNets", UNETS), ("other UNets", OTHER_UNETS))
}
# No tiling rule was drawn from these widths and head sizes.
HELD_OUT_BLOCKS = [
    *both_ways("sandwich", (8192, 5376)),
    *both_ways("rope_halves", (2, 4096, 16, 256), (4, 2048, 32, 96)),
    *both_ways("rope_adjacent", (2, 4096, 30, 64)),
    *both_ways("gated_adaln", (2, 4096, 5120), (8, 4096, 1536)),
    *both_ways("layer_scale", (87680, 384)),
    *both_ways("post_norm", (32768, 1024)),
    *blocks("channel_l2", (1, 160, 4, 240, 416)),
]
ALL_BLOCKS = BLOCKS + GROUP_NORMS + MORE_GROUP_NORMS + HELD_OUT_BLOCKS
# No tiling rule was drawn from these formulas.
HELD_OUT_FORMULAS = [
    *both_ways("add_after_norm", (8192, 4096)),
    *both_ways("gate_before_norm", (8192, 5120)),
    *both_ways("norm_gelu", (65536, 512)),
]
