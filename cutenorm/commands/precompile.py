"""Builds a bundle that serves the named calls at any row count, strides and alignment.

Calls: plain (both norms, with and without weight, bias and residual; the torch.nn drop-ins), llama and gemma (their
rounding and their weight offset), flashinfer, quant (every scaling), gated, adaln, transpose.
"""

import itertools
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..runtime import sources
from ..runtime.bundle import Bundle, write_bundle
from ..runtime.execution import recording
from ..spec import MAX_WIDTH, Target
from ..tiling import Variant
from ..tuning import row_count_samples
from .call_families import FAMILIES, FP32, USUAL_FAMILIES, Example
from .model_config import read_config
from .parallel import on_all_cores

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
    print(f"It needs a driver for CUDA {Bundle(output).cuda_major} or newer.")
