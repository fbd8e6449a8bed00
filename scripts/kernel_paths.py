"""Small calls that between them take every path through the kernels. sanitize.sh runs them, and CI compiles them."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutenorm
from cutenorm.commands.parallel import on_all_cores
from cutenorm.runtime import sources
from cutenorm.runtime.execution import recording
from cutenorm.spec import Target
from cutenorm.tiling import Variant
from cutenorm.tuning import row_count_samples
from perf.results import current_target, require_gpu

FP32 = torch.float32


def train(norm: Callable[..., Any], *tensors: Tensor, **keywords: Any) -> None:
    leaves = [value.requires_grad_() for value in (*tensors, *keywords.values()) if isinstance(value, Tensor)]
    outputs = norm(*tensors, **keywords)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    for gradient in torch.autograd.grad(outputs, leaves, [output.detach().clone() for output in outputs]):
        gradient.sum()  # initcheck notices here if a part of it was never written


def calls(device: str) -> Iterator[Callable[[], Any]]:
    def new(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, device=device).to(dtype)

    rms, layer, add = (partial(train, norm) for norm in (cutenorm.rmsnorm, cutenorm.layernorm, cutenorm.add_layernorm))
    # Teams within a warp, of half warps, of a few and of many warps, clusters, and streaming; whole vectors and not.
    for rows, width in (
        (70, 3),
        (70, 111),
        (700, 1152),
        (5, 4097),
        (3, 16384),
        (3, 18432),
        (3, 2**16 + 1),
        (3, 2**17),
        (2, 2**18 + 9),
    ):
        yield partial(layer, new(rows, width), new(width, dtype=FP32), new(width, dtype=FP32))
    for width in (128, 4096):
        yield from (partial(rms, new(rows + 3, width), new(width)) for rows in row_count_samples(width))
    yield partial(train, cutenorm.add_rmsnorm, new(1300, 4096), new(1300, 4096), new(4096))  # several waves
    yield partial(rms, new(2, 2**18 + 8, dtype=FP32), new(2**18 + 8))
    yield partial(rms, new(9 * 1024 + 1)[1:].view(9, 1024), new(1025)[1:])
    yield partial(rms, new(9, 512)[:, ::2], new(256))
    yield partial(add, new(9, 777), new(9, 777, dtype=FP32), new(777), new(777))
    yield partial(add, new(9, 5, 128), new(9, 5, 128), new(5, 128), new(9, 1, 128), gate=new(9, 5, 128))
    yield partial(
        rms, new(9, 2048, dtype=torch.float16), new(2048), gate=new(9, 2048), gate_first=True, round_to=torch.float16
    )
    for shape, dtype in (((2, 96, 70), torch.bfloat16), ((2, 771, 49), torch.bfloat16), ((2, 384, 40), FP32)):
        yield partial(layer, new(*shape, dtype=dtype), new(shape[1]), new(shape[1]), dim=1)
    for scale, width, dtype in (
        ("token", 4097, torch.int8),
        ("token", 2**16, torch.float8_e5m2),
        ("block", 384, torch.float8_e4m3fn),
        (0.1, 64, torch.int8),
    ):
        yield partial(cutenorm.rmsnorm_quant, new(3, width), new(width), scale=scale, dtype=dtype)
    yield partial(cutenorm.flashinfer.fused_add_rmsnorm, new(5, 1001), new(5, 1001), new(1001))
    for dtype in (torch.int8, torch.float16, FP32):
        yield from (
            partial(cutenorm.transpose, new(2, height, width, dtype=dtype))
            for height, width in ((160, 144), (167, 131))
        )


def variants_for(target: Target) -> list[Variant]:
    with recording(target) as recorder:
        for call in calls("meta"):
            call()
    return list(recorder.fastest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="only fill the cache, on all cores")
    only_compile = parser.parse_args().compile
    require_gpu()
    if only_compile:
        print(len(on_all_cores(sources.compiled, variants_for(current_target()))), "kernels")
        return
    done = [call() for call in calls("cuda")]
    torch.cuda.synchronize()
    print(len(done), "calls ran")


if __name__ == "__main__":
    main()
