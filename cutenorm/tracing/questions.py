"""Sees the calls on tensors that reach no ATen op: questions about a tensor, and changes to its Python side."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .errors import Unfollowed
from .recogniser import Recogniser

# A tensor's TensorMeta settles the answers to these. Any other question is refused.
SETTLED = {
    "dtype",
    "is_floating_point",
    "is_complex",
    "element_size",
    "itemsize",
    "result_type",
    "promote_types",
    "type",
}
SETTLED |= {"device", "get_device", "is_cuda", "is_cpu", "is_meta", "layout", "is_sparse", "is_nested", "is_quantized"}
SETTLED |= {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "is_contiguous"}
SETTLED |= {"__setitem__", "_set_grad_enabled", "_assert"}  # They answer nothing, and the recogniser sees their ops.

PAST_AUTOGRAD = {"data", "register_hook", "retain_grad"}  # These would go wrong on a blank before they could be judged.


class WatchedSize(tuple):
    """A shape that reports each size that is read from it, since some of them only stand for the real ones."""

    read: Callable[[int], None]

    def __getitem__(self, index: Any) -> Any:
        sizes = super().__getitem__(index)
        for size in sizes if isinstance(index, slice) else [sizes]:
            self.read(size)
        return torch.Size(sizes) if isinstance(index, slice) else sizes

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])


def reading_all_sizes(name: str) -> Callable[..., Any]:
    def method(self: WatchedSize, *others: Any) -> Any:
        return getattr(self[:], name)(*(each[:] if isinstance(each, WatchedSize) else each for each in others))

    return method


for each in ("eq", "ne", "lt", "le", "gt", "ge", "add", "mul", "rmul", "contains", "hash", "repr"):
    setattr(WatchedSize, f"__{each}__", reading_all_sizes(f"__{each}__"))
for each in ("count", "index", "numel"):
    setattr(WatchedSize, each, reading_all_sizes(each))
WatchedSize.__radd__ = lambda self, other: other + self[:]  # type: ignore[attr-defined]


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name in ("__get__", "__set__", "__delete__") else name


class Questions(TorchFunctionMode):
    def __init__(self, recogniser: Recogniser) -> None:
        super().__init__()
        self.recogniser, self.is_strict = recogniser, True
        # Answers a question from the real tensor that a blank stands for, and guards the answer.
        self.ask_real_tensor: Callable[[Tensor, str], Any] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        recogniser, name = self.recogniser, name_of(func)
        if self.is_strict and (name in PAST_AUTOGRAD or getattr(func, "__name__", "") in ("__set__", "__delete__")):
            raise Unfollowed(f"it uses a tensor's {name}")
        if self.is_strict and name == "requires_grad" and self.ask_real_tensor:
            return self.ask_real_tensor(args[0], name)
        recogniser.note_autocast()
        ops_before = recogniser.dispatched
        result = func(*map(plain, args), **{key: plain(value) for key, value in (kwargs or {}).items()})
        first = result[0] if isinstance(result, tuple | list) and result else result
        is_silent_write = name.endswith("_") and not name.endswith("__") and recogniser.dispatched == ops_before
        if self.is_strict and name not in SETTLED and (is_silent_write or not isinstance(first, Tensor)):
            raise Unfollowed(f"it uses a tensor's {name}")
        recogniser.depends_on_gaps |= name == "is_contiguous"
        if type(result) is int:
            recogniser.depends_on(result)
        elif recogniser.leaves.has_dynamic_axes and isinstance(result, torch.Size):
            result = WatchedSize(result)
            result.read = recogniser.depends_on
        return result


def plain(value: Any) -> Any:
    return value[:] if isinstance(value, WatchedSize) else value
