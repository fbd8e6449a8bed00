"""LayerNorm, RMSNorm and GroupNorm at the speed of a copy, in the CuTe DSL, as torch ops."""

import sys

from . import flashinfer, nn, public_ops, released_ops  # noqa: F401  (the last two register torch.ops.cutenorm.*)
from .backend.backend_name import register_backend_name
from .backend.switch import disable, enable, explain
from .channel_groups import group_norm
from .formula.text import FormulaError
from .named_functions import add_layernorm, add_rmsnorm, layernorm, native_layer_norm, rmsnorm
from .ops.matrix_swap import transpose
from .patching.selection import patch, unpatch
from .public_names import publish, restore_former_modules
from .quantising import add_layernorm_quant, add_rmsnorm_quant, layernorm_quant, quantise, rmsnorm_quant
from .rope import qk_norm_rope
from .runtime.bundle import BundleError
from .tracing.errors import FusionError
from .tracing.fused import fuse

__version__ = "0.2.0"

__all__ = [
    "BundleError",
    "FormulaError",
    "FusionError",
    "add_layernorm",
    "add_layernorm_quant",
    "add_rmsnorm",
    "add_rmsnorm_quant",
    "disable",
    "enable",
    "explain",
    "flashinfer",
    "fuse",
    "group_norm",
    "layernorm",
    "layernorm_quant",
    "native_layer_norm",
    "nn",
    "patch",
    "qk_norm_rope",
    "quantise",
    "rmsnorm",
    "rmsnorm_quant",
    "transpose",
    "unpatch",
]

publish(sys.modules[__name__])
restore_former_modules()
register_backend_name()
