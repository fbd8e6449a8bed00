"""LayerNorm and RMSNorm at the speed of a copy, in the CuTe DSL, as torch ops."""

from . import flashinfer, nn, public_ops  # noqa: F401  (public_ops registers torch.ops.cutenorm.*)
from .functional import (
    add_layernorm,
    add_layernorm_quant,
    add_rmsnorm,
    add_rmsnorm_quant,
    layernorm,
    layernorm_quant,
    native_layer_norm,
    rmsnorm,
    rmsnorm_quant,
    transpose,
)
from .integrations.backend_name import register_backend_name
from .integrations.patching import patch, unpatch
from .runtime.bundle import BundleError

__version__ = "0.1.0"

__all__ = [
    "BundleError",
    "add_layernorm",
    "add_layernorm_quant",
    "add_rmsnorm",
    "add_rmsnorm_quant",
    "flashinfer",
    "layernorm",
    "layernorm_quant",
    "native_layer_norm",
    "nn",
    "patch",
    "rmsnorm",
    "rmsnorm_quant",
    "transpose",
    "unpatch",
]

register_backend_name()
