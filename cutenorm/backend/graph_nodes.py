"""What the nodes of Dynamo's graphs are, to us and to Inductor.

A *barrier* is a node that nothing may move across, because it writes or is unknown. The nodes between two barriers
compute only values, in one mode, so they can run in any order.
"""

import torch
from torch.fx import Node

from ..formula.dtypes import dtype_name
from ..torch_private import inductor
from .examples import (
    aliases,
    bytes_of,
    elements_of,
    hint,
    is_dtensor,
    is_ever_written,
    is_plain,
    is_tensor,
    shard_of,
    tensors_of,
    value_of,
)
from .facts import Facts, facts_of

LEAST_STORED_SUM = 8  # Inductor unrolls a sum of fewer terms into its reader.
MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
OURS = "cutenorm"  # a key in the metadata of the nodes that stand for a fused region: "view" or "launch"


def name_of(node: Node) -> str:
    """Returns a name for reports. No decision may rest on it."""
    if node.op not in ("call_function", "call_method"):
        return {"output": "the graph's end", "placeholder": "the graph's start"}.get(node.op, node.name)
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", node.name)


def facts(node: Node) -> Facts:
    return Facts(is_opaque=True) if OURS in node.meta else facts_of(node)


def writes_privately(node: Node) -> bool:
    """Tests for a write to a new tensor that no other node sees. A region can compute that out of place."""
    target = node.args[0] if node.args else None
    if facts(node).written != {0} or not isinstance(target, Node) or len(target.users) > 1:
        return False
    is_new = target.op.startswith("call") and not any(aliases(target, each) for each in target.all_input_nodes)
    if not is_new or not facts(target).is_known or target.meta.get(OURS) == "view":
        return False
    earlier = node.prev
    while earlier is not target and facts(earlier).is_known:  # A write under no_grad keeps its target's gradient.
        earlier = earlier.prev
    return earlier is target


def is_barrier(node: Node) -> bool:
    known = facts(node)
    if known.is_idle and is_ever_written(node):  # Whether the write reaches its input depends on who runs the graph.
        return True
    return not known.is_known or (bool(known.written) and not writes_privately(node))


def is_view(node: Node) -> bool:
    """Tests for a view of its first argument, or for an op that does nothing, such as a cast to the same dtype."""
    if not node.op.startswith("call") or not node.args or OURS in node.meta or facts(node).written or is_barrier(node):
        return False
    return facts(node).is_idle or aliases(node, node.args[0])


def is_matrix_product(node: Node) -> bool:
    return not MATRIX_PRODUCTS.isdisjoint(facts(node).ops)


def is_in_order(node: Node) -> bool:
    """Tests whether each axis lies outside the later ones in memory, gaps and repeats aside."""
    pairs = zip(value_of(node).shape, map(hint, value_of(node).stride()), strict=True)
    strides = [stride for size, stride in pairs if hint(size) > 1 and stride]
    return strides == sorted(strides, reverse=True)


def is_handover(node: Node) -> bool:
    """Tests for a barrier that turns one tensor into a DTensor, or a DTensor into a tensor or into other placements."""
    if not node.op.startswith("call") or not node.args or not is_tensor(node) or not is_tensor(node.args[0]):
        return False
    first, result = value_of(node.args[0]), value_of(node)
    return (is_dtensor(first) or is_dtensor(result)) and not facts(node).is_known


def passes_on(node: Node) -> bool:
    """Tests for a view, or for a handover that sends nothing. Inductor sees through both."""
    return is_view(node) or (is_handover(node) and aliases(node, node.args[0]))


def is_fusible(node: Node) -> bool:
    """Tests whether Inductor may compute it in a neighbour's kernel. In doubt it may, so we leave it to Inductor."""
    return node.op.startswith("call") and bool(tensors_of(node)) and not (facts(node).is_opaque or is_handover(node))


def obstacle_in(node: Node) -> str | None:
    """Says why no region can hold the node, if none can."""
    known, tensors = facts(node), [each for source in (node, *node.all_input_nodes) for each in tensors_of(source)]
    if not node.op.startswith("call"):
        return "the graph holds no more"
    if subclasses := [type(each).__name__ for each in tensors if not is_plain(shard_of(each))]:
        return f"it has a {subclasses[0]}"
    if is_handover(node):
        return "it makes, unpacks or redistributes a DTensor"
    if any(placement.is_partial() for each in tensors for placement in getattr(each, "placements", ())):
        return "it has a partial DTensor, and so needs a collective"
    if is_barrier(node):
        return "it writes in place" if known.written else "it may write, or change a mode"
    if known.is_opaque and not known.mixes:
        return "it has a kernel of its own"
    if known.lacking or not tensors_of(node):
        return f"no step computes {known.lacking or 'it'}"
    if not all(hint(each.numel()) for each in tensors):
        return "its tensors are empty, or their sizes depend on data"
    if is_view(node):
        return None
    if known.picks and tensors[0].requires_grad:
        return "its gradient is a scatter, which Inductor fuses"
    for dtype in (each.dtype for each in tensors[: 2 if known.picks else None]):
        if dtype == torch.float64 or not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
            return f"no kernel takes {dtype_name(dtype)}"
    if len({each.device for each in tensors}) > 1:
        return "its tensors are on two devices"
    return (
        "`fallback_random` asks for torch's masks" if known.is_random and inductor("config:fallback_random") else None
    )


def is_stored_by_inductor(node: Node) -> bool:
    """Tests whether Inductor writes a node's result to memory even where one kernel reads it."""
    known = facts(node)
    if known.reduced is not None and not known.is_root and is_tensor(node.all_input_nodes[0]):
        return elements_of(node.all_input_nodes[0]) >= LEAST_STORED_SUM * elements_of(node)
    return known.tiles or not is_fusible(node)


def transposes_a_part(node: Node) -> bool:
    """Tests for a `cat` or a pad with a large part that is strided along the result's innermost axis."""
    if not facts(node).tiles or facts(node).joins or not is_tensor(node):
        return False
    whole = value_of(node)
    parts = [value_of(each) for each in node.all_input_nodes if 4 * elements_of(each) >= elements_of(node)]
    return any(
        hint(whole.stride(axis)) == 1 and hint(part.stride(axis)) > 1 and hint(part.size(axis)) > 1
        for part in parts
        if isinstance(part, torch.Tensor) and part.dim() == whole.dim()
        for axis in range(whole.dim())
    )


def view_chain(node: Node) -> list[Node]:
    """Returns the node that this is a view of, and then each view up to this one."""
    return [*view_chain(node.args[0]), node] if is_view(node) else [node]  # type: ignore[arg-type]


def source_of(node: Node) -> Node:
    """Returns the node that this is a view of, or else the node itself."""
    return source_of(node.args[0]) if passes_on(node) else node  # type: ignore[arg-type]


def readers_of(node: Node) -> list[Node]:
    """Returns its users, and those of its views."""
    return [reader for user in node.users for reader in (readers_of(user) if passes_on(user) else [user])]


def is_inlined_cast(node: Node) -> bool:
    """Tests for a widening cast that Inductor repeats in each reader, and never stores."""
    widens = facts(node).ops == ("_to_copy",) and bytes_of(node) > bytes_of(node.all_input_nodes[0])
    return widens and all(map(is_fusible, readers_of(node)))


def has_barrier(node: Node, last: Node) -> bool:
    """Tests for a barrier after one node, up to a later one."""
    while node is not last:
        if is_barrier(node := node.next):
            return True
    return False
