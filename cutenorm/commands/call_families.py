"""The calls that a bundle can hold, in the families that `--calls` names."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import flashinfer, fuse, transpose
from ..api import norms, quantising
from ..formula.dtypes import QUANT_BLOCK

FP32 = torch.float32
Calls = Iterator[partial[Any]]


@dataclass(frozen=True)
class Example:
    """Meta tensors that stand for one way of calling the norms."""

    x: Tensor
    weights: Sequence[Tensor]  # The first has x's dtype, and the second is fp32.
    residuals: Sequence[Tensor]
    quant_dtypes: Sequence[torch.dtype]

    def with_and_without_residual(self, name: str, *arguments: Any, **keywords: Any) -> Calls:
        module = quantising if name.endswith("_quant") else norms
        yield partial(getattr(module, name), self.x, *arguments, **keywords)
        for residual in self.residuals:
            yield partial(getattr(module, f"add_{name}"), self.x, residual, *arguments, **keywords)


def unit_rows(x: Tensor) -> Tensor:
    h = x.float()
    return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)


# What `patch` finds in torch's modules and in those of transformers.
TRACED_RMS = fuse(lambda x, weight: F.rms_norm(x, x.shape[-1:], weight))
TRACED_LAYER = fuse(lambda x, weight, bias: F.layer_norm(x, x.shape[-1:], weight, bias))
TRACED_LLAMA = fuse(lambda x, weight: weight * unit_rows(x).to(x.dtype))
TRACED_GEMMA = fuse(lambda x, weight: (unit_rows(x) * (1.0 + weight.float())).type_as(x))


def plain(example: Example) -> Calls:
    for weight in (example.weights[0], None):
        yield from (partial(TRACED_RMS, example.x, weight), partial(TRACED_LAYER, example.x, weight, weight))
    for weight in (*example.weights, None):
        yield from example.with_and_without_residual("rmsnorm", weight)
        yield from example.with_and_without_residual("layernorm", weight, weight)
        yield partial(norms.layernorm, example.x, weight)


def llama(example: Example) -> Calls:
    yield partial(TRACED_LLAMA, example.x, example.weights[0])
    for weight in example.weights:
        yield from example.with_and_without_residual("rmsnorm", weight, round_to=example.x.dtype)


def gemma(example: Example) -> Calls:
    yield partial(TRACED_GEMMA, example.x, example.weights[0])
    for weight in example.weights:
        yield from example.with_and_without_residual("rmsnorm", weight, weight_offset=1.0)


def gated(example: Example) -> Calls:
    for first, activation, round_to in itertools.product((False, True), ("silu", "sigmoid"), (None, example.x.dtype)):
        yield partial(
            norms.rmsnorm,
            example.x,
            example.weights[0],
            gate=example.x,
            gate_first=first,
            gate_activation=activation,
            round_to=round_to,
        )


def adaln(example: Example) -> Calls:
    x = example.x.unsqueeze(0).expand(2, *example.x.shape).clone()
    scale = example.weights[0].expand(2, *[1] * (x.dim() - 2), -1).clone()
    yield partial(norms.layernorm, x, scale, scale, weight_offset=1.0)


def scalings(example: Example) -> list[float | Tensor | str]:
    blocks = [] if example.x.shape[-1] % QUANT_BLOCK else ["block"]
    return [1.0, example.x.new_empty(1, dtype=FP32), "token", *blocks]


def quant(example: Example) -> Calls:
    for weight, dtype, scale in itertools.product(example.weights, example.quant_dtypes, scalings(example)):
        yield from example.with_and_without_residual("rmsnorm_quant", weight, dtype=dtype, scale=scale)
        yield from example.with_and_without_residual("layernorm_quant", weight, weight, dtype=dtype, scale=scale)


def drop_ins(example: Example) -> Calls:
    x = example.x
    for weight in example.weights:
        yield from (partial(function, x, weight) for function in (flashinfer.rmsnorm, flashinfer.gemma_rmsnorm))
        yield partial(flashinfer.layernorm, x, weight, weight)
        for residual, function in itertools.product(
            example.residuals, (flashinfer.fused_add_rmsnorm, flashinfer.gemma_fused_add_rmsnorm)
        ):
            yield partial(function, x, residual, weight)
        for dtype, scale in itertools.product(example.quant_dtypes, scalings(example)):
            q = torch.empty_like(x, dtype=dtype)
            if not isinstance(scale, str):
                yield partial(flashinfer.rmsnorm_quant, q, x, weight, scale)
                yield partial(flashinfer.layernorm_quant, q, x, weight, weight, scale)
                yield from (
                    partial(flashinfer.fused_add_rmsnorm_quant, q, x, r, weight, scale) for r in example.residuals
                )
            elif scale == "block" and x.dim() == 2:
                blocks = x.new_empty((x.shape[1] // QUANT_BLOCK, (len(x) + 3) // 4 * 4), dtype=FP32)
                yield from (
                    partial(flashinfer.fused_add_rmsnorm_fp8_block_quant, q, blocks, x, x, r, weight)
                    for r in example.residuals
                )


def transposes(example: Example) -> Calls:
    yield partial(transpose, example.x.new_empty(64, 64))


FAMILIES = {
    "plain": plain,
    "llama": llama,
    "gemma": gemma,
    "flashinfer": drop_ins,
    "quant": quant,
    "gated": gated,
    "adaln": adaln,
    "transpose": transposes,
}
USUAL_FAMILIES = ["plain", "llama", "gemma", "flashinfer", "quant"]
