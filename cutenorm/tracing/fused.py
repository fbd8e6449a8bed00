"""`fuse`. docs/formulas.md describes what it takes, and what it does with the rest."""

import copy
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import update_wrapper
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..ops.checks import ShapeError
from .assembly import Program
from .cache import Caller, Refusal, argument_names
from .errors import FusionError, FusionTypeError, FusionValueError
from .in_dynamo import as_constant, call_in_graph, fused_by_name
from .purity import is_numpy_number
from .rehearsal import rehearse
from .trace import is_tracing, tracing_threads
from .watcher import StandsIn

Function = TypeVar("Function", bound=Callable[..., Any])
SETTINGS = (int, float, str, type(None), torch.dtype, torch.device, torch.SymInt, torch.SymFloat)
serial_numbers = map(str, count())  # They are strings, because Dynamo may turn an int into a symbol.


def is_setting(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(is_setting, value))
    return isinstance(value, SETTINGS) or is_numpy_number(value)


def no_objection(program: Program, tensors: Sequence[Tensor]) -> None:
    return None


class FusedFunction(StandsIn):
    """What `fuse` returns.

    It is an object and no closure, so that a copy of a module that holds one uses the copy's own weights.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self.function, self.caller, self.name = function, Caller(no_objection), next(serial_numbers)
        self.rehearsed: set[str] = set()  # It has run unfused for these reasons.
        self.has_warned = False
        fused_by_name[self.name] = self

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        for value in (*arguments, *keywords.values()) if keywords else arguments:
            if not isinstance(value, Tensor):
                arguments, keywords = self.checked(arguments, keywords)
                break
        if is_dynamo_compiling():
            return call_in_graph(self.name, self.function, arguments, keywords)
        if tracing_threads and is_tracing():
            return self.function(*arguments, **keywords)
        try:
            result = self.caller.run(self.function, arguments, keywords)
        except ShapeError as error:  # Either torch refuses these shapes too, or only the kernels do.
            result = Refusal(str(error))
        except (ValueError, TypeError) as error:
            raise (FusionValueError if isinstance(error, ValueError) else FusionTypeError)(str(error)) from error
        return self.unfused(result, arguments, keywords) if type(result) is Refusal else result

    def checked(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Refuses other objects than settings, and ties a symbolic number to its value."""
        for index, value in enumerate([*arguments, *keywords.values()]):
            if not (isinstance(value, Tensor) or is_setting(value)) and not (tracing_threads and is_tracing()):
                name = [*argument_names(self.function, len(arguments)), *keywords][index]
                raise FusionError(
                    f"{name} is a {type(value).__name__}. A fused function takes tensors, numbers, strings, dtypes and "
                    "None; it may reach anything else through a closure or a bound method."
                )
        if not torch.compiler.is_compiling():
            return arguments, keywords
        return tuple([as_constant(each) for each in arguments]), {key: as_constant(keywords[key]) for key in keywords}

    def unfused(self, refusal: Refusal, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if issubclass(refusal.kind, FusionError):
            raise FusionError(refusal.reason)
        if refusal.reason in self.rehearsed:
            return self.function(*arguments, **keywords)
        result = rehearse(self.function, arguments, keywords)
        self.rehearsed.add(refusal.reason)
        self.warn_once(refusal.reason)
        return result

    def warn_once(self, reason: str) -> None:
        if not self.has_warned:
            self.has_warned, name = True, getattr(self, "__qualname__", type(self.function).__name__)
            warnings.warn(f"cutenorm runs {name} unfused: {reason}", stacklevel=4)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FusedFunction":
        return FusedFunction(copy.deepcopy(self.function, memo))

    def __reduce__(self) -> Any:
        """A decorated function has taken its original's name, and is pickled by that."""
        name: str = getattr(self, "__qualname__", "")
        found: object = sys.modules[self.__module__]
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (fuse, (self.function,))


def fuse(function: Function) -> Function:
    """Returns a function that computes what `function` does, with eager torch's roundings, in one kernel.

    `function` is plain torch code with up to three norms and the steps around them. It is traced at the first
    call, which raises FusionError if it holds any other op. If its Python has an effect, or reads something that cannot
    be checked at each call, it runs unfused with one warning.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    return FusedFunction(function)  # type: ignore[return-value]
