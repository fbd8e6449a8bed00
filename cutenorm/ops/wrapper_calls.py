"""What Inductor's generated code imports. Each function that it gets takes a tuple of inputs and then destinations."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from ..runtime.execution import execute
from .evaluation import evaluation
from .matrix_swap import OPERATION

Call = Callable[[Sequence[Tensor]], object]


def formula(dependent_launch: int, text: str, numbers: tuple[float, ...], checks_overlap: bool) -> Call:
    return partial(execute, evaluation(dependent_launch, text, numbers, checks_overlap))


def transpose() -> Call:
    return partial(execute, OPERATION)
