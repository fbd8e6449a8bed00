"""Runs a function under the recogniser."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..torch_private import fake_tensors
from .assembly import Assembly, Program
from .recogniser import Recogniser, StandIns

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


class SizeWatcher(TorchFunctionMode):
    def __init__(self, read: Callable[[int], None]) -> None:
        super().__init__()
        self.read = read

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = {name: value[:] if isinstance(value, WatchedSize) else value for name, value in (kwargs or {}).items()}
        result = func(*(each[:] if isinstance(each, WatchedSize) else each for each in args), **kwargs)
        if type(result) is int:  # size(0), numel(), len(), stride(0) ...
            self.read(result)
        elif isinstance(result, tuple) and all(type(each) is int for each in result):
            result = WatchedSize(result)
            result.read = self.read
        return result


def trace(
    run: Callable[[Sequence[Tensor]], Any],
    blanks: Sequence[Blank],
    captured: Sequence[Tensor],
    autocast: torch.dtype | None,
    stand_ins: StandIns,
) -> Program:
    """`run` takes a tensor for each blank. The last blanks stand for `captured`, which the function reaches itself."""
    with ExitStack() as stack:
        tracers.add(get_ident())
        stack.callback(tracers.remove, get_ident())
        casting = partial(torch.autocast, blanks[0].device.type, autocast) if autocast else ExitStack
        for context in (casting(), torch.inference_mode(), torch.enable_grad(), fake_tensors()):
            stack.enter_context(context)
        tensors = [blank.new() for blank in blanks]
        originals = dict(zip(map(id, captured[::-1]), tensors[::-1], strict=False))
        recogniser = Recogniser(tensors, originals, stand_ins, casting)
        with recogniser, SizeWatcher(recogniser.depends_on) if stand_ins else ExitStack():
            returned = run(tensors)
        container = type(returned).__name__ if type(returned) in (tuple, list) else ""
        results = [originals.get(id(each), each) for each in (returned if container else [returned])]
        return Assembly(recogniser, [blank.name for blank in blanks]).program(results, container)
