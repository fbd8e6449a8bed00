"""Whether a call may skip the dispatcher, which would double its host time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from .. import torch_private
from ..torch_private import dispatch_keys, dispatch_modes, function_mode, jit_tracing, transforms_active

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
DEVICES = ("CUDA", "CPU", "Meta")
# Any other key stands for something that a kernel would miss: a tensor of zeros with no memory, a lazy negation, a
# wrapper of vmap's or torch.func's, a sparse layout.
PLAIN_KEYS = {"ADInplaceOrView", *(kind + device for kind in ("", "Autograd", "Autocast") for device in DEVICES)}
plain_key_sets: dict[int, bool] = {}


def memory_holds_values(tensor: Tensor) -> bool:
    keys = dispatch_keys(tensor)
    known = plain_key_sets.get(bits := keys.raw_repr())
    if known is None:
        known = plain_key_sets[bits] = PLAIN_KEYS.issuperset(str(keys).removeprefix("DispatchKeySet(")[:-1].split(", "))
    return known


def is_plain_call(tensors: Sequence[Tensor]) -> bool:
    """Tests whether all the tensors are ordinary ones, and nothing records or transforms ops."""
    return (
        torch_private.CAN_SKIP_DISPATCHER
        and PLAIN_TYPES.issuperset(map(type, tensors))
        and not (dispatch_modes() or function_mode() or transforms_active() or jit_tracing())
        and all(map(memory_holds_values, tensors))
    )


def only_device_remains(keys: Any) -> bool:
    return torch_private.next_dispatch_key(keys) in ("CUDA", "CPU")


def needs_autograd(tensors: Sequence[Tensor]) -> bool:
    """Tests whether a call needs autograd.

    Forward mode counts, so that a tangent raises an error where it would otherwise be dropped.
    """
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    return torch_private.dual_level() >= 0


def is_dtensor(tensor: object) -> "TypeGuard[DTensor]":
    """Tests for a DTensor in a way that Dynamo can trace, and that does not import torch.distributed."""
    return hasattr(tensor, "placements")
