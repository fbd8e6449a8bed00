"""A guard is a Python function, written during a trace, that repeats all of the trace's reads.

It takes the traced function, its arguments and its keywords. If every read gives what it gave then, it returns the
tensors that it has found on the way, and otherwise None. For a module that calls `F.rms_norm`, part of it is:

    v0 = arguments[0]
    if not (type(v0) is c0): return None
    v7 = v0.eps
    if not (type(v7) is float and v7 == 1e-06): return None
    v8 = v0.weight
    if not (isinstance(v8, Tensor)): return None
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .purity import SINGLETONS, is_numpy_number

Guard = Callable[[Any, tuple[Any, ...], dict[str, Any]], list[Tensor] | None]
PARAMETERS = ("function", "arguments", "keywords")


class GuardWriter:
    """Collects the lines of a guard. A *source* is the name of one of the guard's variables."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}  # A dict keeps them in order, each once.
        self.tensors: list[str] = []  # These are the tensors' sources.
        self.namespace: dict[str, Any] = {"Tensor": Tensor}
        self.constants: dict[int, str] = {}
        self.suits_dynamo = True  # It has only reads that Dynamo can trace.

    def constant(self, value: object) -> str:
        name = self.constants.setdefault(id(value), f"c{len(self.constants)}")
        self.namespace[name] = value
        return name

    def assign(self, expression: str) -> str:
        self.lines[f"{(source := f'v{len(self.lines)}')} = {expression}"] = None
        return source

    def require(self, condition: str) -> None:
        self.lines[f"if not ({condition}): return None"] = None

    def literal(self, value: Any) -> str:
        if type(value) is tuple:
            return f"({''.join(f'{self.literal(each)}, ' for each in value)})"
        has_digits = type(value) in (int, bool, str) or (type(value) is float and math.isfinite(value))
        return repr(value) if has_digits or value is None else self.constant(value)

    def equality(self, source: str, value: Any) -> str:
        """Returns a condition that holds for this constant, or this list of them, and not for 1.0 in place of 1."""
        if type(value) in SINGLETONS:
            return f"{source} is {self.literal(value)}"
        has_type = f"type({source}) is {self.constant(type(value))}"
        if isinstance(value, tuple | list):
            items = [self.equality(f"{source}[{index}]", each) for index, each in enumerate(value)]
            return " and ".join([has_type, f"len({source}) == {len(value)}", *items])
        if isinstance(value, torch.device):
            return f"{has_type} and {source}.type == {value.type!r} and {source}.index == {value.index}"
        if is_numpy_number(value):
            self.suits_dynamo, value = False, value.item()
        return f"{has_type} and {source} {f'== {self.literal(value)}' if value == value else f'!= {source}'}"

    @property
    def key(self) -> Hashable:
        """Returns a value that is equal for guards that do the same, as long as both are alive."""
        return tuple(self.lines), tuple(self.constants)

    def compile(self) -> Guard:
        body = "\n  ".join([*self.lines, f"return [{', '.join(self.tensors)}]"])
        source = f"def guard({', '.join(PARAMETERS)}):\n try:\n  {body}\n except Exception:\n  return None"
        exec(compile(source, "<cutenorm guard>", "exec"), namespace := dict(self.namespace))
        return namespace["guard"]
