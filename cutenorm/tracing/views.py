"""Views, which become no steps: those of an argument are taken before the launch, and those of a result after it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula.definition import Output
from ..formula.graph import Node

# The size that stands for a leading axis of any size. It is a prime, so it shows in the sizes that are made from it.
ANY_SIZE = 1009


class ViewStep(NamedTuple):
    op: str
    overload: str
    arguments: tuple[Any, ...]
    part: int | None = None  # It picks one where the op gives several views.


PERMUTATIONS = {"t", "mT", "transpose", "permute", "movedim"}
RESHAPES = {"alias", "unsqueeze", "squeeze", "flatten", "unflatten", "reshape"}
# These take a part of one axis, or split it. Each has the position of its `dim` argument.
PARTS = dict.fromkeys(("select", "slice", "narrow", "unbind", "unflatten"), 0)
PARTS |= dict.fromkeys(("chunk", "split", "split_with_sizes"), 1)

# Marks a vector that lies along the channels, as GroupNorm's weight does. It is dropped before the launch.
ALONG_CHANNELS = ViewStep("detach", "default", ())
AS_TABLE = ViewStep("as_table", "", ())  # It marks a matrix whose rows an index picks, and is dropped too.
NEW_FIRST_AXIS = ViewStep("unsqueeze", "default", (0,))
# The commonest views. These functions take the same arguments as the ops, in half the time.
FUNCTIONS = {name: getattr(torch, name) for name in ("permute", "movedim", "transpose", "unsqueeze")}


def number_to_device(number: Tensor, device: torch.device) -> Tensor:
    """Moves a CPU tensor with no axes to the device, since torch lets one meet CUDA tensors.

    A fill needs no synchronisation, as a copy does.
    """
    if type(number) is Tensor and not number.requires_grad and not torch.compiler.is_compiling():
        return torch.full((), number.item(), dtype=torch.float32, device=device)
    return number.to(device, torch.float32)


FUNCTIONS |= {"number_to_device": number_to_device, "as_table": lambda table: table}


class Source(NamedTuple):
    """One of the call's tensors, or one of the kernel's outputs, and the views to take of it."""

    index_: int
    views: tuple[ViewStep, ...] = ()


def take_views(tensor: Any, views: Sequence[tuple[Any, ...]]) -> Tensor:
    for op, overload, arguments, part in views:
        view = FUNCTIONS.get(op) or getattr(getattr(torch.ops.aten, op), overload)
        tensor = view(tensor, *arguments)
        tensor = tensor if part is None else tensor[part]
    return tensor


class Stored(NamedTuple):
    """Codes or scales. They take their form only as they are stored, so nothing more can be computed from them."""

    output: Output
    shape: torch.Size  # This is the shape of the tensor that was quantised.


@dataclass(frozen=True)
class Intermediate:
    """A tensor of the function: `views` of `base`, which is one of the call's tensors or else the value of `node`."""

    base: Tensor
    node: Node | None = None
    argument: int | None = None
    views: tuple[ViewStep, ...] = ()
    stored: Stored | None = None


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def changes_nothing(base: Tensor, views: Sequence[ViewStep]) -> bool:
    """Tests whether the views leave every element of `base` at its index.

    The tensor's own strides cannot tell: an expanded one has the same after a transpose.
    """
    whole = torch.empty(base.shape, dtype=base.dtype, device="meta")
    view = take_views(whole, views)
    strides = zip(base.shape, view.stride(), whole.stride(), strict=False)
    is_same = all(size == 1 or own == other for size, own, other in strides)
    return is_same and view.shape == whole.shape and not view.storage_offset() and shares_memory(view, whole)


class RowView(NamedTuple):
    """Views that keep the rows apart."""

    order: tuple[int, ...]  # This is the new order of the leading axes.
    columns: range

    @property
    def is_permuted(self) -> bool:
        return self.order != tuple(sorted(self.order))

    def steps_for(self, tensor: Tensor, width: int) -> tuple[ViewStep, ...]:
        """Returns the steps that do the same to a tensor which broadcasts against rows of `width`."""
        found, rank = list[ViewStep](), len(self.order) + 1
        if self.is_permuted and any(size != 1 for size in tensor.shape[:-1]):
            found += [NEW_FIRST_AXIS] * (rank - tensor.dim())
            found.append(ViewStep("permute", "default", ((*self.order, rank - 1),)))
        if len(self.columns) < width and tensor.shape[-1:] == (width,):
            found.append(ViewStep("slice", "Tensor", (-1, self.columns.start, self.columns.stop, self.columns.step)))
        return tuple(found)


def row_view(shape: Sequence[int], views: Sequence[ViewStep]) -> RowView | None:
    """Returns what `views` do to a tensor of that shape, if they only reorder its leading axes and pick columns."""
    view = whole = torch.empty(math.prod(shape) + 1, device="meta")[1:].view(tuple(shape))
    for step in views:
        view = take_views(view, [step])
        if not view.storage_offset():  # It was copied.
            return None
    if view.dim() != whole.dim() or not view.numel() or not view.dim():
        return None
    own, found = (
        [(size, stride if size > 1 else 0) for size, stride in zip(each.shape[:-1], each.stride(), strict=False)]
        for each in (whole, view)
    )
    first, gap = int(view.storage_offset()) - 1, view.stride(-1) if view.shape[-1] > 1 else 1
    columns = range(first, first + gap * view.shape[-1], gap)
    if sorted(own) != sorted(found) or columns[-1] >= shape[-1]:
        return None
    unused = dict(enumerate(own))
    order = [next(axis for axis in unused if unused[axis] == each and unused.pop(axis)) for each in found]
    return RowView(tuple(order), columns)
