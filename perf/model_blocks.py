"""Blocks that join, pad, sum or index round a norm, in plain torch as models write them, and their shapes."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .blocks import GROUPS, Block, channel_l2, gemma_norm, llama_norm
from .cases import EPS

CAUSAL_PAD, TABLE_ROWS = (1, 1, 1, 1, 2, 0), 6


def modulated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def rotate_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def joined_tokens(x: Tensor, text: Tensor, scale: Tensor, shift: Tensor) -> Any:
    """CogVideoX's."""
    return torch.cat([modulated(text, scale, shift), modulated(x, scale, shift)], 1)


def split_tokens(joint: Tensor, x: Tensor, text: Tensor, gate: Tensor, scale: Tensor, shift: Tensor) -> Any:
    """The two kinds of token each add their slice of one product."""
    totals = [
        own + gate * part for own, part in zip((text, x), joint.split([text.shape[1], x.shape[1]], 1), strict=True)
    ]
    return torch.cat([modulated(each, scale, shift) for each in totals], 1), totals[1]


def joined_rope(x: Tensor, text: Tensor, weight: Tensor, second_weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """Flux's."""
    n = torch.cat([F.rms_norm(text, x.shape[-1:], second_weight, EPS), F.rms_norm(x, x.shape[-1:], weight, EPS)], 1)
    first, second = n.unflatten(-1, (-1, 2)).unbind(-1)
    return (n.float() * cos + torch.stack([-second, first], -1).flatten(-2).float() * sin).to(n.dtype)


def zero_pad(x: Tensor, channel_gain: Tensor) -> Any:
    """Wan's VAE's, at the first frames."""
    return F.pad(channel_l2(x, channel_gain), CAUSAL_PAD)


def cached_pad(x: Tensor, cache: Tensor, channel_gain: Tensor) -> Any:
    """Wan's VAE's, at later frames."""
    return F.pad(torch.cat([cache, channel_l2(x, channel_gain)], 2), CAUSAL_PAD[:4])


def repeated_pad(x: Tensor, channel_weight: Tensor, channel_bias: Tensor) -> Any:
    """HunyuanVideo's VAE's."""
    return F.pad(F.silu(F.group_norm(x, GROUPS, channel_weight, channel_bias, EPS)), CAUSAL_PAD, mode="replicate")


def experts(x: Tensor, residual: Tensor, pre: Tensor, weight: Tensor) -> Any:
    total = residual + (x * pre[..., None]).sum(-2)
    return llama_norm(total, weight), total


def hyper_connection(x: Tensor, branch: Tensor, post: Tensor, comb: Tensor, pre: Tensor, weight: Tensor) -> Any:
    """DeepSeek V4's."""
    streams = post[..., None] * branch[..., None, :] + comb.mT @ x
    return llama_norm((pre.float()[..., None] * streams).sum(-2).to(x.dtype), weight), streams


def indexed(
    x: Tensor, update: Tensor, index: Tensor, gates: Tensor, scales: Tensor, shifts: Tensor, weight: Tensor
) -> Any:
    """MiniMax-H3's."""
    total = x + gates[index] * update
    return F.rms_norm(total, x.shape[-1:], weight, EPS) * (1 + scales[index]) + shifts[index], total


def chosen(x: Tensor, index: Tensor, scale: Tensor, shift: Tensor, second_scale: Tensor, second_shift: Tensor) -> Any:
    """Qwen-Image's, where a token has one of two conditions."""
    is_first = index[..., None] == 0
    return modulated(x, torch.where(is_first, scale, second_scale), torch.where(is_first, shift, second_shift))


def across_heads(
    x: Tensor, k: Tensor, head_weight: Tensor, second_head_weight: Tensor, cos: Tensor, sin: Tensor
) -> Any:
    """OLMo 2's."""

    def rotated(heads: Tensor, weight: Tensor) -> Tensor:
        n = llama_norm(heads.flatten(-2), weight).unflatten(-1, (-1, x.shape[-1]))
        return n * cos + rotate_half(n) * sin

    return rotated(x, head_weight), rotated(k, second_head_weight)


def lone_rope(x: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """Llama's."""
    return x * cos + rotate_half(x) * sin, k * cos + rotate_half(k) * sin


def three_norms(x: Tensor, k: Tensor, update: Tensor, weight: Tensor, second_weight: Tensor, bias: Tensor) -> Any:
    """Gemma 4's."""
    return update + gemma_norm(gemma_norm(x, weight) + gemma_norm(k, second_weight), bias)


def two_widths(x: Tensor, latent: Tensor, weight: Tensor, latent_weight: Tensor) -> Any:
    """DeepSeek's."""
    return llama_norm(x, weight), llama_norm(latent, latent_weight)


# Each has the fewest tensors of x's size that its backward can move, and a shape from its model.
MODEL_FORMULAS: dict[Callable[..., Any], tuple[float, tuple[int, ...]]] = {
    joined_tokens: (3.38, (2, 4096, 3072)),
    split_tokens: (6.63, (2, 4096, 3072)),
    joined_rope: (3.38, (2, 4096, 24, 128)),
    zero_pad: (3, (1, 96, 4, 240, 416)),
    cached_pad: (3, (1, 96, 4, 240, 416)),
    repeated_pad: (3.5, (1, 128, 4, 240, 360)),
    experts: (2.5, (8192, 8, 2048)),
    hyper_connection: (3.75, (2, 2048, 4, 4096)),
    indexed: (6, (2, 8192, 3072)),
    chosen: (3, (2, 8192, 3072)),
    across_heads: (6, (4, 2048, 32, 128)),
    lone_rope: (4, (4, 2048, 32, 128)),
    three_norms: (5, (16384, 2560)),
    two_widths: (4, (32768, 1536)),
}
BY_NAME = {function.__name__: function for function in MODEL_FORMULAS}


@dataclass(frozen=True)
class ModelBlock(Block):
    """Its norm is the name of one of MODEL_FORMULAS, with "_last" after it for a channels-last x."""

    @property
    def function(self) -> Callable[..., Any]:
        return BY_NAME[self.norm.removesuffix("_last")]

    @property
    def group(self) -> str:
        return f"model blocks, {'backward' if self.backward else 'forward'}"

    @property
    def bytes_moved(self) -> int:
        if self.backward:
            return int(2 * math.prod(self.shape) * MODEL_FORMULAS[self.function][0])
        arguments = self.arguments("meta")
        return sum(each.nbytes for each in (*arguments.values(), *self.results_on_meta()))

    def results_on_meta(self) -> list[Tensor]:
        results = self.function(*self.arguments("meta").values())
        return [results] if isinstance(results, Tensor) else list(results)

    def shape_of(self, name: str) -> tuple[int, ...]:
        shape, (first, second, *rest), width = self.shape, self.shape, self.shape[-1]
        text = max(1, second // 8)
        shapes = {
            **dict.fromkeys(("x", "k", "update"), shape),
            **dict.fromkeys(("residual", "branch"), (*shape[:-2], width)),
            **dict.fromkeys(("pre", "post", "index"), shape[:-1]),
            **dict.fromkeys(("gate", "scale", "shift", "second_scale", "second_shift"), (first, 1, width)),
            **dict.fromkeys(("gates", "scales", "shifts"), (TABLE_ROWS, width)),
            **dict.fromkeys(("cos", "sin"), (second + text if self.function is joined_rope else second, 1, width)),
            **dict.fromkeys(("head_weight", "second_head_weight"), (shape[-2] * width,)),
            **dict.fromkeys(("channel_weight", "channel_bias"), (second,)),
            "channel_gain": (second, 1, 1, 1),
            "text": (first, text, *rest),
            "joint": (first, text + second, *rest),
            "cache": (first, second, 2, *rest[1:]),
            "comb": (*shape[:-1], shape[-2]),
            "latent": (*shape[:-1], width // 3),
            "latent_weight": (width // 3,),
        }
        return shapes.get(name, (width,))

    def noise(self, shape: tuple[int, ...], device: str) -> Tensor:
        is_last = self.norm.endswith("_last") and len(shape) == len(self.shape)
        order = (0, *range(2, len(shape)), 1) if is_last else tuple(range(len(shape)))
        return torch.empty_permuted(shape, order, dtype=torch.bfloat16, device=device).normal_()

    def arguments(self, device: str) -> dict[str, Tensor]:
        def new(name: str) -> Tensor:
            if name == "index":  # A condition holds for a run of tokens.
                tokens = torch.arange(self.shape[-2], device=device).repeat(*self.shape[:-2], 1)
                return tokens * TABLE_ROWS // self.shape[-2]
            tensor = self.noise(self.shape_of(name), device)
            return tensor.float() if name in ("cos", "sin") and self.function is joined_rope else tensor

        return {name: new(name) for name in inspect.signature(self.function).parameters}

    def inputs(self, device: str = "cuda") -> dict[str, Tensor]:
        results = zip(("dy", "dsum"), self.results_on_meta(), strict=False) if self.backward else ()
        return self.arguments(device) | {name: self.noise(tuple(each.shape), device) for name, each in results}


MODEL_BLOCKS = [
    ModelBlock(f"{function.__name__}{layout}{way}", shape)
    for function, (_, shape) in MODEL_FORMULAS.items()
    for layout in (("", "_last") if len(shape) == 5 else ("",))
    for way in ("", "_bwd")
]
