"""Finds the one `Training` of an operation on some kinds of tensor."""

from collections.abc import Sequence
from functools import lru_cache

from torch import Tensor

from ..formula.analysis import picks
from .checks import is_one
from .evaluation import Evaluation
from .training import InputKind, Training
from .windowed_training import WindowedTraining


@lru_cache(maxsize=1024)
def training_for(operation: Evaluation, kinds: tuple[InputKind, ...]) -> Training:
    is_plain = not (operation.formula.windows or picks(operation.formula))
    return (Training if is_plain else WindowedTraining)(operation, kinds)


def training_of(operation: Evaluation, tensors: Sequence[Tensor], every_operand: bool = False) -> Training:
    kinds = [
        InputKind(each.requires_grad, every_operand, tuple([1 if is_one(size) else 2 for size in each.shape]))
        for each in tensors
    ]
    return training_for(operation, tuple(kinds))
