"""What the nodes of Dynamo's graphs are, to us and to Inductor."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..fusion.views import shares_memory

NORMS = {"layer_norm", "rms_norm", "group_norm", "instance_norm", "normalize"}
REDUCTIONS = NORMS | {"mean", "sum", "var", "std", "var_mean", "norm", "linalg_norm", "linalg_vector_norm"}
ACTIVATIONS = {"silu", "gelu", "relu", "sigmoid", "tanh"}
CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
JOINS = {"cat", "concat", "stack", "view_as_complex"}
# Worth showing to the recogniser, which has the last word.
ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "truediv", "neg", "reciprocal", "pow", "square", "sqrt", "rsqrt"}
ARITHMETIC |= {"exp", "erf", "addcmul", "clamp", "clamp_min", "clamp_max", "clip", "dropout", *ACTIVATIONS}
ARITHMETIC |= {"contiguous", "clone", *CASTS}
CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "scaled_dot_product_attention"}
PRODUCTS |= CONVOLUTIONS | {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
IN_PLACE_OPERATORS = {"iadd", "isub", "imul", "itruediv", "ifloordiv", "ipow", "imod", "iand", "ior", "setitem"}
OURS = "cutenorm"  # a key in the metadata of the nodes that stand for a fused region


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(value_of(node), Tensor)


def name_of(node: Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return node.op
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def hint(size: Any) -> int:
    """A symbolic size's present value, with no guard. One that depends on data has none."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def tensors_of(node: Any) -> list[Tensor]:
    value = value_of(node)
    return [each for each in (value if isinstance(value, tuple | list) else [value]) if isinstance(each, Tensor)]


def elements_of(node: Node) -> int:
    return sum(hint(each.numel()) for each in tensors_of(node))


def bytes_of(node: Node) -> int:
    return sum(hint(each.numel()) * each.element_size() for each in tensors_of(node))


def is_plain(tensor: Tensor) -> bool:
    """A subclass, such as DTensor, keeps its own type in the graph."""
    return type(tensor).__name__ == "FakeTensor" and tensor.layout is torch.strided and not tensor.is_nested


def aliases(first: Any, second: Any) -> bool:
    pairs = ((own, other) for own in tensors_of(first) for other in tensors_of(second))
    return any(is_plain(own) and is_plain(other) and shares_memory(own, other) for own, other in pairs)


def is_custom(node: Node) -> bool:
    """A custom op or a higher-order one."""
    home = getattr(node.target, "__module__", None) or ""
    return node.op == "call_module" or (hasattr(node.target, "namespace") or ".ops." in home or "_ops." in home)


def writes(node: Node) -> bool:
    name = name_of(node)
    if name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
        return name not in ("and_", "or_", "not_") and is_tensor(node.args[0] if node.args else None)
    flagged = node.kwargs.get("inplace") or (name in ACTIVATIONS and any(each is True for each in node.args))
    is_dropout_in_place = name == "dropout" and node.args[3:4] == (True,)
    return bool(flagged or is_dropout_in_place or node.kwargs.get("out") is not None)


def is_barrier(node: Node) -> bool:
    """No step may move across it: it may write, or change a mode such as autocast."""
    if node.op in ("placeholder", "get_attr") or OURS in node.meta:
        return False
    return writes(node) or is_custom(node) or value_of(node) is None


def is_view(node: Node) -> bool:
    """Or an op that does nothing, such as a cast to the same dtype."""
    if not node.op.startswith("call") or not node.args or is_barrier(node) or OURS in node.meta:
        return False
    if name_of(node) == "dropout":
        return argument(node, 1, "p") == 0 or argument(node, 2, "training") is False
    return aliases(node, node.args[0])


def is_fusible(node: Node) -> bool:
    """Whether Inductor may compute it inside a neighbour's kernel. In doubt it may, which errs towards leaving it."""
    is_higher_order = getattr(node.target, "namespace", None) == "higher_order"
    is_opaque = OURS in node.meta or name_of(node) in PRODUCTS or (is_custom(node) and not is_higher_order)
    return node.op.startswith("call") and bool(tensors_of(node)) and not is_opaque


def argument(node: Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if len(node.args) > place else node.kwargs.get(name, default)


def is_takeable(node: Node) -> bool:
    name, tensors = name_of(node), [each for source in (node, *node.all_input_nodes) for each in tensors_of(source)]
    if OURS in node.meta:
        return False
    if not tensors_of(node) or is_barrier(node) or not all(is_plain(each) and hint(each.numel()) for each in tensors):
        return False
    if is_view(node):
        return True
    if name in JOINS and argument(node, 1, "dim", 0) not in (-1, tensors[0].dim() - 1):
        return False
    is_float = all(each.dtype != torch.float64 and (each.is_floating_point() or each.is_complex()) for each in tensors)
    return is_float and (name in ARITHMETIC or name in REDUCTIONS or name in JOINS)


def source_of(node: Node) -> Node:
    """What it is a view of, or else itself."""
    return source_of(node.args[0]) if is_view(node) else node  # type: ignore[arg-type]


def readers_of(node: Node) -> list[Node]:
    """Its users, and those of its views."""
    return [reader for user in node.users for reader in (readers_of(user) if is_view(user) else [user])]
