"""What autograd needs of a formula: a forward with statistics, what to save, and the backward passes."""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from ..formula.analysis import picks
from ..formula.definition import Formula
from ..formula.dtypes import FLOATS
from ..formula.gradient import derive
from ..formula.graph import Broadcast, Node
from ..formula.text import to_text
from .evaluation import WHERE_IT_PAYS, Evaluation
from .operations import evaluation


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


class InputKind(NamedTuple):
    requires_grad: bool
    is_transformed: bool  # Under torch.func, an outer transform may want its gradient all the same.
    sizes: tuple[int, ...]  # Each size above 1 is given as 2.

    @property
    def trains(self) -> bool:
        return self.requires_grad or self.is_transformed


def spans_of(each: Node, sizes: Sequence[int]) -> tuple[bool, ...] | None:
    """Returns an operand's entry in `Wanted`, if its gradient is asked for."""
    if each.broadcast is Broadcast.TABLE or each.dtype not in FLOATS:
        return None
    return () if each.is_full_size else tuple(size != 1 for size in sizes)


def refuse_table_gradients(formula: Formula, needed: Sequence[bool]) -> None:
    picked = {each.inputs[0] for each in picks(formula)}
    for each, flag in zip(formula.operands, needed, strict=True):
        if flag and each.broadcast is Broadcast.TABLE and each not in picked:
            raise ValueError(f"{each.name} requires a gradient, and a rotation's table gets none; detach it")


class Training:
    def __init__(self, operation: Evaluation, kinds: Sequence[InputKind]) -> None:
        refuse_table_gradients(operation.formula, [kind.requires_grad for kind in kinds])
        pairs = zip(operation.formula.operands, kinds, strict=True)
        wanted = tuple(spans_of(each, kind.sizes) if kind.trains else None for each, kind in pairs)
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
