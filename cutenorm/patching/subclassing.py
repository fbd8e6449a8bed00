"""A patched module is the same object, with a subclass of its class that replaces `forward`."""

import copyreg
import weakref
from collections.abc import Callable
from functools import cache, wraps
from types import FunctionType, MethodType, new_class
from typing import Any

import torch
from torch import Tensor, nn

from .patched_forward import PatchedForward

ORIGINAL = "_cutenorm_original"  # A patched class keeps its original in this attribute.
# A module overrides these attributes of its class once the class can no longer change.
KEEPS_16_BIT, MIN_ELEMENTS = "_cutenorm_keeps_16_bit", "_cutenorm_min_elements"
# By the module's id, so that nothing of ours is copied or pickled with it. None runs the original forward.
forwards: dict[int, PatchedForward | None] = {}


def set_forward(module: nn.Module, forward: PatchedForward | None) -> None:
    if id(module) not in forwards:
        weakref.finalize(module, forwards.pop, id(module), None)
    forwards[id(module)] = forward


def narrowed(y: Any) -> Any:
    if isinstance(y, Tensor) and y.dtype == torch.float32 and torch.is_autocast_enabled(y.device.type):
        return y.to(torch.get_autocast_dtype(y.device.type))
    return y


def forward_for(original: Any, wrapped: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the `forward` of a patched class. `wrapped` is the original class's."""
    is_compiling, find_forward, identity = torch.compiler.is_compiling, forwards.get, id

    def unpatched(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        y = original.forward(self, *arguments, **keywords)
        return narrowed(y) if getattr(self, KEEPS_16_BIT) else y

    def first_forward(module: nn.Module) -> PatchedForward | None:
        if id(module) not in forwards:
            function = unpatched if getattr(module, KEEPS_16_BIT) else wrapped
            set_forward(module, PatchedForward(function, getattr(module, MIN_ELEMENTS)))
        return forwards[id(module)]

    def forward(*arguments: Any, **keywords: Any) -> Any:
        # Another library may have changed the class since.
        may_stand_in = not is_compiling() and original.forward is wrapped
        if may_stand_in and (patched := find_forward(identity(arguments[0])) or first_forward(arguments[0])):
            return patched.call(arguments, keywords)
        return unpatched(*arguments, **keywords)

    # torch.compile counts recompiles for each code object, so each class has its own. torch.jit.script compiles the
    # original's source, and looks its names up in this function's globals.
    their_globals = getattr(wrapped, "__globals__", globals())
    made: Any = wraps(wrapped)(FunctionType(forward.__code__.replace(), their_globals, closure=forward.__closure__))
    made.stand_in_code, made.stands_in_for = made.__code__, unpatched  # A trace follows the second in its place.
    return made


class Unregistered(nn.Module):
    """Comes first among a patched class's bases, so that the original's __init_subclass__ does not see it."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        if Unregistered not in cls.__bases__:
            super().__init_subclass__(**keywords)


def new_patched(original: Any, keep_16_bit: bool = False, min_elements: int = 0) -> nn.Module:
    """Pickles of whole patched models call this function, under the name that it has below."""
    return object.__new__(patched_class(original, keep_16_bit, min_elements))


new_patched.__module__ = "cutenorm.integrations.patching"


def patched_class(original: Any, keep_16_bit: bool, min_elements: int) -> Any:
    return subclass_for(original, original.forward, keep_16_bit, min_elements)


@cache
def subclass_for(original: Any, forward: Callable[..., Any], keep_16_bit: bool, min_elements: int) -> Any:
    def reduce(self: nn.Module, protocol: int) -> Any:
        make, arguments, *rest = original.__reduce_ex__(self, max(2, protocol))
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            return new_patched, (original, keep_16_bit, min_elements), *rest
        return original if make is type(self) else make, arguments, *rest

    members = {"forward": forward_for(original, forward), "__reduce_ex__": reduce, ORIGINAL: original}
    members |= {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members |= {KEEPS_16_BIT: keep_16_bit, MIN_ELEMENTS: min_elements}
    return new_class(original.__name__, (Unregistered, original), exec_body=lambda body: body.update(members))


def bound_forwards(module: nn.Module) -> list[str]:
    """Returns the attributes in which a wrapper, such as accelerate's, has kept the class's forward."""
    methods = {name: each for name, each in vars(module).items() if isinstance(each, MethodType)}
    return [name for name, each in methods.items() if each.__self__ is module and each.__func__ is type(module).forward]


def change_class(module: nn.Module, kind: Any) -> None:
    names = bound_forwards(module)
    module.__class__ = kind
    vars(module).update(dict.fromkeys(names, MethodType(kind.forward, module)))


def attach(module: nn.Module, keep_16_bit: bool, min_elements: int) -> None:
    if not hasattr(type(module), ORIGINAL):
        change_class(module, patched_class(type(module), keep_16_bit, min_elements))
    for name, value in ((KEEPS_16_BIT, keep_16_bit), (MIN_ELEMENTS, min_elements)):
        if getattr(module, name) != value:
            setattr(module, name, value)
    forwards.pop(id(module), None)  # The next call makes it.


def detach(module: nn.Module) -> None:
    """Gives one module its original forward back.

    If a wrapper such as FSDP has subclassed our class since, it stays, and defers to the original.
    """
    if hasattr(type(module), ORIGINAL):
        set_forward(module, None)
        change_class(module, vars(type(module)).get(ORIGINAL, type(module)))
        if getattr(module, KEEPS_16_BIT, False):
            setattr(module, KEEPS_16_BIT, False)
