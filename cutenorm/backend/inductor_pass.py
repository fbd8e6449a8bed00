"""Puts the pass into Inductor: for one compile as `backend="cutenorm"`, or for all of them after `enable()`.

Inductor's hook for it is the option `pre_grad_custom_pass`. Each thread has its own value of that, and a user may set
it at any time. So the pass is added as each compile starts, behind whatever passes that compile has.
"""

import hashlib
import inspect
import os
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import Graph, GraphModule

from ..cubins import compiler
from ..cubins.hashes import package_hash
from ..ops.library import prepare_for_tracing
from ..torch_private import INDUCTOR, call_before_autograd_traces, inductor, inductor_compiler, required
from .fusing import ALL_DEVICES, fuse_norms
from .report import log_entries

OPTION = "pre_grad_custom_pass"
ENABLED_DEVICES: tuple[str, ...] = ("cuda",)  # On the CPU, Inductor's own kernels beat our implementation in torch.
is_enabled = False
postponed: WeakKeyDictionary[Graph, tuple[str, ...]] = WeakKeyDictionary()


@cache
def is_before_cache_look_up() -> bool:
    """Tests for a torch that runs the pass even where its cache has the graph, which costs a warm start seconds.

    The pass is then postponed until AOTAutograd has missed, which is when later versions run it.
    """
    if inductor("config:pre_grad_pass_timing") is not None:
        return False

    def run_postponed(module: torch.nn.Module) -> None:
        for each in module.modules():
            if isinstance(each, GraphModule) and (devices := postponed.pop(each.graph, None)):
                log_entries(fuse_norms(each.graph, devices))
                each.recompile()

    return call_before_autograd_traces(run_postponed)


class NormPass(required(f"{INDUCTOR}.custom_graph_pass:CustomGraphPass")):  # type: ignore[misc]
    def __init__(self, devices: tuple[str, ...], earlier: Sequence[Callable[[Graph], None]]) -> None:
        self.devices, self.earlier = devices, earlier
        self.key = self.uuid()  # torch 2.11 asks for no uuid, and pickles the pass into its caches' keys.

    def __call__(self, graph: Graph) -> None:
        for each in self.earlier:
            each(graph)
        if is_before_cache_look_up():
            postponed[graph] = self.devices
        else:
            log_entries(fuse_norms(graph, self.devices))

    def uuid(self) -> str | None:
        """Names all that the pass's result depends on, for Inductor's caches. None keeps it out of them."""
        earlier = [getattr(each, "uuid", lambda: None)() for each in self.earlier]
        if None in earlier:
            return None
        cards = (
            [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
            if torch.cuda.is_initialized()
            else []
        )
        kernels = compiler.identity() if compiler.is_installed() else os.environ.get("CUTENORM_BUNDLE")
        return hashlib.sha256(repr((package_hash(), self.devices, cards, kernels, earlier)).encode()).hexdigest()


def with_pass(options: dict[str, Any] | None, devices: tuple[str, ...]) -> dict[str, Any] | None:
    """Returns the options of a compile, with our pass behind its own."""
    present = (options or {}).get(OPTION, inductor(f"config:{OPTION}"))
    passes = list(present) if isinstance(present, list | tuple) else [present] if present else []
    if any(isinstance(each, NormPass) for each in passes):
        return options
    prepare_for_tracing()  # torch looks in its caches before any of our ops has run.
    return {**(options or {}), OPTION: NormPass(devices, passes)}


@cache
def wrap_inductors_entry() -> None:
    home = inductor("compile_fx:")
    original, state = home.compile_fx, inductor("virtualized:V")
    signature = inspect.signature(original)

    @wraps(original)
    def compile_fx(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        # A package of AOTInductor's must run where there is no Python, and so none of our kernels.
        if is_enabled and state.aot_compilation is not True:
            call.arguments["config_patches"] = with_pass(call.arguments.get("config_patches"), ENABLED_DEVICES)
        return original(*call.args, **call.kwargs)

    home.compile_fx = compile_fx


def switch(on: bool) -> bool:
    """Returns whether it was on before."""
    global is_enabled
    if on:
        wrap_inductors_entry()
    before, is_enabled = is_enabled, on
    return before


def compile_graph(module: GraphModule, inputs: Sequence[Any], mode: str | None, options: dict[str, Any] | None) -> Any:
    compile_with = inductor_compiler(mode, options)
    compile_with.config = with_pass(compile_with.config, ALL_DEVICES)
    return compile_with(module, list(inputs))
