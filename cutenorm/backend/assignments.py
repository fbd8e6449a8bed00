"""Turns assignments to the slices of a new tensor into a `cat` or a `stack`, which writes nothing in place.

Models spell RoPE so: they fill an empty tensor's even and odd columns, or replace the rows of the image tokens.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from .editing import compute_example, insert_before
from .examples import aliases, is_plain, is_tensor, value_of
from .graph_nodes import facts, is_barrier, is_view


class Assignment(NamedTuple):
    node: Node
    axis: int
    entries: range

    @property
    def value(self) -> Any:
        return self.node.args[2]


def assignment_of(node: Node) -> Assignment | None:
    """Reads `target[index] = value`, if that slices one axis of a fixed size and the value has the slice's shape."""
    if node.op != "call_function" or node.target is not operator.setitem or not is_tensor(node.args[2]):
        return None
    target, value = value_of(node.args[0]), value_of(node.args[2])
    index: list[Any] = list(node.args[1]) if isinstance(node.args[1], tuple) else [node.args[1]]
    if not (is_plain(target) and is_plain(value)) or not all(each is ... or type(each) is slice for each in index):
        return None
    if ... in index:
        index[index.index(...) : index.index(...) + 1] = [slice(None)] * (target.dim() - len(index) + 1)
    cuts = [(axis, each) for axis, each in enumerate(index) if each != slice(None)]
    if len(cuts) != 1 or target.device != value.device:
        return None
    ((axis, cut),) = cuts
    if not all(each is None or type(each) is int for each in (cut.start, cut.stop, cut.step, target.shape[axis])):
        return None
    entries = range(target.shape[axis])[cut]
    fits = repr([*target.shape[:axis], len(entries), *target.shape[axis + 1 :]]) == repr([*value.shape])
    return Assignment(node, axis, entries) if fits and entries else None


def views_of(node: Node) -> list[Node]:
    return [view for user in node.users if is_view(user) for view in (user, *views_of(user))]


def is_private(target: Node, writes: Sequence[Node]) -> bool:
    """Tests whether the target is a new tensor, of which no view outlives the assignments or is assigned to it."""
    last, node = writes[-1], target
    if not target.op.startswith("call") or any(aliases(target, each) for each in target.all_input_nodes):
        return False
    while node is not last:
        if node not in writes and (is_barrier(node) or facts(node).written):
            return False
        node = node.next
    earlier = [each for each in views_of(target) if each < last]
    return all(user < writes[0] for view in earlier for user in view.users) and writes[0].args[2] is not target


def joined(target: Node, assignments: Sequence[Assignment]) -> Node | None:
    """Adds the nodes that compute what the target holds after the assignments."""
    example, (last, axis, entries) = value_of(target), assignments[-1]
    insert, size = partial(insert_before, last, trains=example.requires_grad), example.shape[axis]
    ordered = sorted(assignments, key=lambda each: each.entries.start)

    def values() -> list[Node]:
        return [
            each.value if value_of(each.value).dtype == example.dtype else insert("to", each.value, example.dtype)
            for each in ordered
        ]

    if any(each.axis != axis for each in assignments):
        return None
    if [each.entries for each in ordered] == [range(0, size, 2), range(1, size, 2)] and size % 2 == 0:
        return insert("flatten", insert(torch.stack, values(), axis + 1), axis, axis + 1)
    if [entry for each in ordered for entry in each.entries] == list(range(size)):
        return insert(torch.cat, values(), axis)
    if len(assignments) > 1 or entries.step != 1 or "empty_like" in facts(target).ops:
        return None
    before, after = (
        [insert("narrow", target, axis, start, stop - start)] if start < stop else []
        for start, stop in ((0, entries.start), (entries.stop, size))
    )
    return insert(torch.cat, [*before, *values(), *after], axis)


def join_assignments(graph: Graph) -> None:
    for target in dict.fromkeys(node.args[0] for node in graph.nodes if assignment_of(node)):
        assignments = [
            found for user in sorted(target.users) if (found := assignment_of(user)) and user.args[0] is target
        ]
        writes, example = [each.node for each in assignments], value_of(target)
        is_read_between = any(writes[0] < user < writes[-1] and user not in writes for user in target.users)
        # Under no_grad an assignment leaves its target's gradient as it was, which a `cat` would not.
        is_one_mode = all(value_of(each.value).requires_grad == example.requires_grad for each in assignments)
        if is_read_between or not is_one_mode or not example.is_contiguous() or not is_private(target, writes):
            continue
        if (result := joined(target, assignments)) is None or repr(value_of(result).stride()) != repr(example.stride()):
            continue
        # Later views are of the old example, so the result takes that over, and the target gets a new one.
        target.replace_all_uses_with(result, lambda user: user > writes[-1])  # noqa: B023
        for node in writes:
            graph.erase_node(node)
        earlier = sorted(views_of(target))
        with example.fake_mode:
            target.meta["example_value"] = torch.empty_like(example, requires_grad=example.requires_grad)
        for view in earlier:
            compute_example(view, example.requires_grad)
        for node in (result, *result.all_input_nodes[:1]) if is_view(result) else (result,):
            with example.fake_mode:
                node.meta["example_value"] = example if node is result else example.view(value_of(node).shape)
        if not target.users and facts(target).ops == ("empty_like",):  # It would count as a reader of its argument.
            graph.erase_node(target)
