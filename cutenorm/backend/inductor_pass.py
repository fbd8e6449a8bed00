"""Puts the pass into Inductor: for one compile as `backend="cutenorm"`, or for all of them after `enable()`.

Inductor's hook for it is the option `pre_grad_custom_pass`. Each thread has its own value of that, and a user may set
it at any time. So the pass is added as each compile starts, behind whatever passes that compile has.
"""

import hashlib
import inspect
import os
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.fx import Graph, GraphModule

from ..cubins import compiler
from ..cubins.hashes import package_hash
from ..ops.library import prepare_for_tracing
from ..ops.rank_keys import place_number
from ..torch_private import INDUCTOR, call_before_autograd_traces, inductor, inductor_compiler, required
from .fusing import ALL_DEVICES, fuse_norms
from .report import log_entries

OPTION = "pre_grad_custom_pass"
ENABLED_DEVICES: tuple[str, ...] = ("cuda",)  # On the CPU, Inductor's own kernels beat our implementation in torch.


class PassOptions(NamedTuple):
    devices: tuple[str, ...]
    rewrite_gemms: bool = False

    def run(self, graph: Graph) -> None:
        log_entries(fuse_norms(graph, self.devices, rewrite_gemms=self.rewrite_gemms))


enabled: PassOptions | None = None
postponed: WeakKeyDictionary[Graph, PassOptions] = WeakKeyDictionary()


@cache
def is_before_cache_look_up() -> bool:
    """Tests for a torch that runs the pass even where its cache has the graph, which costs a warm start seconds.

    The pass is then postponed until AOTAutograd has missed, which is when later versions run it.
    """
    if inductor("config:pre_grad_pass_timing") is not None:
        return False

    def run_postponed(module: torch.nn.Module) -> None:
        for each in module.modules():
            if isinstance(each, GraphModule) and (own := postponed.pop(each.graph, None)):
                own.run(each.graph)
                each.recompile()

    return call_before_autograd_traces(run_postponed)


class NormPass(required(f"{INDUCTOR}.custom_graph_pass:CustomGraphPass")):  # type: ignore[misc]
    def __init__(self, own: PassOptions, earlier: Sequence[Callable[[Graph], None]]) -> None:
        self.own, self.earlier = own, earlier
        self.key = self.uuid()  # torch 2.11 asks for no uuid, and pickles the pass into its caches' keys.

    def __call__(self, graph: Graph) -> None:
        for each in self.earlier:
            each(graph)
        if is_before_cache_look_up():
            postponed[graph] = self.own
        else:
            self.own.run(graph)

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
        depends_on = package_hash(), self.own, cards, kernels, earlier, place_number()
        return hashlib.sha256(repr(depends_on).encode()).hexdigest()


def with_pass(options: dict[str, Any] | None, own: PassOptions) -> dict[str, Any] | None:
    """Returns the options of a compile, with our pass behind its own."""
    present = (options or {}).get(OPTION, inductor(f"config:{OPTION}"))
    passes = list(present) if isinstance(present, list | tuple) else [present] if present else []
    if any(isinstance(each, NormPass) for each in passes):
        return options
    prepare_for_tracing()  # torch looks in its caches before any of our ops has run.
    return {**(options or {}), OPTION: NormPass(own, passes)}


@cache
def wrap_inductors_entry() -> None:
    home = inductor("compile_fx:")
    original, state = home.compile_fx, inductor("virtualized:V")
    signature = inspect.signature(original)

    @wraps(original)
    def compile_fx(*arguments: Any, **keywords: Any) -> Any:
        call = signature.bind(*arguments, **keywords)
        # A package of AOTInductor's must run where there is no Python, and so none of our kernels.
        if (own := enabled) and state.aot_compilation is not True:
            call.arguments["config_patches"] = with_pass(call.arguments.get("config_patches"), own)
        return original(*call.args, **call.kwargs)

    home.compile_fx = compile_fx


def switch(own: PassOptions | None) -> PassOptions | None:
    """Turns the pass on with these options, or off with None. It returns the options from before."""
    global enabled
    if own:
        wrap_inductors_entry()
    before, enabled = enabled, own
    return before


def compile_graph(module: GraphModule, inputs: Sequence[Any], mode: str | None, options: dict[str, Any] | None) -> Any:
    compile_with = inductor_compiler(mode, options)
    own = PassOptions(ALL_DEVICES, rewrite_gemms=bool(enabled and enabled.rewrite_gemms))
    compile_with.config = with_pass(compile_with.config, own)
    return compile_with(module, list(inputs))
