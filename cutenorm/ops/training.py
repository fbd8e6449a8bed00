"""What autograd needs of a formula: a forward with statistics, what to save, and the backward passes."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from ..formula.definition import Formula
from ..formula.gradient import Wanted, derive
from ..formula.graph import Broadcast
from ..formula.text import to_text
from .checks import is_one
from .evaluation import WHERE_IT_PAYS, Evaluation, evaluation


def picker(indices: Sequence[int]) -> Callable[[Any], Sequence[Any]]:
    """Works as `itemgetter` does, but gives a sequence for one index or none too."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


class GradientCall(NamedTuple):
    operation: Evaluation | None
    pick_operands: Callable[[Any], Sequence[Tensor]]  # It picks from the saved tensors and the incoming gradients.
    # From those, then the operation's outputs, then None: nothing for the first argument, and each operand's gradient.
    pick_gradients: Callable[[Any], Sequence[Tensor | None]]


def refuse_table_gradients(formula: Formula, needed: Sequence[bool]) -> None:
    for each, flag in zip(formula.operands, needed, strict=True):
        if flag and each.broadcast is Broadcast.TABLE:
            raise ValueError(f"{each.name} requires a gradient, and a rotation's table gets none; detach it")


class Training:
    def __init__(self, operation: Evaluation, wanted: Wanted) -> None:
        self.derivation, self.request = derive(operation.formula, wanted), operation.request
        self.forward = self.operation_for(self.derivation.forward, self.request.dependent_launch)
        self.pick_saved = picker(self.derivation.saved)
        # Autograd sees the caller's outputs and any rows that are saved for it. The others are statistics.
        self.returned, self.outputs = len(operation.formula.outputs), len(self.derivation.formula.outputs)
        self.constants = [index for index, flag in enumerate(self.derivation.differentiable) if not flag]
        self.passes: dict[Hashable, GradientCall] = {}

    def operation_for(self, formula: Formula, dependent_launch: int = WHERE_IT_PAYS) -> Evaluation:
        return evaluation(dependent_launch, to_text(formula), self.request.numbers)

    def backward(self, incoming: Sequence[Tensor | None], needed: Sequence[bool], recompute: bool) -> GradientCall:
        refuse_table_gradients(self.derivation.formula, needed)
        derived = self.derivation.backward([each is not None for each in incoming], needed, recompute)
        results = [-1 if index is None else index for index in (None, *derived.results)]
        return GradientCall(
            self.operation_for(derived.formula) if derived.formula else None, picker(derived.operands), picker(results)
        )


training_for = lru_cache(maxsize=1024)(Training)


def training_of(operation: Evaluation, tensors: Sequence[Tensor], every_operand: bool = False) -> Training:
    refuse_table_gradients(operation.formula, [tensor.requires_grad for tensor in tensors])
    wanted = [
        None
        if each.broadcast in (Broadcast.TABLE, Broadcast.INDEX) or not (every_operand or tensor.requires_grad)
        else ()
        if each.is_full_size
        else tuple([not is_one(size) for size in tensor.shape])
        for each, tensor in zip(operation.formula.operands, tensors, strict=True)
    ]
    return training_for(operation, tuple(wanted))
