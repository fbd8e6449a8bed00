"""Watches a module's forward on the CPU, and stops it at the first op that no norm needs.

Probe inputs cannot reveal a clamp that they never reach or a branch that they never take. The list of allowed ops
can, and it also keeps a probe from drawing random numbers or starting a collective.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..torch_private import DispatchMode, autocast_knows, tree_flatten, tree_map_only

ROOTS = {"sqrt", "rsqrt", "std", "linalg_vector_norm", "native_layer_norm", "_fused_rms_norm"}
ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "addcmul", "reciprocal", "pow", "silu", "sigmoid"}
REDUCTIONS = {"mean", "sum", "var", "var_mean"}
COPIES = {"_to_copy", "copy", "clone", "_unsafe_view", "ones_like", "zeros_like", "empty_like", "ones", "zeros"}
ALLOWED = ROOTS | ARITHMETIC | REDUCTIONS | COPIES


class Mismatch(Exception):
    """The module is not a norm that cutenorm has. The message says why."""


class Observer(DispatchMode):
    """Run it under inference_mode, where composite ops arrive whole, as they do at autocast."""

    def __init__(self, autocast: str | None) -> None:
        super().__init__()
        self.autocast = autocast
        self.numbers: list[float] = []  # one of them is eps
        self.results: list[Tensor] = []  # of every op that may round

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removesuffix("_")
        # Of the ops that a norm uses, all that autocast knows run in fp32, apart from addcmul.
        if self.autocast and name != "addcmul" and autocast_knows(func.name(), self.autocast):
            args = tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, args)
        with self:
            result = func.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if func.namespace != "aten" or not (name in ALLOWED or func.is_view):
            raise Mismatch(f"it calls {func.overloadpacket}")
        result = func(*args, **kwargs)
        self.numbers += [value for value in tree_flatten((args, kwargs))[0] if isinstance(value, float)]
        if not func.is_view:
            self.results.append(tree_flatten(result)[0][0].clone())
        return result
