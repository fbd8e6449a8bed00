"""Small calls that between them take every path through the kernels. sanitize.sh runs them, and CI interprets them.

To check another build of the DSL on a GPU host that lacks it, write a bundle with `--bundle`, and run this there with
CUTENORM_BUNDLE set.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cutenorm
from cutenorm.commands.parallel import on_all_cores
from cutenorm.cubins import sources
from cutenorm.cubins.bundle import write_bundle
from cutenorm.planning.execution import recording
from cutenorm.specs.target import Target
from cutenorm.specs.tiling import Variant
from cutenorm.tuning import row_count_samples
from perf.blocks import TABLES
from perf.model_blocks import ModelBlock
from perf.results import current_target, require_gpu

New = Callable[..., Tensor]  # makes a random tensor from its sizes and a dtype
Paths = dict[str, Callable[[], Any]]
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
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


def rotations(new: New) -> Paths:
    """Partners in one thread, in one warp and in another; parts of a head; and positions outside the table."""

    def trained(tokens: int, head: int, size: int, **options: Any) -> Any:
        width = head * 8 if options.get("across_heads") else head
        norm = partial(cutenorm.qk_norm_rope, cos=new(tokens, size), sin=new(tokens, size), **options)
        return train(norm, new(tokens, 8, head), new(tokens, 8, head), new(width), new(width))

    def looked_up() -> Any:
        q, k, table = new(6, 4, 64), new(6, 2, 64), new(4, 32)
        positions = torch.tensor([0, 3, -1, 4, 2**40, 1]).to(q.device)
        return cutenorm.qk_norm_rope(q, k, new(64), None, table, table, positions=positions, inplace=True)

    return {
        "rope in a warp": partial(trained, 700, 128, 128),
        "rope in a thread": partial(trained, 5, 96, 24, interleaved=True, rotary_dim=48, rotary_offset=48, center=True),
        "rope in a block": partial(trained, 5, 66, 66, across_heads=True),
        "rope in place, by position": looked_up,
    }


def group_norms(new: New) -> Paths:
    def trained(shape: tuple[int, ...], groups: int, channels_last: bool) -> Any:
        x = new(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if channels_last else new(*shape)
        parameters = {"weight": new(shape[1]), "bias": new(shape[1]), "pre_bias": new(*shape[:2])}
        return train(partial(cutenorm.group_norm, num_groups=groups, activation="silu"), x, **parameters)

    return {
        "groups of odd size": partial(trained, (2, 30, 7, 9), 3, False),
        "groups of one pixel": partial(trained, (37, 64, 1, 1), 2, False),
        "groups of few pixels": partial(trained, (77, 24, 3, 3), 2, False),
        "groups of few pixels, channels last": partial(trained, (5, 640, 2, 2), 2, True),
        "groups with edges": partial(trained, (2, 24, 13, 15), 3, False),
        "groups with short vectors": partial(trained, (2, 24, 14, 14), 3, False),
        "groups in a cluster": partial(trained, (2, 80, 32, 32), 2, False),
        "groups, channels last": partial(trained, (1, 40, 48, 40), 4, True),
        "groups in two passes": partial(trained, (1, 4, 400, 400), 1, False),
        "groups with many states": partial(trained, (1, 128, 131, 127), 64, True),
    }


def quantised(new: New) -> Paths:
    """Packed codes in vectors and one by one; swizzled tiles with padding on both sides; and two layouts at once."""

    def normalised(width: int, scale: Any, dtype: torch.dtype) -> Any:
        return cutenorm.rmsnorm_quant(new(3, width), new(width), scale=scale, dtype=dtype)

    def two_layouts() -> Any:
        tensors = new(40, 1024), new(40, 1024), new(1024), new(40, 513).to(torch.uint8)[:, 1:]
        return cutenorm.flashinfer.add_rmsnorm_fp4quant(*tensors, output_both_sf_layouts=True)

    return {
        "quantised, token, int8": partial(normalised, 4097, "token", torch.int8),
        "quantised, token, float8_e5m2": partial(normalised, 2**16, "token", torch.float8_e5m2),
        "quantised, block": partial(normalised, 384, "block", torch.float8_e4m3fn),
        "quantised, static": partial(normalised, 64, 0.1, torch.int8),
        "nvfp4, swizzled": lambda: cutenorm.quantise(new(130, 96), scale="nvfp4", swizzled=True, global_scale=3.0),
        "mxfp4": lambda: cutenorm.quantise(new(5, 2048, dtype=FP32), scale="mxfp4"),
        "mxfp8, swizzled": lambda: cutenorm.quantise(new(3, 2**16), scale="mxfp8", swizzled=True),
        "bounded blocks": lambda: cutenorm.quantise(new(7, 192), scale="block", block_size=64, scale_ub=1.5),
        "nvfp4 in two layouts": two_layouts,
    }


def widths(new: New) -> Paths:
    """Rows in part of a warp, in a few and in many warps, in a cluster, and read again; whole vectors and not."""

    def layer(rows: int, width: int) -> Any:
        return train(cutenorm.layernorm, new(rows, width), new(width, dtype=FP32), new(width, dtype=FP32))

    def rms(rows: int, width: int, dtype: torch.dtype = BF16) -> Any:
        return train(cutenorm.rmsnorm, new(rows, width, dtype=dtype), new(width))

    shapes = [(70, 3), (70, 111), (700, 1152), (5, 4097), (3, 16384), (3, 18432), (3, 2**16 + 1), (3, 2**17)]
    found: Paths = {f"layer {width}": partial(layer, rows, width) for rows, width in (*shapes, (2, 2**18 + 9))}
    for width in (128, 4096):
        for count, rows in zip(("few", "many"), row_count_samples(width), strict=True):
            found[f"rms, {count} rows of {width}"] = partial(rms, rows + 3, width)
    return found | {"rms, streamed": partial(rms, 2, 2**18 + 8, FP32)}


def layouts(new: New) -> Paths:
    def channels(shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        return train(cutenorm.layernorm, new(*shape, dtype=dtype), new(shape[1]), new(shape[1]), dim=1)

    def transposed(height: int, width: int, dtype: torch.dtype) -> Any:
        return cutenorm.transpose(new(2, height, width, dtype=dtype))

    found: Paths = {
        "misaligned": lambda: train(cutenorm.rmsnorm, new(9 * 1024 + 1)[1:].view(9, 1024), new(1025)[1:]),
        "every other column": lambda: train(cutenorm.rmsnorm, new(9, 512)[:, ::2], new(256)),
        "channels": partial(channels, (2, 96, 70), BF16),
        "channels, odd": partial(channels, (2, 771, 49), BF16),
        "channels, float32": partial(channels, (2, 384, 40), FP32),
        "through a transposed copy": lambda: train(cutenorm.rmsnorm, new(8192, 24), new(8192), dim=0),
        "in place": lambda: in_place(new(5, 1001), new(5, 1001), new(1001)),
    }
    for dtype, (height, width) in product((torch.int8, FP16, FP32), ((160, 144), (167, 131))):
        found[f"transpose {height}x{width}, {dtype}"] = partial(transposed, height, width, dtype)
    return found


def neighbours(new: New) -> Paths:
    add = partial(train, cutenorm.add_layernorm)

    def chained(rows: int, width: int) -> Any:
        """It has sums along rows and over them, of columns and of single numbers."""
        streams = new(2, rows, width), new(2, rows, width)
        return train(two_norms, *streams, new(width), new(2, rows, 1), new(2, 1, 1, dtype=FP32))

    return {
        "add, in several waves": lambda: train(cutenorm.add_rmsnorm, new(1300, 4096), new(1300, 4096), new(4096)),
        "add, mixed dtypes": lambda: add(new(9, 777), new(9, 777, dtype=FP32), new(777), new(777)),
        "add, broadcast": lambda: add(new(9, 5, 128), new(9, 5, 128), new(5, 128), new(9, 1, 128), gate=new(9, 5, 128)),
        "add, scaled, with GELU": lambda: add(new(9, 264), new(9, 264), new(264), x_scale=new(264), activation="gelu"),
        "gate first": lambda: train(
            cutenorm.rmsnorm, new(9, 2048, dtype=FP16), new(2048), gate=new(9, 2048), gate_first=True, round_to=FP16
        ),
        "two norms": partial(chained, 40, 256),
        "two wide norms": partial(chained, 3, 16392),
        "parameters for each row": lambda: train(cutenorm.layernorm, new(7, 512), new(7, 512), new(7, 512)),
    }


def windows(new: New) -> Paths:
    """Results that are joined or padded, inputs that are slices, rows that an index picks, and masks."""

    def block(op: str, *shape: int) -> Any:
        case = ModelBlock(op, shape)
        shapes = {name: each.shape for name, each in case.arguments("meta").items()}
        given = {name: new(*shape) for name, shape in shapes.items()}
        given |= {name: (new(*shapes[name]) * 4).long() for name in shapes if name == "index"}
        leaves = [
            each.requires_grad_() for name, each in given.items() if name not in (*TABLES, "gates", "scales", "shifts")
        ]
        outputs = cutenorm.fuse(case.function)(*given.values())
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return *outputs, *torch.autograd.grad(outputs, leaves, [new(*each.shape) for each in outputs])

    def padded_groups(dtype: torch.dtype) -> Any:
        """torch's GroupNorm rounds its statistics on a GPU, unless its input is fp32."""
        function = cutenorm.fuse(lambda x: F.pad(F.group_norm(x.float(), 2).to(dtype), (1, 2, 1, 0), mode="replicate"))
        return function(new(2, 4, 21, 40, dtype=dtype))

    return {
        "joined and split tokens": partial(block, "split_tokens", 2, 19, 264),
        "a cache and zeros round frames": partial(block, "cached_pad", 1, 24, 2, 3, 8),
        "four streams": partial(block, "hyper_connection", 2, 5, 4, 520),
        "picked rows": partial(block, "indexed", 2, 19, 264),
        "chosen rows": partial(block, "chosen", 2, 19, 72),
        **{f"padded groups, {dtype}": partial(padded_groups, dtype) for dtype in (BF16, FP32)},
    }


def paths(device: str) -> Paths:
    """Returns the calls by name. Their inputs depend only on the order in which the calls are made."""
    generator = torch.Generator().manual_seed(0)

    def new(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype).to(device)

    families = (widths, layouts, neighbours, rotations, group_norms, quantised, windows)
    return {name: call for family in families for name, call in family(new).items()}


def variants_for(target: Target) -> list[Variant]:
    with recording(target) as recorder:
        for call in paths("meta").values():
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
    on_cpu = paths("cpu")
    distances = {name: difference(call(), on_cpu[name]()) for name, call in paths("cuda").items()}
    worst = max(distances, key=distances.__getitem__)
    print(f"{len(distances)} calls differ from the CPU implementation by at most {distances[worst]:.1e} ({worst})")
    raise SystemExit(distances[worst] > MOST_DIFFERENCE)


if __name__ == "__main__":
    main()
