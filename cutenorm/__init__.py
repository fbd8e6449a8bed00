"""LayerNorm, RMSNorm and GroupNorm at the speed of a copy, in the CuTe DSL, as torch ops."""

import sys

from . import flashinfer, nn
from .api import public_ops, released_ops  # noqa: F401  (They register torch.ops.cutenorm.*)
from .api.groups import group_norm
from .api.norms import add_layernorm, add_rmsnorm, layernorm, native_layer_norm, rmsnorm
from .api.public_names import publish, restore_former_modules
from .api.quantising import add_layernorm_quant, add_rmsnorm_quant, layernorm_quant, quantise, rmsnorm_quant
from .api.rope import qk_norm_rope
from .backend.backend_name import register_backend_name
from .backend.switch import disable, enable, explain
from .cubins.bundle import BundleError
from .formula.text import FormulaError
from .ops.transpose import transpose
from .patching.selection import patch, unpatch
from .tracing.errors import FusionError
from .tracing.fused import fuse

__version__ = "0.3.0"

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
