"""Runs a patched module's call as one formula, or decides that the module's own forward must."""

import sys
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled, nn

from ..dtypes import dtype_name
from ..formula.text import from_text
from ..fusion.assembly import Program
from ..fusion.errors import FusionError
from ..fusion.fused import (
    ATTEMPTS,
    MOST_STATES,
    MOST_TRACES,
    TENSOR,
    described_tensors,
    packed,
    run_with_views,
    trace_call,
)
from ..fusion.recogniser import StandIns, count_norms
from ..fusion.surroundings import is_setting
from ..fusion.tracing import tracers
from ..nn.functional import CHANNELS_LAST, is_for_torch
from ..ops.calls import call
from ..ops.checks import FLOATS
from ..ops.direct_path import PLAIN_TYPES
from ..ops.evaluation import WHERE_IT_PAYS, Request
from ..runtime.bundle import BundleError
from ..runtime.execution import Memo
from ..torch_private import dual_level, matcher
from .module_state import ModuleState

Call = tuple[Any, ...]  # settings, keywords, autocast's dtype, and the settings' types
ONE_TENSOR = (TENSOR,)
# Raised before anything is written. The module's own forward may take what our ops refuse.
REFUSALS = (FusionError, BundleError, ValueError, TypeError)


class NeedsCare(Exception):
    """A call is not known to be one launch on its own tensors."""


class Behaviour:
    """What is known of all modules with one fingerprint."""

    def __init__(self, state: ModuleState) -> None:
        self.kept = [value for _, value in state.objects if not isinstance(value, nn.Module)]  # their ids are the key
        self.programs: dict[tuple[Any, ...], Program | None] = {}
        self.container: str | None = None
        self.is_direct, self.has_warned = True, False
        self.exact: Memo[tuple[Callable[..., bool], Program | str]] = Memo()  # by shape; a string is a refusal

    def known_program(self, call: Call, tensors: Sequence[Tensor]) -> Program | None:
        keys = ((call, described_tensors(tensors, stand_ins), stand_ins) for stand_ins in ATTEMPTS)
        return next(filter(None, map(self.programs.get, keys)), None)


behaviours: "weakref.WeakValueDictionary[Hashable, Behaviour]" = weakref.WeakValueDictionary()


def unfit_tensor(tensors: Sequence[Tensor]) -> str | None:
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    for tensor in tensors:
        if tensor.is_nested or tensor.layout is not torch.strided or type(tensor) not in (*PLAIN_TYPES, sharded):
            return f"it was given a {'nested tensor' if tensor.is_nested else type(tensor).__name__}"
        if tensor.dtype not in FLOATS or tensor.device.type not in ("cuda", "cpu"):
            return f"cutenorm has no kernels for {dtype_name(tensor.dtype)} on {tensor.device.type}"
    return "cutenorm has no forward-mode derivatives" if dual_level() >= 0 else None


def unfit_program(program: Program, x: Tensor | None = None) -> str | None:
    formula = from_text(program.formula)
    if not count_norms([output.node for output in formula.outputs]):
        return "it computes no norm"
    if program.masks:
        return "it has a dropout, whose mask would change"
    if formula.groups and x is not None and not x.is_contiguous():  # noqa: SIM102
        if not x.is_contiguous(memory_format=CHANNELS_LAST.get(x.dim(), torch.contiguous_format)):
            return "its input is neither contiguous nor channels-last, so the result would have other strides"
    return None


def describe_known(options: tuple[Behaviour, Call], tensors: Sequence[Tensor]) -> Request:
    behaviour, call = options
    if is_for_torch(tensors[0]) or unfit_tensor(tensors):
        raise NeedsCare
    program = behaviour.known_program(call, tensors)
    if not program or not program.is_plain(len(tensors)) or program.container != behaviour.container:
        raise NeedsCare
    if unfit_program(program, tensors[0]):
        raise NeedsCare
    return Request(WHERE_IT_PAYS, program.formula, program.numbers)


