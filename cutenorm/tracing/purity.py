"""What traced code may use as it is. Anything else is watched, or refused."""

import builtins
import contextlib
import contextvars
import functools
import itertools
import math
import operator
import os
from collections import OrderedDict, defaultdict
from importlib.util import find_spec
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..torch_private import OP_TYPES, TORCH_OP_HOMES, traceable_assert

SINGLETONS = (bool, type(None), type(...), torch.dtype, torch.layout, torch.memory_format)
VALUES = (int, float, complex, str, torch.device)
PACKAGE = str(Path(__file__).parent.parent)


def is_constant(value: object) -> bool:
    """Tests for a value that cannot change, and that leads to nothing that can."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))  # type: ignore[call-overload]
    return type(value) in (*SINGLETONS, *VALUES) or is_numpy_number(value)


def is_numpy_number(value: object) -> bool:
    return any(each.__module__ == "numpy" and each.__name__ in ("number", "bool") for each in type(value).__mro__)


def functions_in(*homes: Any) -> list[Any]:
    named = (getattr(home, name) for home in homes for name in dir(home) if not name.startswith("__"))
    return [each for each in named if isinstance(each, BuiltinFunctionType)]


OPERATORS = [each for each in functions_in(operator) if not each.__name__.startswith("is_")]
TORCH_OPS = {id(each): each for each in (*functions_in(*TORCH_OP_HOMES), *OPERATORS)}
BUILTINS = "abs all any bool dict divmod enumerate filter float int iter len list map max min next pow range reversed"
BUILTINS += " round slice sorted str sum tuple zip"
HELPERS = {
    id(each): each
    for each in (
        *(getattr(builtins, name) for name in BUILTINS.split()),
        *(each for each in vars(builtins).values() if isinstance(each, type) and issubclass(each, BaseException)),
        *functions_in(math),
        *(functools.reduce, functools.partial, itertools.chain, contextlib.nullcontext),
        *(Tensor, torch.Size, torch.finfo, torch.iinfo, torch.device, traceable_assert),
    )
}


def is_torch_op(value: object) -> bool:
    """Tests for a callable that acts only through the ops that it emits: one of torch's, or a Python operator."""
    if isinstance(value, FunctionType):
        files = (F.__file__, torch.functional.__file__, Tensor.split.__code__.co_filename)
        return value.__code__.co_filename in files and value.__code__.co_name != "backward"
    if isinstance(value, MethodDescriptorType | WrapperDescriptorType):
        return value.__objclass__ is Tensor.__base__
    return id(value) in TORCH_OPS or isinstance(value, OP_TYPES)


def is_pure(value: object) -> bool:
    return id(value) in HELPERS or is_torch_op(value)


def is_our_function(value: FunctionType) -> bool:
    """Tests for one of cutenorm's public functions, which act only through its ops."""
    is_public = value.__module__ in ("cutenorm", "cutenorm.nn.functional", "cutenorm.flashinfer")
    return is_public and value.__code__.co_filename.startswith(PACKAGE) and value.__name__ not in ("patch", "unpatch")


# A guard repeats a call of one of these, because it only looks something up.
LOOK_UPS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((dict, OrderedDict, defaultdict, type(os.environ)), ("get", "keys", "values", "items")),
    **dict.fromkeys((list, tuple), ("index", "count")),
    contextvars.ContextVar: ("get",),
}
MODULE_WALKS = ("children", "modules", "parameters", "buffers")
MODULE_LOOK_UPS = [getattr(nn.Module, prefix + name) for name in MODULE_WALKS for prefix in ("", "named_")]
STATE_FUNCTIONS = (os.getenv, find_spec, torch.get_default_dtype, torch.compiler.is_compiling, torch.cuda.is_available)


def makes_an_activation(value: Any) -> bool:
    """Tests for a module class whose constructor is torch's own, and only stores its arguments."""
    if type(value) is not type or not issubclass(value, nn.Module) or issubclass(value, nn.MultiheadAttention):
        return False
    kind: Any = value
    home = getattr(kind.__init__, "__globals__", None)
    is_torchs = kind.__init__ is nn.Module.__init__ or home is vars(nn.modules.activation)
    return is_torchs and kind.__new__ is object.__new__ and kind.__setattr__ is nn.Module.__setattr__


def is_plain_indexing(value: Any) -> bool:
    """Tests for dict's own `__getitem__` of a subclass, as `super()` gives it."""
    owner = getattr(value, "__self__", None)
    is_builtin = isinstance(value, BuiltinFunctionType | MethodWrapperType) and value.__name__ == "__getitem__"
    return is_builtin and isinstance(owner, dict) and not hasattr(owner, "__missing__")


def is_look_up(value: Any) -> bool:
    if any(value is each for each in STATE_FUNCTIONS) or isinstance(value, type(functools.cache(len))):
        return True
    if makes_an_activation(value) or is_plain_indexing(value):
        return True
    owner, function = getattr(value, "__self__", None), getattr(value, "__func__", None)
    is_method = type(owner) in LOOK_UPS and value.__name__ in LOOK_UPS[type(owner)]
    return is_method or any(function is each for each in MODULE_LOOK_UPS)
