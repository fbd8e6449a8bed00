"""The way into the ops: straight to the plan where nothing is watching, and through the dispatcher where it is."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..runtime.plan import execute
from . import batching  # noqa: F401  (registers the vmap rules)
from .autograd import Transpose, differentiable_norm, refuse_gradients
from .checks import check_tensors
from .forward import FORWARD
from .library import NORM_SIGNATURE, NORM_TENSORS, define_composite, norm_into_and_count, ops
from .options import OP_OPTIONS, Options
from .tracing import is_plain_call, needs_autograd, transforms_active
from .transpose import TRANSPOSE


def register_sharding_rules() -> None:
    if "torch.distributed.tensor" in sys.modules:
        importlib.import_module(".sharding", __package__)


def norm(tensors: tuple[Any, ...], options: Options) -> Sequence[Any]:
    """(x, residual, weight, bias, gate, scale) -> (y, sum, mean, rstd, scales), with None for what is absent."""
    if is_plain_call(tensors):
        return differentiable_norm(tensors, options) if needs_autograd(tensors) else execute(FORWARD, options, tensors)
    check_tensors(FORWARD.inputs, tensors)
    if is_dynamo_compiling():
        return ops._norm.default(*tensors, *options[:OP_OPTIONS])
    register_sharding_rules()
    if transforms_active():
        return differentiable_norm(tensors, options)
    return ops._norm_forward.default(*tensors, *options[:OP_OPTIONS])


def norm_into(*arguments: Any) -> None:
    """Takes the arguments of torch.ops.cutenorm._norm_into."""
    tensors = arguments[:8]
    if not is_plain_call(tensors):
        ops._norm_into.default(*arguments)
        return
    if needs_autograd(tensors):
        refuse_gradients(*tensors)
    norm_into_and_count(*arguments)


def transpose(x: Tensor) -> Tensor:
    if is_plain_call((x,)) and not needs_autograd((x,)):
        return execute(TRANSPOSE, None, (x,))[0]
    check_tensors(["x"], [x])
    if is_dynamo_compiling():
        return ops.transpose.default(x)
    register_sharding_rules()
    return Transpose.apply(x) if transforms_active() else ops._transpose_forward.default(x)


# Dynamo records this op and does not look inside, so the choices in `norm` are made when the graph is run.
define_composite(
    "_norm", NORM_SIGNATURE, lambda *all: tuple(norm(all[:NORM_TENSORS], Options.from_op(all[NORM_TENSORS:])))
)
