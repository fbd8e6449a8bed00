"""Builds a bundle that serves the named calls at any row count, strides and alignment.

Calls: plain (both norms, with and without weight, bias and residual; the torch.nn drop-ins), llama and gemma (their
rounding and their weight offset), flashinfer, quant (every scaling), gated, adaln, transpose.
"""

import itertools
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import flashinfer
from .. import functional as norms
from ..runtime import sources
from ..runtime.bundle import write_bundle
from ..runtime.plan import recording
from ..spec import MAX_WIDTH, QUANT_BLOCK, Target
from ..tiling import Variant
from ..tuning import row_count_samples
from .model_config import read_config
from .parallel import on_all_cores

FP32 = torch.float32
Calls = Iterator[Callable[[], Any]]


@dataclass(frozen=True)
class Example:
    """Meta tensors that stand for one way of calling the norms."""

    x: Tensor
    weights: Sequence[Tensor]  # x's dtype first, then fp32
    residuals: Sequence[Tensor]
    quant_dtypes: Sequence[torch.dtype]

    def with_and_without_residual(self, name: str, *arguments: Any, **keywords: Any) -> Calls:
        yield partial(getattr(norms, name), self.x, *arguments, **keywords)
        for residual in self.residuals:
            yield partial(getattr(norms, f"add_{name}"), self.x, residual, *arguments, **keywords)


def plain(example: Example) -> Calls:
    for weight in (*example.weights, None):
        yield from example.with_and_without_residual("rmsnorm", weight)
        yield from example.with_and_without_residual("layernorm", weight, weight)
        yield partial(norms.layernorm, example.x, weight)


def llama(example: Example) -> Calls:
    for weight in example.weights:
        yield from example.with_and_without_residual("rmsnorm", weight, round_to=example.x.dtype)


def gemma(example: Example) -> Calls:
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
    return [1.0, example.x.new_empty(1, dtype=FP32), "token", *["block"] * (example.x.shape[-1] % QUANT_BLOCK == 0)]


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
    yield partial(norms.transpose, example.x.new_empty(64, 64))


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
# Per-head norms are this narrow, and read their rows from a slice of the QKV projection.
WIDEST_HEAD = 256


def examples(width: int, dtype: torch.dtype, arguments: Namespace, training: bool) -> Iterator[Example]:
    def new(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=training)

    def dtypes(*names: Any) -> list[torch.dtype]:
        return list(dict.fromkeys(getattr(torch, name) if isinstance(name, str) else name for name in names))

    weights = [new(width, dtype=each) for each in dtypes(dtype, FP32, *arguments.weight_dtype)]
    for rows in row_count_samples(width):
        for x in [new(rows, width), *[new(-(-rows // 2), 3, width)[:, :2]] * (width <= WIDEST_HEAD)]:
            residuals = [new(*x.shape, dtype=each) for each in dtypes(dtype, *arguments.residual_dtype)]
            yield Example(x, weights, residuals, dtypes(*arguments.quant_dtype or ["float8_e4m3fn"]))


def run_backward_passes(call: "partial[Any]") -> None:
    """For a loss on y or on both outputs, and with the parameters trained or frozen."""
    frozen = [
        value.detach() if isinstance(value, Tensor) and value.shape != call.args[0].shape else value
        for value in call.args
    ]
    for arguments, used in itertools.product((call.args, frozen), (1, 2)):
        outputs = call.func(*arguments, **call.keywords)
        outputs = (outputs if isinstance(outputs, tuple) else (outputs,))[:used]
        leaves = [
            value
            for value in (*arguments, *call.keywords.values())
            if isinstance(value, Tensor) and value.requires_grad
        ]
        torch.autograd.grad(outputs, leaves, [torch.empty_like(output) for output in outputs])


def variants_for(target: Target, widths: Sequence[int], dtypes: Sequence[str], arguments: Namespace) -> list[Variant]:
    """Makes the calls on meta tensors. Each gives its fastest variant, and a general one for all other layouts."""
    with recording(target) as recorder:
        for width, dtype, family in itertools.product(widths, dtypes, arguments.calls or USUAL_FAMILIES):
            for training in [False, *[True] * (arguments.training and family not in ("flashinfer", "quant"))]:
                for example in examples(width, getattr(torch, dtype), arguments, training):
                    for call in FAMILIES[family](example):
                        run_backward_passes(call) if training else call()  # type: ignore[arg-type]
    return list(recorder.fastest | recorder.general)


def run(arguments: Namespace) -> None:
    widths, dtypes = read_config(arguments.config) if arguments.config else ([], [])
    widths, dtypes = sorted({*widths, *arguments.width}), arguments.dtype or dtypes or ["bfloat16"]
    if not widths or widths[0] < 1 or widths[-1] > MAX_WIDTH:
        raise ValueError(f"compile needs --config, or --width with numbers from 1 to {MAX_WIDTH}")
    output, architectures = arguments.output.expanduser(), arguments.arch or ["sm_90"]
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"--output must name a file in a folder that exists, not {output}")
    print(f"Widths {', '.join(map(str, widths))}; {', '.join(dtypes)}; {', '.join(architectures)}")
    variants = [each for name in architectures for each in variants_for(Target.named(name), widths, dtypes, arguments)]
    cubins = on_all_cores(sources.compiled, variants)
    write_bundle(output, cubins, shlex.join(["python", "-m", "cutenorm", *sys.argv[1:]]))
    print(f"Wrote {len(cubins)} kernels to {output}. Set CUTENORM_BUNDLE to its path.")
