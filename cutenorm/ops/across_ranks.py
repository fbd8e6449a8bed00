"""A call whose rows are shared out among the ranks of a process group: its checks, its autograd, and its op."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from ..planning.execution import check_memory
from ..planning.overlap import overlap_guards
from .calls import Describe, call, gradients, operand_count, operation_of, refuse_gradients, remember
from .direct_path import PLAIN_TYPES, is_dtensor, needs_autograd
from .evaluation import Evaluation
from .library import REQUEST, define_composite, ops, prepare_for_tracing
from .rank_keys import key_graph_by_rank
from .staged import operation_of_stage, run_stages
from .trainings import training_of

Group = Any  # It is a torch.distributed.ProcessGroup, a name that a build with no distributed support lacks.


def listed(group: Group | None) -> list[Group]:
    return [] if group is None else [group]


def call_across(
    groups: Sequence[Group], describe: Describe, options: Hashable, given: Sequence[Any]
) -> Sequence[Tensor]:
    """Works as `call` does, on this rank's shard of rows that are shared out along each of these process groups."""
    for group in groups:
        if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(f"group must be a process group that holds this rank, not {type(group).__name__}")
    if groups and any(is_dtensor(each) for each in given):
        raise TypeError("group is for plain tensors. A DTensor's placements already say how it is sharded.")
    if not (names := [group.group_name for group in groups if group.size() > 1]):
        return call(describe, options, given)
    return call_named(names, describe, options, given)


def call_named(names: Sequence[str], describe: Describe, options: Hashable, given: Sequence[Any]) -> Sequence[Tensor]:
    request, tensors = describe(options, given), [each for each in given if each is not None]
    if not is_dynamo_compiling():
        return evaluate_across(tensors, names, *request)
    key_graph_by_rank(names)
    count = operand_count(request.formula)
    outputs = ops._call_across.default(tensors[:count], names, *request[:2], [*request.numbers])
    return [target.copy_(each) for target, each in zip(tensors[count:], outputs, strict=False)] or outputs


def check_call(operation: Evaluation, tensors: Sequence[Tensor]) -> None:
    """Raises now whatever a launch would raise, since a rank that fails later leaves the others waiting."""
    inputs = len(operation.input_names)
    operation.check_devices(tensors)
    for part in operation.formula.parts:  # One of them may be empty where the other is not.
        destinations = [inputs + index for index in part.outputs if len(tensors) > inputs]
        operation_of_stage(operation, part.formula).checked([tensors[at] for at in (*part.operands, *destinations)])
    if len(tensors) > inputs:
        refuse_gradients(operation, tensors)
    if PLAIN_TYPES.issuperset(map(type, tensors)) and not tensors[0].is_meta:
        check_memory(operation, tensors)
        for guard in overlap_guards(operation, tensors):
            guard.check(tensors)


class NormAcrossRanks(Function):
    @staticmethod
    def forward(ctx: Any, setting: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        training, ctx.names = setting
        outputs = run_stages(training.forward, operands, ctx.names)
        remember(ctx, training, operands, outputs)
        ctx.mark_non_differentiable(*[outputs[index] for index in training.constants])
        return tuple(outputs[: training.outputs])

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> Any:
        return gradients(ctx, *incoming, run=partial(call_named, ctx.names))


def evaluate_across(tensors: Sequence[Tensor], names: Sequence[str], *request: Any) -> list[Tensor]:
    operation = operation_of(*request)
    if torch.compiler.is_compiling():
        prepare_for_tracing()
    check_call(operation, tensors)
    if len(tensors) > len(operation.input_names) or not needs_autograd(tensors):
        return run_stages(operation, tensors, names)
    training = training_of(operation, tensors)
    return list(NormAcrossRanks.apply((training, names), *tensors)[: training.returned])


# A compiler traces through this op, and so sees the launches and the collectives.
define_composite("_call_across", f"(Tensor[] operands, str[] groups, {REQUEST}) -> Tensor[]", evaluate_across)
