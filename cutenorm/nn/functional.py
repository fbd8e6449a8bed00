"""torch.nn.functional's norms, with their signatures, defaults, output dtypes and strides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..functional import norm_over
from ..ops.options import Options

__all__ = ["layer_norm", "rms_norm"]

# Which of them autocast runs in fp32 depends on the torch version.
AUTOCAST_TO_FP32 = {
    (name, device): torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", f"Autocast{device.upper()}")
    for name in ("rms_norm", "layer_norm")
    for device in ("cuda", "cpu")
}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def autocast_dtype(name: str, input: Tensor) -> torch.dtype | None:
    if not isinstance(input, Tensor) or input.dtype == torch.float64:
        return None
    device = "cuda" if input.is_cuda else "cpu"
    return torch.float32 if AUTOCAST_TO_FP32[name, device] and torch.is_autocast_enabled(device) else None


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """y = x / sqrt(mean(x^2) + eps) * weight. `eps` defaults to the epsilon of the dtype that is computed in."""
    is_tensor = isinstance(input, Tensor)
    if eps is None:
        eps = 2.0**-52 if is_tensor and input.dtype == torch.float64 else 2.0**-23
    channels_last = (
        is_tensor and input.dim() in CHANNELS_LAST and input.is_contiguous(memory_format=CHANNELS_LAST[input.dim()])
    )
    options = Options(False, eps, out_dtype=autocast_dtype("rms_norm", input))
    return norm_over(normalized_shape, input, weight, None, options, keep_strides=channels_last)[0]


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """y = (x - mean(x)) / sqrt(var(x) + eps) * weight + bias."""
    options = Options(True, eps, out_dtype=autocast_dtype("layer_norm", input))
    return norm_over(normalized_shape, input, weight, bias, options)[0]
