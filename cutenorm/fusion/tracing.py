"""Runs a function under the recogniser."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from threading import get_ident
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..torch_private import fake_tensors
from .assembly import Assembly, Program
from .recogniser import Recogniser, StandIns

Result = TypeVar("Result")
tracers: set[int] = set()  # the threads that are in `trace`


class Blank(NamedTuple):
    """All of a tensor that a trace may depend on."""

    name: str
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    order: tuple[int, ...]  # of its axes in memory, outermost first
    expanded: tuple[bool, ...]  # which have stride 0

    def new(self) -> Tensor:
        shape = [1 if flag else size for size, flag in zip(self.shape, self.expanded, strict=True)]
        return torch.empty_permuted(shape, self.order, dtype=self.dtype, device=self.device).expand(self.shape)


class WatchedSize(tuple):
    """Tells the recogniser which sizes the function reads."""

    read: Callable[[int], None]

    def __getitem__(self, index: Any) -> Any:
        sizes = super().__getitem__(index)
        for size in sizes if isinstance(index, slice) else [sizes]:
            self.read(size)
        return sizes

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])

    def __eq__(self, other: object) -> bool:
        return self[:] == (other[:] if isinstance(other, WatchedSize) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Any) -> Any:
        return self[:] + tuple(other)

    def __radd__(self, other: Any) -> Any:
        return tuple(other) + self[:]

    def __hash__(self) -> int:
        return hash(self[:])

    def numel(self) -> int:
        return torch.Size(self[:]).numel()


class CallWatcher(TorchFunctionMode):
    """Sees what never reaches the recogniser: questions about tensors, and the state of autocast."""

    def __init__(self, recogniser: Recogniser, device: str) -> None:
        super().__init__()
        self.recogniser, self.device = recogniser, device

    def plain(self, value: Any) -> Any:
        return value[:] if isinstance(value, WatchedSize) else self.recogniser.originals.get(id(value), value)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        recogniser = self.recogniser
        recogniser.autocast = partial(casting, self.device, autocast_dtype(self.device))
        result = func(*map(self.plain, args), **{name: self.plain(value) for name, value in (kwargs or {}).items()})
        if type(result) is int:  # size(0), numel(), len(), stride(0) ...
            recogniser.depends_on(result)
        elif recogniser.stand_ins and isinstance(result, tuple) and all(type(each) is int for each in result):
            result = WatchedSize(result)
            result.read = recogniser.depends_on
        return result


def autocast_dtype(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def casting(device: str, dtype: torch.dtype | None) -> Any:
    return torch.autocast(device, dtype) if dtype else ExitStack()


def trace(
    run: Callable[[Sequence[Tensor]], Any],
    blanks: Sequence[Blank],
    captured: Sequence[Tensor],
    autocast: torch.dtype | None,
    stand_ins: StandIns,
) -> Program:
    """`run` takes a tensor for each blank. The last blanks stand for `captured`, which the function reaches itself."""
    device = "cuda" if blanks[0].device.type == "cuda" else "cpu"
    with ExitStack() as stack:
        tracers.add(get_ident())
        stack.callback(tracers.remove, get_ident())
        for context in (casting(device, autocast), torch.inference_mode(), torch.enable_grad(), fake_tensors()):
            stack.enter_context(context)
        tensors = [blank.new() for blank in blanks]
        originals = dict(zip(map(id, captured[::-1]), tensors[::-1], strict=False))
        recogniser = Recogniser(tensors, originals, stand_ins)
        with recogniser, CallWatcher(recogniser, device):
            returned = run(tensors)
        container = type(returned).__name__ if type(returned) in (tuple, list) else ""
        results = [originals.get(id(each), each) for each in (returned if container else [returned])]
        return Assembly(recogniser, [blank.name for blank in blanks]).program(results, container)


@contextmanager
def quietly() -> Iterator[None]:
    """For a trace on made-up sizes, about which the function may warn."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@cache
def tracing_thread(process: int) -> ThreadPoolExecutor:
    """It must not end: with no GPU, torch's fake tensors keep a pointer into the first thread that made one."""
    return ThreadPoolExecutor(1, "cutenorm tracer")


def apart(function: Callable[..., Result], *arguments: Any) -> Result:
    """Whatever traces or transforms the caller belongs to its thread, so this runs a function in another."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return function(*arguments)  # another thread may not call CUDA now
    return tracing_thread(os.getpid()).submit(function, *arguments).result()
