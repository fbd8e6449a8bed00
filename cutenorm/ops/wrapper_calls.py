"""What Inductor's generated code imports. Each function that it gets takes a tuple of inputs and then destinations."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from urllib.parse import unquote

from torch import Tensor

from ..planning.execution import execute, plan_for, state
from ..planning.operation import Operation
from .library import INTO_SIGNATURE, define, in_formula_order
from .operations import evaluation
from .transpose import OPERATION

Call = Callable[[Sequence[Tensor]], object]
Layout = tuple[tuple[int, ...], tuple[int, ...]]  # a shape and its strides


def formula(dependent_launch: int, text: str, numbers: tuple[float, ...], checks_overlap: bool) -> Operation:
    return evaluation(dependent_launch, text, numbers, checks_overlap)


def transpose() -> Operation:
    return OPERATION


def for_any_layouts(operation: Operation) -> Call:
    return partial(execute, operation)


def for_layouts(operation: Operation, layouts: Sequence[Layout]) -> Call:
    """Trusts a static graph's layouts, as Inductor's own kernels do. So a buffer may stand for a view of its start."""

    def call(buffers: Sequence[Tensor]) -> None:
        for run, sizes in state.shortcuts.get(call, ()):
            if run(sizes, buffers):
                return
        tensors = [
            buffer if (buffer.shape, buffer.stride()) == layout else buffer.as_strided(*layout)
            for buffer, layout in zip(buffers, layouts, strict=True)
        ]
        plan, sizes = plan_for(operation, tensors)
        plan.run(sizes, tensors)
        if sizes:
            state.shortcuts.add(call, (plan.run, sizes))

    return call


unquoted = cache(unquote)


def launch(
    inputs: list[Tensor],
    destinations: list[Tensor],
    sources: list[int],
    dependent_launch: int,
    text: str,
    numbers: list[float],
) -> None:
    """Serves the C++ and FX wrappers, which can only call ops. An empty text stands for the transpose."""
    operation = formula(dependent_launch, unquoted(text), tuple(numbers), True) if text else OPERATION
    execute(operation, in_formula_order(inputs, destinations, sources))


# The C++ wrapper pastes a string into its source unescaped, so this op takes the text percent-encoded.
define("_launch", INTO_SIGNATURE, launch, lambda *arguments: None)
