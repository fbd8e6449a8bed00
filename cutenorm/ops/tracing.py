"""Whether a call may skip the dispatcher, which would double its host time."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, type(None)})
dispatch_modes = torch._C._len_torch_dispatch_stack
function_mode = torch._C._is_torch_function_mode_enabled
transforms_active = torch._C._are_functorch_transforms_active
jit_tracing = torch._C._is_tracing
grad_enabled = torch.is_grad_enabled
BELOW_AUTOGRAD = torch._C._after_autograd_keyset  # type: ignore[attr-defined]
DEVICE_KEYS = (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CPU)


def is_plain_call(tensors: Iterable[Any]) -> bool:
    """True for ordinary tensors, while nothing records or transforms ops."""
    if is_dynamo_compiling():
        return False
    return PLAIN.issuperset(map(type, tensors)) and not (
        dispatch_modes() or function_mode() or transforms_active() or jit_tracing()
    )


def only_device_remains(keys: Any) -> bool:
    """Whether an op's autograd kernel, given these dispatch keys, would redispatch straight to the device's kernel."""
    return (keys & BELOW_AUTOGRAD).highestPriorityTypeId() in DEVICE_KEYS


def needs_autograd(tensors: Iterable[Any]) -> bool:
    """Forward mode counts, so that a tangent raises an error where it would otherwise be dropped."""
    if grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return forward_ad._current_level >= 0
