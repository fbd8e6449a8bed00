"""Small calls that between them take every path through the kernels. sanitize.sh runs them, and CI compiles them.

To check another build of the DSL on a GPU host that lacks it, write a bundle with `--bundle`, and run this there with
CUTENORM_BUNDLE set.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cutenorm
from cutenorm.commands.parallel import on_all_cores
from cutenorm.runtime import sources
from cutenorm.runtime.bundle import write_bundle
from cutenorm.runtime.execution import recording
from cutenorm.spec import Target
from cutenorm.tiling import Variant
from cutenorm.tuning import row_count_samples
from perf.results import current_target, require_gpu

FP32 = torch.float32
MOST_DIFFERENCE = 2**-8  # half a step of bf16, although few elements differ at all


def train(norm: Callable[..., Any], *tensors: Tensor, **keywords: Any) -> tuple[Tensor, ...]:
    leaves = [value.requires_grad_() for value in (*tensors, *keywords.values()) if isinstance(value, Tensor)]
    outputs = norm(*tensors, **keywords)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    # The first input, turned round, stands for the incoming gradients: it is the same on every device.
    return *outputs, *torch.autograd.grad(
        outputs, leaves, [leaves[0].detach().flip(-1).to(each.dtype) for each in outputs]
    )


@cutenorm.fuse
def two_norms(x: Tensor, residual: Tensor, weight: Tensor, row_scale: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    total = residual + row_scale * F.rms_norm(x, x.shape[-1:], weight)
    return F.gelu(F.layer_norm(total, x.shape[-1:]) * gain), total


def in_place(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    cutenorm.flashinfer.fused_add_rmsnorm(x, residual, weight)
    return x, residual


def rotations(new: Callable[..., Tensor]) -> Iterator[Callable[[], Any]]:
    """Partners in one thread, in one warp and in another; parts of a head; and positions outside the table."""
    for tokens, head, size, options in (
        (700, 128, 128, dict[str, Any]()),
        (5, 96, 24, {"interleaved": True, "rotary_dim": 48, "rotary_offset": 48, "center": True}),
        (5, 66, 66, {"across_heads": True}),
    ):
        shape = head * 8 if options.get("across_heads") else head
        norm = partial(cutenorm.qk_norm_rope, cos=new(tokens, size), sin=new(tokens, size), **options)
        yield partial(train, norm, new(tokens, 8, head), new(tokens, 8, head), new(shape), new(shape))
    q, k, table = new(6, 4, 64), new(6, 2, 64), new(4, 32)
    positions = torch.tensor([0, 3, -1, 4, 2**40, 1]).to(q.device)
    yield partial(cutenorm.qk_norm_rope, q, k, new(64), None, table, table, positions=positions, inplace=True)


def group_norms(new: Callable[..., Tensor]) -> Iterator[Callable[[], Any]]:
    """In a block, in a cluster and in two passes; with pixels that no vector divides; and with many states to merge."""
    for shape, groups, channels_last in (
        ((2, 30, 7, 9), 3, False),
        ((2, 80, 32, 32), 2, False),
        ((1, 40, 48, 40), 4, True),
        ((1, 4, 400, 400), 1, False),
        ((1, 128, 131, 90), 64, True),
    ):
        x = new(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if channels_last else new(*shape)
        parameters = {"weight": new(shape[1]), "bias": new(shape[1]), "pre_bias": new(*shape[:2])}
        yield partial(train, partial(cutenorm.group_norm, num_groups=groups, activation="silu"), x, **parameters)


def block_scales(new: Callable[..., Tensor]) -> Iterator[Callable[[], Any]]:
    """Packed codes in vectors and one by one; swizzled tiles with padding on both sides; and two layouts at once."""
    yield partial(cutenorm.quantise, new(130, 96), scale="nvfp4", swizzled=True, global_scale=3.0)
    yield partial(cutenorm.quantise, new(5, 2048, dtype=FP32), scale="mxfp4")
    yield partial(cutenorm.quantise, new(3, 2**16), scale="mxfp8", swizzled=True)
    yield partial(cutenorm.quantise, new(7, 192), scale="block", block_size=64, scale_ub=1.5)
    codes = new(40, 513).to(torch.uint8)[:, 1:]
    tensors = new(40, 1024), new(40, 1024), new(1024), codes
    yield partial(cutenorm.flashinfer.add_rmsnorm_fp4quant, *tensors, output_both_sf_layouts=True)


def calls(device: str) -> Iterator[Callable[[], Any]]:
    generator = torch.Generator().manual_seed(0)

    def new(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype).to(device)

    rms, layer, add = (partial(train, norm) for norm in (cutenorm.rmsnorm, cutenorm.layernorm, cutenorm.add_layernorm))
    # Rows in part of a warp, in a few and in many warps, in a cluster, and streamed; whole vectors and not.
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
    yield partial(in_place, new(5, 1001), new(5, 1001), new(1001))
    for rows, width in ((40, 256), (3, 16392)):  # sums along rows and over them, of columns and of single numbers
        rows_like = [new(2, rows, width) for _ in range(2)]
        yield partial(train, two_norms, *rows_like, new(width), new(2, rows, 1), new(2, 1, 1, dtype=FP32))
    yield partial(add, new(9, 264), new(9, 264), new(264), x_scale=new(264), activation="gelu")
    yield partial(layer, new(7, 512), new(7, 512), new(7, 512))  # parameters for each row, whose gradients need no sum
    yield partial(rms, new(8192, 24), new(8192), dim=0)  # through a transposed copy
    yield from rotations(new)
    yield from group_norms(new)
    yield from block_scales(new)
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


def numbers(tensor: Tensor) -> Tensor:
    """torch cannot convert packed codes, so their bytes stand for them."""
    return (tensor.view(torch.uint8) if tensor.dtype == torch.float4_e2m1fn_x2 else tensor).cpu().float()


def difference(ours: Any, theirs: Any) -> float:
    """The largest relative distance between two calls' results. It lets initcheck see unwritten parts too."""
    pairs = zip(*([each] if isinstance(each, Tensor) else each for each in (ours, theirs)), strict=True)
    distances = [(numbers(own) - numbers(other)).norm() / numbers(other).norm() for own, other in pairs]
    return torch.stack(distances).nan_to_num(torch.inf).max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="only fill the cache, on all cores")
    parser.add_argument("--bundle", type=Path, help="only write these kernels for sm_90 to this file; needs no GPU")
    arguments = parser.parse_args()
    if arguments.bundle:
        cubins = on_all_cores(sources.compiled, variants_for(Target.named("sm_90")))
        write_bundle(arguments.bundle, cubins, "python -m scripts.kernel_paths --bundle")
        return
    require_gpu()
    if arguments.compile:
        print(len(on_all_cores(sources.compiled, variants_for(current_target()))), "kernels")
        return
    distances = [difference(ours(), theirs()) for ours, theirs in zip(calls("cuda"), calls("cpu"), strict=True)]
    worst = f"{max(distances):.1e}, in call {distances.index(max(distances))}"
    print(f"{len(distances)} calls ran, and differ from the CPU implementation by at most {worst}")
    raise SystemExit(max(distances) > MOST_DIFFERENCE)


if __name__ == "__main__":
    main()
