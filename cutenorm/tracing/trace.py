"""One run of torch code on *blanks*, which are tensors with no memory, while the recogniser turns it into a formula."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..torch_private import fake_tensors, new_fake_mode, without_modes
from .assembly import Assembly, Program
from .errors import FusionError, NeedsSizes, Unfollowed
from .questions import Questions
from .recogniser import Recogniser
from .tensor_meta import DynamicAxes, TensorMeta

IMAGE_RANKS = (4, 5)  # The ranks for which torch has a channels-last format.
lock = threading.RLock()  # A trace changes the filters of `warnings`, which all threads share.
tracing_threads: list[int] = []


def is_tracing() -> bool:
    """Tests whether this thread is inside a trace, where a fused function or a patched module runs its own code."""
    return threading.get_ident() in tracing_threads


@contextmanager
def marked_as_tracing() -> Iterator[None]:
    tracing_threads.append(threading.get_ident())
    try:
        yield
    finally:
        tracing_threads.remove(threading.get_ident())


@contextmanager
def quietly() -> Iterator[None]:
    """Hides warnings, which may be about sizes that were made up."""
    with lock, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextmanager
def autocast_to(dtype: torch.dtype | None) -> Iterator[None]:
    """Sets autocast for the CPU and for CUDA. torch.autocast would refuse the second on a host with no GPU."""

    def apply(states: dict[str, tuple[bool, torch.dtype]]) -> None:
        for device, (enabled, each) in states.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, each)

    before = autocast_states()
    apply({device: (dtype is not None, dtype or each) for device, (_, each) in before.items()})
    try:
        yield
    finally:
        apply(before)


def autocast_states() -> dict[str, tuple[bool, torch.dtype]]:
    return {device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in ("cpu", "cuda")}


class Trace:
    def __init__(self, dynamic: DynamicAxes, channels_last_ranks: tuple[int, ...] = IMAGE_RANKS) -> None:
        self.recogniser, self.dynamic = Recogniser(dynamic != "none", channels_last_ranks), dynamic
        self.questions, self.fake_mode, self.names = Questions(self.recogniser), new_fake_mode(), list[str]()

    def blank(self, name: str, meta: TensorMeta) -> Tensor:
        with without_modes(), torch.inference_mode(), fake_tensors(self.fake_mode):
            self.recogniser.add_input(tensor := meta.new())
        self.names.append(name)
        return tensor

    @contextmanager
    def on_blanks(self) -> Iterator[None]:
        """Hides the caller's modes and transforms, but not autocast. In inference_mode composite ops arrive whole."""
        with quietly(), without_modes(), torch.inference_mode(), torch.enable_grad(), fake_tensors(self.fake_mode):
            yield

    @contextmanager
    def recording(self) -> Iterator[None]:
        with marked_as_tracing(), self.on_blanks(), self.recogniser, self.questions:
            yield

    def program(self, returned: Any) -> Program:
        container = type(returned).__name__ if type(returned) in (tuple, list) else ""
        try:
            with self.on_blanks():
                assembly = Assembly(self.recogniser, self.names, self.dynamic)
                return assembly.program(returned if container else [returned], container)
        except (FusionError, NeedsSizes, Unfollowed):
            raise
        except RuntimeError as error:
            raise FusionError(f"fuse cannot line its results up with its tensors: {error}") from error
