"""torch.ops.cutenorm.<name> for the public functions. A released schema may only gain arguments that have defaults."""

from ..ops.library import define_composite
from ..ops.transpose import transpose
from . import norms
from .groups import group_norm
from .rope import qk_norm_rope, qk_norm_rope_in_place

KEYWORDS = (
    "float weight_offset=0.0, ScalarType? round_to=None, ScalarType? out_dtype=None, int dim=-1, Tensor? gate=None, "
    'str gate_activation="silu", bool gate_first=False'
)
RMS = f"Tensor? weight=None, float eps=1e-06, *, Tensor? bias=None, {KEYWORDS}"
LAYER = f"Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *, {KEYWORDS}"
ACTIVATION = "str? activation=None"
ADD = f"ScalarType? residual_dtype=None, {ACTIVATION}, Tensor? x_scale=None, float dropout_p=0.0"
SIGNATURES = {
    "rmsnorm": f"(Tensor x, {RMS}, {ACTIVATION}) -> Tensor",
    "layernorm": f"(Tensor x, {LAYER}, {ACTIVATION}) -> Tensor",
    "add_rmsnorm": f"(Tensor x, Tensor? residual, {RMS}, {ADD}) -> (Tensor, Tensor)",
    "add_layernorm": f"(Tensor x, Tensor? residual, {LAYER}, {ADD}) -> (Tensor, Tensor)",
    "native_layer_norm": (
        "(Tensor x, SymInt[] normalized_shape, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)"
    ),
}

for name, signature in SIGNATURES.items():
    define_composite(name, signature, getattr(norms, name))
define_composite("transpose", "(Tensor x) -> Tensor", transpose)
define_composite(
    "group_norm",
    "(Tensor x, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *, "
    f"{ACTIVATION}, Tensor? pre_bias=None, float weight_offset=0.0, ScalarType? out_dtype=None) -> Tensor",
    group_norm,
)
# A schema cannot make a write depend on an argument, so the op that works in place has a name of its own.
ROPE = (
    "Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, float eps=1e-06, *, Tensor? positions=None, "
    "int? rotary_dim=None, int rotary_offset=0, bool interleaved=False, bool across_heads=False, bool center=False, "
    "float weight_offset=0.0, ScalarType? round_to=None"
)
define_composite("qk_norm_rope", f"(Tensor q, Tensor k, {ROPE}) -> (Tensor, Tensor)", qk_norm_rope)
define_composite("qk_norm_rope_", f"(Tensor(a!) q, Tensor(b!) k, {ROPE}) -> ()", qk_norm_rope_in_place)
