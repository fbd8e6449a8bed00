"""What a module's forward reads from the module, and whether it does anything that a trace would miss."""

import dis
import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from ..fusion.surroundings import Reader, Surroundings
from ..torch_private import hook_tables

NORM_WORDS = {"mean", "sum", "var", "std", "var_mean", "norm", "vector_norm", "normalize"}
NORM_WORDS |= {"layer_norm", "rms_norm", "group_norm", "instance_norm"}
STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "DELETE_ATTR", "DELETE_SUBSCR"}
EFFECTS = {"append", "extend", "insert", "update", "setdefault", "setattr", "print", "register_buffer"}
# A trace always has gradients on, and tensors that need none and have no gaps.
UNSEEN = {"requires_grad", "grad_fn", "is_grad_enabled", "is_inference_mode_enabled", "register_hook", "retain_grad"}
UNSEEN |= {"is_contiguous", "stride", "data_ptr", "storage_offset"}


class ModuleState(Surroundings):
    """It holds the module weakly, so that deleting a model frees its memory at once."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self.module, self.forward, self.names, self.obstacle = weakref.ref(module), forward, set[str](), ""
        super().__init__(MethodType(forward, module))
        for child in list(module.modules())[1:]:
            self.settings += [(hooks.__len__, 0) for hooks in hook_tables(child) if not hooks]
            if any(hook_tables(child)) or "forward" in vars(child):
                self.obstacle = "a module inside it has hooks, which would not run"
        self.holders, self.seen = {}, set()

    @property
    def may_be_a_norm(self) -> bool:
        return not NORM_WORDS.isdisjoint(self.names)

    def reader(self, holder: Any, name: str) -> Reader:
        return partial(getattr, weakref.proxy(holder) if holder is self.module() else holder, name, None)

    def visit_function(self, function: Any) -> None:
        super().visit_function(function.__wrapped__ if hasattr(function, "cutenorm_stands_in") else function)

    def visit_attribute(self, holder: Any, name: str) -> None:
        if name == "forward" and holder is self.module():  # the instance's own is a wrapper that has run by now
            self.visit_overridden(holder, name)
        else:
            super().visit_attribute(holder, name)

    def read_code(self, function: FunctionType, code: list[dis.Instruction]) -> None:
        super().read_code(function, code)
        names = {each.argval for each in code if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")}
        self.names |= names
        stores = (
            each.opname in STORES or (each.opname == "STORE_DEREF" and each.argval in function.__code__.co_freevars)
            for each in code
        )
        if any(stores) or names & EFFECTS:
            self.obstacle = f"{function.__qualname__} has a side effect"
        elif names & UNSEEN:
            self.obstacle = f"{function.__qualname__} depends on {min(names & UNSEEN)}"

    def fingerprint(self) -> tuple[Any, ...]:
        """Equal for modules that compute the same from their tensors."""
        objects = [type(value) if isinstance(value, nn.Module) else id(value) for _, value in self.objects]
        settings = [(type(value), value) for _, value in self.settings]
        return type(self.module()), self.forward, *settings, *objects, *self.tensor_names

    def with_tensors(self, given: list[Tensor]) -> list[Tensor] | None:
        """The call's tensors and then the module's; or None if the module has changed. It runs at every call."""
        for read, value in self.settings:
            if (now := read()) is not value and (type(now) is not type(value) or now != value):
                return None
        for read, value in self.objects:
            if read() is not value:
                return None
        for read in self.tensors:
            given = [*given, tensor := read()]
            if not isinstance(tensor, Tensor):
                return None
        return given
