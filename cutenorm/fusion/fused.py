"""`fuse`: finds the trace that holds for a call, and runs it. docs/formulas.md describes what it takes."""

import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from functools import lru_cache, wraps
from itertools import count
from threading import get_ident
from typing import Any, TypeVar

import torch
from torch import Tensor, is_autocast_enabled
from torch.compiler import is_dynamo_compiling

from ..ops.calls import call
from ..ops.checks import check_tensors, concrete, holds, is_one, may_match
from ..ops.dropout import draw_keys
from ..ops.evaluation import WHERE_IT_PAYS, Request
from ..runtime.operation import memory_order
from ..torch_private import constant_under_dynamo
from .assembly import Program
from .errors import FusionError
from .recogniser import StandIns
from .surroundings import Surroundings, is_setting
from .tracing import Blank, apart, quietly, trace, tracers
from .views import ANY_SIZE, take_views

Function = TypeVar("Function", bound=Callable[..., Any])
TENSOR = ("a tensor",)  # stands in a call's settings where it has one
ATTEMPTS: tuple[StandIns, ...] = ("leading", "images", "")
MOST_TRACES, MOST_STATES = 256, 8

fusions: "weakref.WeakValueDictionary[str, Fusion]" = weakref.WeakValueDictionary()
serial_numbers = map(str, count())  # strings, because Dynamo may turn an int into a symbol


def plain_tuples(value: Any) -> Any:
    """Dynamo takes tuples as constants, but not named ones."""
    return tuple(map(plain_tuples, value)) if isinstance(value, tuple) else value


class Fusion:
    """Caches know it by its number alone, so that they keep no function or module alive."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.number = function, next(serial_numbers)
        # The last few states of its surroundings, such as a module's training and evaluation, and the present one.
        self.states: dict[str, Surroundings] = {}
        self.version = ""
        # While every trace holds for any row count, and takes and returns its tensors as they are, in order.
        self.is_direct = True
        self.container: str | None = None  # of those outputs
        self.program = lru_cache(MOST_TRACES)(self.trace)
        fusions[self.number] = self

    def refresh(self) -> str:
        """The version of the surroundings that holds now."""
        if not (self.version and self.states[self.version].is_current()):
            version = next((key for key, state in self.states.items() if state.is_current()), None)
            if version is None:
                version, recent = next(serial_numbers), list(self.states.items())[1 - MOST_STATES :]
                self.states = dict([*recent, (version, Surroundings(self.function))])
            self.version = version
        return self.version

    def trace(self, version: str, call: tuple[Any, ...], described: tuple[Any, ...], stand_ins: StandIns) -> Any:
        return trace_call(self.function, self.states[version], call, described, stand_ins)


def argument_names(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> list[str]:
    target = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        parameters = inspect.signature(target).parameters.values()
    except ValueError:  # a function that is written in C
        parameters = {}.values()
    named = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    positional = range(count - len(keywords))
    return [*(named[index] if index < len(named) else f"argument {index}" for index in positional), *keywords]


def trace_call(
    function: Callable[..., Any],
    surroundings: Surroundings,
    call: tuple[Any, ...],
    described: tuple[Any, ...],
    stand_ins: StandIns,
) -> Any:
    """The fields of a Program, or None if it depends on a size for which there is a stand-in."""
    settings, keywords, autocast, _ = call
    named = zip(argument_names(function, len(settings), keywords), settings, strict=True)
    names = [name for name, value in named if value == TENSOR] + surroundings.tensor_names
    blanks = [Blank(name, *each) for name, each in zip(names, described, strict=True)]

    def run(tensors: Sequence[Tensor]) -> Any:
        unused, split = iter(tensors), len(settings) - len(keywords)
        values = [next(unused) if value == TENSOR else value for value in settings]
        return function(*values[:split], **dict(zip(keywords, values[split:], strict=True)))

    captured = [read() for read in surroundings.tensors]
    try:
        with quietly() if stand_ins else nullcontext():
            return plain_tuples(apart(trace, run, blanks, captured, autocast, stand_ins))
    except Exception:
        if stand_ins:  # with the true sizes it works, or raises what the caller should see
            return None
        raise


@constant_under_dynamo
def refreshed(number: str) -> str:
    return fusions[number].refresh()


@constant_under_dynamo
def program_for(
    number: str, version: str, call: tuple[Any, ...], described: tuple[Any, ...], stand_ins: StandIns
) -> Any:
    return fusions[number].program(version, call, described, stand_ins)


def may_vary(size: int, traced: bool) -> bool:
    if not traced:
        return size != 1
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(size)


def odd_axis(tensor: Tensor, others: Sequence[Tensor]) -> int | None:
    """The one leading axis in which it cannot broadcast against the first tensor like it, as K's heads against Q's."""
    first = [each for each in others if each.dim() == tensor.dim()][0]
    sizes = list(zip(first.shape[:-1], tensor.shape[:-1], strict=True))
    odd = [
        axis for axis, (own, other) in enumerate(sizes) if not (is_one(own) or is_one(other) or may_match(own, other))
    ]
    return odd[0] if len(odd) == 1 else None


def describe_tensor(tensor: Tensor, others: Sequence[Tensor], stand_ins: StandIns) -> tuple[Any, ...]:
    """The fields of a Blank after its name."""
    traced, rank, odd = torch.compiler.is_compiling(), tensor.dim(), odd_axis(tensor, others)
    free = list(range(rank - 1)) if stand_ins == "leading" else []
    if stand_ins == "images" and rank in (2, max([each.dim() for each in others])):
        free = [0, *range(2, rank)]
    shape = [
        ANY_SIZE * (2 if axis == odd else 1) if axis in free and may_vary(size, traced) else concrete(size)
        for axis, size in enumerate(tensor.shape)
    ]
    expanded = [holds(stride == 0, if_unknown=False) for stride in tensor.stride()]
    return tensor.dtype, tensor.device, tuple(shape), memory_order(tensor), tuple(expanded)


def described_tensors(tensors: Sequence[Tensor], stand_ins: StandIns) -> tuple[Any, ...]:
    return tuple([describe_tensor(tensor, tensors, stand_ins) for tensor in tensors])


def find_program(number: str, version: str, call: tuple[Any, ...], tensors: Sequence[Tensor]) -> Any:
    check_tensors([f"tensor {index}" for index in range(len(tensors))], tensors)
    for stand_ins in ATTEMPTS:
        program = program_for(number, version, call, described_tensors(tensors, stand_ins), stand_ins)
        if program is not None:
            return program


class Indirect(Exception):
    """A call needs more than the formula's launch on its own tensors."""


