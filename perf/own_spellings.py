"""Blocks as the libraries' own code computes them, since Inductor's time depends on the spelling.

The blocks that are not here are already written as their models write them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .blocks import EPS, llama_norm

Function = Callable[..., Any]


@cache
def from_transformers() -> dict[str, Function]:
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    def lone_rope(x: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        tables = [each.view(-1, x.shape[1], x.shape[-1]) for each in (cos, sin)]
        return tuple(
            each.transpose(1, 2) for each in apply_rotary_pos_emb(x.transpose(1, 2), k.transpose(1, 2), *tables)
        )

    def rope_halves(x: Tensor, k: Tensor, weight: Tensor, second_weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
        return lone_rope(llama_norm(x, weight), llama_norm(k, second_weight), cos, sin)

    def across_heads(x: Tensor, k: Tensor, weight: Tensor, second_weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
        normed = llama_norm(x.flatten(-2), weight).view_as(x), llama_norm(k.flatten(-2), second_weight).view_as(k)
        return lone_rope(*normed, cos, sin)

    return {each.__name__: each for each in (lone_rope, rope_halves, across_heads)}


@cache
def flux_rope() -> Function:
    from diffusers.models.embeddings import apply_rotary_emb

    def rope_adjacent(x: Tensor, k: Tensor, weight: Tensor, second_weight: Tensor, cos: Tensor, sin: Tensor) -> Any:
        def rotated(heads: Tensor, own: Tensor) -> Tensor:
            tokens: Any = F.rms_norm(heads, own.shape, own, EPS).flatten(0, 1)[None]  # It takes one table for a batch.
            result: Any = apply_rotary_emb(tokens, (cos.flatten(0, 2), sin.flatten(0, 2)), sequence_dim=1)  # type: ignore[arg-type]
            return result.view_as(heads)

        return rotated(x, weight), rotated(k, second_weight)

    return rope_adjacent


@cache
def wan_norm(channels: int) -> Function:
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm

    norm = WanRMS_norm(channels, images=False)
    return lambda x, gain: F.silu(torch.func.functional_call(norm, {"gamma": gain}, x))


def own_spelling(norm: str, shape: tuple[int, ...]) -> Function | None:
    if norm == "channel_l2":
        return wan_norm(shape[1])
    return flux_rope() if norm == "rope_adjacent" else from_transformers().get(norm)
