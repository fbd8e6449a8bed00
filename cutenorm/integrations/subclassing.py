"""A patched module is the same object, with a subclass of its class that replaces `forward`."""

import copyreg
import weakref
from collections.abc import Callable
from functools import cache, wraps
from types import FunctionType, MethodType, new_class
from typing import Any

import torch
from torch import Tensor, nn

from .stand_in import StandIn

ORIGINAL = "_cutenorm_original"  # a patched class's attribute
KEEPS_16_BIT = "_cutenorm_keeps_16_bit"  # another, which a module overrides once its class can no longer change
# By the module's id, so that nothing of ours is copied or pickled with it. None runs the original forward.
stand_ins: dict[int, StandIn | None] = {}


def set_stand_in(module: nn.Module, stand_in: StandIn | None) -> None:
    if id(module) not in stand_ins:
        weakref.finalize(module, stand_ins.pop, id(module), None)
    stand_ins[id(module)] = stand_in


def narrowed(y: Any) -> Any:
    if isinstance(y, Tensor) and y.dtype == torch.float32 and torch.is_autocast_enabled(y.device.type):
        return y.to(torch.get_autocast_dtype(y.device.type))
    return y


@cache  # modules share their traces only if they share this function
def with_16_bit_output(forward: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(forward)(lambda *arguments, **keywords: narrowed(forward(*arguments, **keywords)))


def patched_forward(original: Any, wrapped: Callable[..., Any]) -> Callable[..., Any]:
    is_compiling, find_stand_in, identity = torch.compiler.is_compiling, stand_ins.get, id

    def first_stand_in(module: nn.Module) -> StandIn | None:
        if id(module) not in stand_ins:
            set_stand_in(module, StandIn(with_16_bit_output(wrapped) if getattr(module, KEEPS_16_BIT) else wrapped))
        return stand_ins[id(module)]

    def unpatched(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        y = original.forward(self, *arguments, **keywords)
        return narrowed(y) if getattr(self, KEEPS_16_BIT) else y

    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        # Another library may have changed the class since.
        may_stand_in = not is_compiling() and original.forward is wrapped
        if may_stand_in and (stand_in := find_stand_in(identity(self)) or first_stand_in(self)):
            return stand_in.run(self, arguments, keywords)
        return unpatched(self, *arguments, **keywords)

    # torch.compile counts recompiles for each code object, so each class has its own. torch.jit.script compiles the
    # original's source, and looks its names up in this function's globals.
    their_globals = getattr(wrapped, "__globals__", globals())
    made: Any = FunctionType(forward.__code__.replace(), their_globals, closure=forward.__closure__)
    made.cutenorm_stands_in = wrapped
    return wraps(wrapped)(made)


class Unregistered(nn.Module):
    """Comes first among a patched class's bases, so that the original's __init_subclass__ does not see it."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        if Unregistered not in cls.__bases__:
            super().__init_subclass__(**keywords)


def patched_class(original: Any, keep_16_bit: bool) -> Any:
    return subclass_for(original, original.forward, keep_16_bit)


@cache
def subclass_for(original: Any, forward: Callable[..., Any], keep_16_bit: bool) -> Any:
    def reduce(self: nn.Module, protocol: int) -> Any:
        from .patching import new_patched  # pickles name it there

        make, arguments, *rest = original.__reduce_ex__(self, max(2, protocol))
        if make is copyreg.__newobj__:  # type: ignore[attr-defined]
            return new_patched, (original, True) if keep_16_bit else (original,), *rest
        return original if make is type(self) else make, arguments, *rest

    members = {"forward": patched_forward(original, forward), "__reduce_ex__": reduce, ORIGINAL: original}
    members |= {"__module__": original.__module__, "__qualname__": original.__qualname__, KEEPS_16_BIT: keep_16_bit}
    return new_class(original.__name__, (Unregistered, original), exec_body=lambda body: body.update(members))


def bound_forwards(module: nn.Module) -> list[str]:
    """The attributes in which a wrapper, such as accelerate's, has kept the class's forward."""
    methods = {name: each for name, each in vars(module).items() if isinstance(each, MethodType)}
    return [name for name, each in methods.items() if each.__self__ is module and each.__func__ is type(module).forward]


def change_class(module: nn.Module, kind: Any) -> None:
    names = bound_forwards(module)
    module.__class__ = kind
    vars(module).update(dict.fromkeys(names, MethodType(kind.forward, module)))


def attach(module: nn.Module, stand_in: StandIn, keep_16_bit: bool) -> None:
    if not hasattr(type(module), ORIGINAL):
        change_class(module, patched_class(type(module), keep_16_bit))
    if getattr(module, KEEPS_16_BIT) != keep_16_bit:
        setattr(module, KEEPS_16_BIT, keep_16_bit)
    set_stand_in(module, stand_in)


def own_forward_of(module: nn.Module, keep_16_bit: bool) -> Callable[..., Any]:
    forward = getattr(type(module).forward, "cutenorm_stands_in", type(module).forward)
    return with_16_bit_output(forward) if keep_16_bit else forward


def detach(module: nn.Module) -> None:
    """If a wrapper such as FSDP has subclassed our class since, it stays, and defers to the original."""
    if hasattr(type(module), ORIGINAL):
        set_stand_in(module, None)
        change_class(module, vars(type(module)).get(ORIGINAL, type(module)))
        if getattr(module, KEEPS_16_BIT, False):
            setattr(module, KEEPS_16_BIT, False)
