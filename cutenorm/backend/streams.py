"""Lays a transposed residual stream out in rows, wherever nothing can see its strides.

A sum has the layout of its first term. So a stream that starts as a convolution's transposed result, as in SigLIP and
Whisper, stays transposed through every layer, and each norm and add would transpose it again.
"""

from collections.abc import Sequence
from functools import partial

from torch.fx import Node

from .editing import insert_before
from .examples import fake_mode_of, hint, is_ever_written, is_plain, is_tensor, tensors_of, value_of
from .graph_nodes import facts, is_barrier, is_in_order, is_matrix_product, is_view, obstacle_in
from .norms import Norm

FEWEST_NORMS = 2  # One norm's kernel transposes its rows once in any case.


def only_reads_values(node: Node) -> bool:
    """Tests for a node that computes a new tensor, which has the same values whatever its inputs' strides are."""
    known, tensors = facts(node), [each for source in (node, *node.all_input_nodes) for each in tensors_of(source)]
    if not is_tensor(node) or is_barrier(node) or is_view(node) or known.written or not all(map(is_plain, tensors)):
        return False
    if is_matrix_product(node):
        return True
    # A copy for the sake of a layout would become an alias, and eager's dropout draws its mask in memory order.
    only_copies = not {"clone", "_to_copy"}.isdisjoint(known.ops) and len({each.dtype for each in tensors}) == 1
    return not (obstacle_in(node) or only_copies or known.is_random or known.tiles or known.joins or known.picks)


def is_transposed_step(node: Node) -> bool:
    """Tests for a pointwise step whose result has other strides than rows do."""
    is_pointwise = facts(node).reduced is None and not facts(node).is_opaque
    return is_pointwise and only_reads_values(node) and not is_in_order(node) and not is_ever_written(node)


def has_transposed_rows(norm: Norm) -> bool:
    x, known = value_of(norm.x), facts(norm.reduction)
    return not known.in_groups and known.reduced in [(-1,), (x.dim() - 1,)] and x.dim() > 1 and hint(x.stride(-1)) > 1


def stream_through(start: Node) -> set[Node]:
    """Returns the transposed steps of one shape that are connected to this node."""
    found, pending, shape = set[Node](), [start], [*map(hint, value_of(start).shape)]
    while pending:
        node = pending.pop()
        if node not in found and is_transposed_step(node) and [*map(hint, value_of(node).shape)] == shape:
            found.add(node)
            pending += [*node.users, *node.all_input_nodes]
    return found


def compute_in_rows(node: Node) -> None:
    example = value_of(node)
    for source in [each for each in node.all_input_nodes if is_tensor(each) and not is_in_order(each)]:
        node.replace_input_with(source, insert_before(node, "contiguous", source, trains=example.requires_grad))
    with fake_mode_of(example):
        node.meta["example_value"] = example.new_empty(example.shape).requires_grad_(example.requires_grad)


def compute_in_rows_and_restore(node: Node) -> None:
    """Gives the node's readers a copy that has the strides which they expect."""
    users, example = list(node.users), value_of(node)
    order = sorted(range(example.dim()), key=lambda axis: -hint(example.stride(axis)))
    compute_in_rows(node)
    insert = partial(insert_before, node.next, trains=example.requires_grad)
    copy = insert("contiguous", insert("permute", node, order))
    restored = insert("permute", copy, [*map(order.index, range(len(order)))])
    with fake_mode_of(example):  # Later views are of the old example.
        copy.meta["example_value"], restored.meta["example_value"] = example.permute(order), example
    for user in users:
        user.replace_input_with(node, restored)


def straighten(stream: set[Node]) -> None:
    """Gives each step one layout: rows if no reader could tell, and else its own."""
    readers = {user for node in stream for user in node.users}
    indifferent = stream | {each for each in readers if only_reads_values(each) and is_in_order(each)}
    hidden = {node for node in stream if indifferent.issuperset(node.users)}
    for node in sorted(stream):
        if node in hidden:
            compute_in_rows(node)
        elif not hidden.isdisjoint(node.all_input_nodes):
            compute_in_rows_and_restore(node)


def straighten_streams(norms: Sequence[Norm]) -> None:
    inputs = [norm.x for norm in norms if has_transposed_rows(norm)]
    while inputs:
        stream = stream_through(inputs[0])
        if sum(each in stream for each in inputs) >= FEWEST_NORMS:
            straighten(stream)
        inputs = [each for each in inputs[1:] if each not in stream]
