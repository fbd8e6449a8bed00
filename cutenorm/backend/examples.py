"""Dynamo gives each node of its graph an *example*: a fake tensor with the node's dtype, sizes, strides and aliases."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..torch_private import FakeTensor, local_tensor, write_count
from ..tracing.programs import dtensor_type
from ..tracing.views import shares_memory


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(value_of(node), Tensor)


def tensors_of(node: Any) -> list[Tensor]:
    value = value_of(node)
    return [each for each in (value if isinstance(value, tuple | list) else [value]) if isinstance(each, Tensor)]


def hint(number: Any, if_unknown: int = 0) -> Any:
    """Returns a symbolic number's present value, with no guard. One that depends on data has none."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    return number.node.hint if number.node.has_hint() else if_unknown


def elements_of(node: Node) -> int:
    return sum(hint(each.numel()) for each in tensors_of(node))


def bytes_of(node: Node) -> int:
    return sum(hint(each.numel()) * each.element_size() for each in tensors_of(node))


def is_plain(tensor: Tensor) -> bool:
    """Tests for an ordinary tensor. A subclass, such as DTensor, keeps its own type in the graph."""
    return type(tensor) is FakeTensor and tensor.layout is torch.strided and not tensor.is_nested


def is_dtensor(value: Any) -> bool:
    return type(value) is dtensor_type()


def shard_of(tensor: Tensor) -> Any:
    """Returns this rank's part of a DTensor, and any other tensor as it is."""
    return local_tensor(tensor) if is_dtensor(tensor) else tensor


def fake_mode_of(example: Tensor) -> Any:
    return shard_of(example).fake_mode


def aliases(first: Any, second: Any) -> bool:
    pairs = ((shard_of(own), shard_of(other)) for own in tensors_of(first) for other in tensors_of(second))
    return any(is_plain(own) and is_plain(other) and shares_memory(own, other) for own, other in pairs)


def is_ever_written(node: Node) -> bool:
    """Tests whether anything in the graph writes to the node's memory.

    Dynamo has run the whole graph on the examples, so their counts show writes through any view, at any time.
    """
    tensors = [each for tensor in tensors_of(node) for each in (tensor, shard_of(tensor))]
    return any(each.is_inference() or write_count(each) for each in tensors)
