"""DTensor rules: rows are independent, so a norm can be sharded along any axis but the normalised one.

Importing DTensor takes about a second, so this module is loaded only once the program has imported it.
"""

from collections.abc import Sequence
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from .backward import BACKWARD
from .forward import FORWARD
from .library import BACKWARD_TENSORS, NORM_TENSORS, ops
from .options import GradientOptions, Options

Placements = list[Placement | None]
Strategy = tuple[Placements, Placements]


def parameter_placement(parameter: Any, axis: int, rank: int) -> Placement:
    own_axis = axis - (rank - parameter.ndim)
    return Shard(own_axis) if own_axis >= 0 and parameter.shape[own_axis] != 1 else Replicate()


def input_placements(names: Sequence[str], tensors: Sequence[Any], axis: int) -> Placements:
    return [
        parameter_placement(tensor, axis, tensors[0].ndim) if name in ("weight", "bias", "scale") else Shard(axis)
        for name, tensor in zip(names, tensors, strict=False)
        if tensor is not None
    ]


def kept(placements: Sequence[Placement], present: Sequence[object]) -> Placements:
    return [placement if flag else None for placement, flag in zip(placements, present, strict=True)]


def replicated(tensors: Sequence[Any], present: Sequence[object]) -> Strategy:
    return kept([Replicate()] * len(present), present), [Replicate() for tensor in tensors if tensor is not None]


@register_sharding(ops._norm_forward.default)
def forward_strategies(*arguments: Any) -> list[Strategy]:
    tensors, options = arguments[:NORM_TENSORS], Options.from_op(arguments[NORM_TENSORS:])
    has_scales = options.scaling not in (None, "tensor")
    present = [True, tensors[1] is not None, options.statistics and options.center, options.statistics, has_scales]
    strategies = [replicated(tensors, present)]
    for axis in range(tensors[0].ndim - 1):
        outputs = [*[Shard(axis)] * 4, Replicate() if options.scaling == "number" else Shard(axis)]
        strategies.append((kept(outputs, present), input_placements(FORWARD.inputs, tensors, axis)))
    return strategies


@register_sharding(ops._norm_backward.default)
def backward_strategies(*arguments: Any) -> list[Strategy]:
    tensors, options = arguments[:BACKWARD_TENSORS], GradientOptions(*arguments[BACKWARD_TENSORS:])
    rank, weight, present = tensors[0].ndim, tensors[BACKWARD.inputs.index("weight")], options[-5:]
    strategies = [replicated(tensors, present)]
    for axis in range(rank - 1):
        dweight = parameter_placement(weight, axis, rank) if options.dweight else Replicate()
        dbias = Shard(axis) if options.bias_axes >> (rank - 2 - axis) & 1 else Partial()
        outputs = [Shard(axis), Shard(axis), dweight if dweight.is_shard() else Partial(), dbias, Shard(axis)]
        strategies.append((kept(outputs, present), input_placements(BACKWARD.inputs, tensors, axis)))
    return strategies


@register_sharding(ops._transpose_forward.default)
def transpose_strategies(x: Any) -> list[Strategy]:
    moved = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    sharded: list[Strategy] = [([Shard(new)], [Shard(old)]) for old, new in enumerate(moved)]
    return [([Replicate()], [Replicate()]), *sharded]