def describe_direct(options: tuple[str, str, tuple[Any, ...]], tensors: Sequence[Tensor]) -> Request:
    fusion, program = fusions[options[0]], Program(*find_program(*options, tensors))
    if fusion.container is None:
        fusion.container = program.container
    if not program.is_plain(len(tensors)) or program.container != fusion.container:
        raise Indirect
    return Request(WHERE_IT_PAYS, program.formula, program.numbers)


def describe_given(options: tuple[str, tuple[float, ...]], tensors: Sequence[Tensor]) -> Request:
    return Request(WHERE_IT_PAYS, *options)


def run_with_views(program: Any, tensors: list[Tensor]) -> Any:
    formula, numbers, sources, masks, results, container, _ = program
    operands = [take_views(tensors[index], views) for index, views in sources]
    for index in masks:
        operands += draw_keys(operands[index])
    tensors = [*tensors, *call(describe_given, (formula, numbers), operands)]
    return packed([None if each is None else take_views(tensors[each[0]], each[1]) for each in results], container)


def packed(results: Sequence[Tensor | None], container: str | None) -> Any:
    return results[0] if not container else tuple(results) if container == "tuple" else list(results)


def as_setting(fusion: Fusion, value: Any, index: int, values: Sequence[Any], keywords: tuple[str, ...]) -> Hashable:
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat):
        return concrete(value)
    if isinstance(value, tuple | list) and not any(isinstance(each, Tensor) for each in value):
        return tuple([as_setting(fusion, each, index, values, keywords) for each in value])
    if not is_setting(value):
        name, kind = argument_names(fusion.function, len(values), keywords)[index], type(value).__name__
        raise FusionError(
            f"{name} is a {kind}. A fused function takes tensors, numbers, strings, dtypes and None; "
            "it may reach anything else through a closure or a bound method."
        )
    return value


def fuse(function: Function) -> Function:
    """A function that computes what `function` does, with eager torch's roundings, in one kernel.

    `function` is plain torch code with one or two row norms and pointwise steps around them. It is traced at the first
    call, which raises FusionError if it holds anything else.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    fusion = Fusion(function)
    number = fusion.number

    def fused(*arguments: Any, **keywords: Any) -> Any:
        compiling = is_dynamo_compiling()
        if compiling:  # Dynamo does the first for real, and turns the second into guards
            version = refreshed(number)
            if not fusion.states[version].is_current():
                raise FusionError("something that the fused function reads was changed inside the compiled code")
        elif tracers and get_ident() in tracers:  # another fused function calls this one, and takes its steps
            return function(*arguments, **keywords)
        else:
            version = fusion.refresh()
        values, names = ((*arguments, *keywords.values()), tuple(keywords)) if keywords else (arguments, ())
        tensors = []
        settings: list[Hashable] = []
        for value in values:
            if isinstance(value, Tensor):
                tensors.append(value)
                settings.append(TENSOR)
            else:
                settings.append(as_setting(fusion, value, len(settings), values, names))
        for read in fusion.states[version].tensors:
            tensors.append(read())
        if not tensors:
            raise FusionError("the function was given no tensor")
        device = "cuda" if tensors[0].is_cuda else "cpu"
        autocast = torch.get_autocast_dtype(device) if is_autocast_enabled(device) else None
        # 1 and 1.0 are equal keys, but may not mean the same.
        kinds = tuple([type(each).__name__ for each in settings]) if len(tensors) < len(values) else ()
        options = (number, version, (tuple(settings), names, autocast, kinds))
        if not compiling and fusion.is_direct:
            try:
                return packed(call(describe_direct, options, tensors), fusion.container)
            except Indirect:
                fusion.is_direct = False
        return run_with_views(find_program(*options, tensors), tensors)

    return wraps(function, updated=())(fused)  # type: ignore[return-value]
