"""What a function reads beside its arguments: closure cells, globals, and the attributes of objects found there.

A trace holds only while the numbers and objects among them stay what they were. Tensors are fetched at each call.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from .errors import MOST_WATCHED, check_limit

SETTINGS = (bool, int, float, str, type(None), torch.dtype, torch.device)
LIBRARIES = {"torch", "numpy", "cutenorm", *sys.stdlib_module_names}  # whose globals are taken to stay as they are
LONGEST_CONTAINER = 64  # in a longer one, only the keys that the code mentions are watched
Reader = Callable[[], Any]


def is_setting(value: object) -> bool:
    return isinstance(value, SETTINGS) or (isinstance(value, tuple) and all(map(is_setting, value)))


def cell_reader(cell: CellType) -> Reader:
    """A closure over the same cell, which torch.compile can follow and guard."""
    template = (lambda value: lambda: value)(None)
    return FunctionType(template.__code__, globals(), closure=(cell,))


def attribute_reader(holder: object, name: str) -> Reader:
    return lambda: getattr(holder, name, None)


def is_readable(holder: object, name: str, may_be_absent: bool) -> bool:
    """Every name is tried on every holder, and some refuse one with their own error, as Gemma 4's config does."""
    try:
        return hasattr(holder, name) or may_be_absent
    except Exception:
        return False


def item_reader(holder: Any, key: object) -> Reader:
    return (lambda: holder.get(key)) if isinstance(holder, dict) else (lambda: holder[key])


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def is_library(value: Any) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    return name.partition(".")[0] in LIBRARIES


def is_torchs_module_method(function: FunctionType) -> bool:
    """Such as nn.LayerNorm's forward. Those of nn.Module itself read nothing that a formula depends on."""
    home = function.__globals__.get("__name__", "")
    return function.__name__ == "forward" or (home.startswith("torch.nn.modules.") and not home.endswith(".module"))


class Surroundings:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.settings: list[tuple[Reader, object]] = []
        self.objects: list[tuple[Reader, object]] = []
        self.tensors: list[Reader] = []
        self.tensor_names: list[str] = []
        self.attributes = {"forward", "__call__", "_modules"}  # the names that the code found so far mentions
        self.optional: set[str] = set()  # those that it may look for where they are absent
        self.holders: dict[int, Any] = {}
        self.seen: set[object] = set()
        self.visit(function)
        while pending := [
            (each, name)
            for each in list(self.holders.values())
            for name in sorted(self.attributes)
            if (id(each), name) not in self.seen
        ]:
            for holder, name in pending:
                self.seen.add((id(holder), name))
                self.visit_attribute(holder, name)

    def is_current(self) -> bool:
        for read, value in self.settings:
            if isinstance(now := read(), Tensor) or now != value:
                return False
        for read in self.tensors:
            if not isinstance(read(), Tensor):
                return False
        for read, value in self.objects:  # noqa: SIM110  (it runs at every call, and a generator is slower)
            if read() is not value:
                return False
        return True

    def watch(self, name: str, read: Reader) -> None:
        check_limit(len(self.settings) + len(self.objects) + len(self.tensors), MOST_WATCHED, "values from outside")
        value = read()
        if isinstance(value, Tensor):
            self.tensors.append(read)
            self.tensor_names.append(name)
        elif is_setting(value):
            self.settings.append((read, value))
        elif not (isinstance(value, ModuleType) and is_library(value)):
            self.objects.append((read, value))
            self.visit(value)

    def visit(self, value: Any) -> None:
        if value is None or id(value) in self.seen:
            return
        self.seen.add(id(value))
        if isinstance(value, MethodType):
            self.visit(value.__self__)
            self.visit_function(value.__func__)
        elif isinstance(value, partial):
            for each in (value.func, value.args, value.keywords):
                self.visit(each)
        elif isinstance(value, FunctionType):
            self.visit_function(value)
        elif isinstance(value, dict | list | tuple):
            self.settings.append((lambda: len(value), len(value)))
            keys = list(value) if isinstance(value, dict) else range(len(value))
            for key in keys if len(value) <= LONGEST_CONTAINER else [key for key in keys if key in self.attributes]:
                self.watch(str(key), item_reader(value, key))
        elif not (isinstance(value, type | ModuleType) and is_library(value)):
            self.holders[id(value)] = value

    def read_code(self, function: FunctionType, code: list[dis.Instruction]) -> None:
        names = {each.argval for each in code if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")}
        self.attributes |= names
        if any(each.opname == "LOAD_GLOBAL" and each.argval in ("getattr", "hasattr") for each in code):
            spelt = {each.argval for each in code if each.opname == "LOAD_CONST" and isinstance(each.argval, str)}
            self.optional |= {name for name in spelt if name.isidentifier()}
            self.attributes |= self.optional

    def reader(self, holder: Any, name: str) -> Reader:
        return attribute_reader(holder, name)

    def visit_function(self, function: Any) -> None:
        if not isinstance(function, FunctionType) or (function, "code") in self.seen:
            return
        self.seen.add((function, "code"))
        self.visit(getattr(function, "__wrapped__", None))  # a decorated function, such as another fused one
        in_library = function.__globals__.get("__name__", "").partition(".")[0] in LIBRARIES
        code = list(instructions(function.__code__)) if is_torchs_module_method(function) or not in_library else []
        self.read_code(function, code)
        if in_library:
            return
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.watch(name, cell_reader(cell))
        for name in dict.fromkeys(each.argval for each in code if each.opname == "LOAD_GLOBAL"):
            if name in function.__globals__:
                self.watch(name, item_reader(function.__globals__, name))
        for defaults in (function.__defaults__, function.__kwdefaults__):
            if defaults and not all(map(is_setting, defaults.values() if isinstance(defaults, dict) else defaults)):
                self.visit(defaults)

    def visit_attribute(self, holder: Any, name: str) -> None:
        declared = inspect.getattr_static(holder, name, None)
        if isinstance(declared, property | staticmethod | classmethod):
            self.visit_function(declared.fget if isinstance(declared, property) else declared.__func__)
        elif isinstance(declared, FunctionType) and name not in getattr(holder, "__dict__", ()):
            self.visit_function(declared)
            self.visit_overridden(holder, name)
        elif name == "_modules":
            if isinstance(holder, torch.nn.Sequential | torch.nn.ModuleList):  # their code names no child
                self.watch(name, self.reader(holder, name))
        elif name.startswith("__") or inspect.ismethoddescriptor(declared):
            return
        elif is_readable(holder, name, name in self.optional):
            self.watch(name, self.reader(holder, name))

    def visit_overridden(self, holder: Any, name: str) -> None:
        """super() may lead to any of them."""
        for kind in type(holder).__mro__:
            self.visit_function(vars(kind).get(name))
