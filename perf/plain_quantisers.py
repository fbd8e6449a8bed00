"""RMSNorm with dynamic scales in plain torch, for Inductor to compile."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .cases import EPS

FP8 = torch.float8_e4m3fn
LARGEST_FP8, LARGEST_FP4 = 448.0, 6.0
BLOCK_SIZES = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16}


def packed_fp4(values: Tensor) -> Tensor:
    """The codes lie 0.5 apart up to 2, then 1 apart up to 4, and then 2."""
    size = values.abs().clamp(max=LARGEST_FP4)
    codes = torch.where(size < 2, (2 * size).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4))
    low, high = torch.where(values < 0, codes + 8, codes).to(torch.uint8).unflatten(-1, (-1, 2)).unbind(-1)
    return low + 16 * high


def scales_of(peaks: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Returns the scales as fp32, and as they are stored."""
    exact = peaks / (LARGEST_FP4 if kind.endswith("fp4") else LARGEST_FP8)
    if kind == "nvfp4":
        return (rounded := exact.to(FP8)).float(), rounded.view(torch.uint8)
    if kind.startswith("mx"):
        exponents = (exact.view(torch.int32) + 0x7FFFFF) >> 23
        return (exponents << 23).view(torch.float32), exponents.to(torch.uint8)
    return exact, exact


def rmsnorm_quant(
    x: Tensor, weight: Tensor, scale: str = "token", block_size: int = 0, swizzled: bool = False, scale_ub: float = 0.0
) -> tuple[Tensor, Tensor]:
    y = F.rms_norm(x.float(), weight.shape, weight.float(), EPS)
    blocks = y.unflatten(-1, (-1, block_size or BLOCK_SIZES.get(scale, len(weight))))
    peaks = blocks.abs().amax(-1)
    scales, stored = scales_of(peaks.clamp(max=scale_ub) if scale_ub else peaks, scale)
    values = (blocks / scales[..., None]).flatten(1)
    if swizzled:
        stored = stored.view(len(x) // 128, 4, 32, -1, 4).transpose(1, 3).flatten()
    return packed_fp4(values) if scale.endswith("fp4") else values.clamp(-LARGEST_FP8, LARGEST_FP8).to(FP8), stored