class StandIn:
    """One module's. It has the module's last few states, such as training and evaluation; the present one first."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self.forward, self.states = forward, list[tuple[ModuleState, Behaviour]]()

    def refresh(self, module: nn.Module) -> tuple[ModuleState, Behaviour]:
        found = next((each for each in self.states if each[0].with_tensors([]) is not None), None)
        if found is None:
            state = ModuleState(module, self.forward)
            found = state, behaviours.setdefault(state.fingerprint(), Behaviour(state))
        self.states = [found, *(each for each in self.states if each is not found)][:MOST_STATES]
        return found

    def run(self, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        names: tuple[str, ...] = ()
        kinds: tuple[type, ...] = ()
        settings: tuple[Any, ...] = ONE_TENSOR
        if len(arguments) == 1 and not keywords and isinstance(arguments[0], Tensor):
            given = [*arguments]
        else:
            values = (*arguments, *keywords.values())
            given = [each for each in values if isinstance(each, Tensor)]
            if not given or not all(isinstance(each, Tensor) or is_setting(each) for each in values):
                return self.forward(module, *arguments, **keywords)  # such as torch.fx's proxies
            settings = tuple([TENSOR if isinstance(each, Tensor) else each for each in values])
            names, kinds = tuple(keywords), tuple(map(type, settings))
        state, behaviour = self.states[0] if self.states else self.refresh(module)
        if (tensors := state.with_tensors(given)) is None:
            state, behaviour = self.refresh(module)
            tensors = [*given, *(read() for read in state.tensors)]
        device = "cuda" if given[0].is_cuda else "cpu"
        how = settings, names, torch.get_autocast_dtype(device) if is_autocast_enabled(device) else None, kinds
        if behaviour.is_direct and not state.obstacle:
            try:
                return packed(call(describe_known, (behaviour, how), tensors), behaviour.container)
            except (NeedsCare, *REFUSALS):
                pass
        if is_for_torch(given[0]) or (tracers and type(given[0]) not in PLAIN_TYPES):
            return self.forward(module, *arguments, **keywords)
        found = state.obstacle or unfit_tensor(tensors) or self.program(module, how, tensors)
        if isinstance(found, Program):
            try:
                return run_with_views(found, tensors)
            except REFUSALS as error:
                found = str(error)
                behaviour.exact.add((how, tensors[0].shape), (matcher(tensors), found))
        result = self.forward(module, *arguments, **keywords)  # if the input is bad, this is the error to see
        if not behaviour.has_warned:
            behaviour.has_warned = True
            warnings.warn(
                f"cutenorm leaves a call of {type(module).__name__} to its own forward: {found}", stacklevel=3
            )
        return result

    def traced(self, module: nn.Module, call: Call, described: tuple[Any, ...], stand_ins: StandIns) -> Program | None:
        (state, behaviour), key = self.states[0], (call, described, stand_ins)
        if key not in behaviour.programs:
            fields = trace_call(MethodType(self.forward, module), state, *key)
            if len(behaviour.programs) >= MOST_TRACES:
                del behaviour.programs[next(iter(behaviour.programs))]
            behaviour.programs[key] = fields and Program(*fields)
        return behaviour.programs[key]

    def program(self, module: nn.Module, call: Call, tensors: Sequence[Tensor]) -> Program | str:
        behaviour, key = self.states[0][1], (call, tensors[0].shape)
        for matches, known in behaviour.exact.get(key, ()):
            if matches(*tensors):
                return known
        try:
            traces = (self.traced(module, call, described_tensors(tensors, each), each) for each in ATTEMPTS)
            program = next(filter(None, traces))
            found = unfit_program(program, tensors[0]) or program
        except Exception as error:
            found = str(error)
        if (
            isinstance(found, Program)
            and found.is_plain(len(tensors))
            and behaviour.container in (None, found.container)
        ):
            behaviour.container, behaviour.is_direct = found.container, True
        elif behaviour.container is None:  # no call has been direct, so trying costs more than it may save
            behaviour.is_direct = False
        behaviour.exact.add(key, (matcher(tensors), found))
        return found
