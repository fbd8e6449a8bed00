"""Edits that change no result, and that show each norm's neighbours as Inductor will see them.

They touch only nodes whose target is a known function of torch's, or whose facts show that they do nothing.
"""

import operator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, has_static_value

from .assignments import join_assignments
from .dtensors import add_as_dtensors
from .editing import compute_example, insert_before
from .examples import aliases, is_ever_written, is_plain, is_tensor, tensors_of, value_of
from .graph_nodes import OURS, facts, is_barrier, is_inlined_cast, is_view, readers_of

CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
TRANSPOSED_CONVOLUTIONS = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
# Autocast casts the first argument of each of these to its own dtype.
PRODUCTS = (F.linear, torch.matmul, operator.matmul, torch.mm, torch.bmm, *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)
HALVES = (torch.float16, torch.bfloat16)


def calls(node: Node, functions: tuple[Any, ...]) -> bool:
    is_listed = node.op == "call_function" and any(node.target is each for each in functions)
    return is_listed and bool(node.args) and not is_barrier(node)


def replace_uses(node: Node, value: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda each: value if each is node else each)


def fold_sizes(graph: Graph) -> None:
    """Takes each size from the first node that has it, so that asking a result's size is no use of the result."""
    first: dict[Any, Node] = {}
    for node in list(graph.nodes):
        value = value_of(node)
        if isinstance(value, torch.SymInt) and node.op != "placeholder" and has_static_value(value):
            replace_uses(node, int(value))
        elif isinstance(value, torch.SymInt):
            replace_uses(node, first.setdefault(value.node.expr, node))
        elif type(value) is int and node.op != "placeholder":
            replace_uses(node, value)
        elif isinstance(value, torch.Size):
            sizes: list[Any] = list(value)
            known = [int(size) if has_static_value(size) else first.get(size.node.expr) for size in sizes]
            replace_uses(node, node if None in known else tuple(known))
    for node in reversed(list(graph.nodes)):
        is_size = isinstance(value_of(node), int | torch.SymInt | torch.Size)
        if is_size and node.target in ("size", operator.getitem) and not node.users:
            graph.erase_node(node)


def views_of(node: Node) -> list[Node]:
    """Returns its views, each before its own. One whose place depends on data cannot be computed a second time."""
    views = [each for each in node.users if is_view(each) and not has_free_unbacked_symbols(value_of(each))]
    return [each for view in views if view.args[0] is node for each in (view, *views_of(view))]


def drop_idle_steps(graph: Graph) -> None:
    """Removes the steps that return their input. A tensor with two names would be read twice.

    Dynamo's example of a dropout that is off is a copy, so its views need new examples to show what they alias.
    """
    for node in [each for each in graph.nodes if is_view(each)]:
        if facts(node).is_idle or value_of(node) is value_of(node.args[0]):
            views_of_a_copy = [] if aliases(node, node.args[0]) else views_of(node)
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
            for view in views_of_a_copy:
                compute_example(view, any(each.requires_grad for each in tensors_of(view)))


def only_repeats(node: Any) -> bool:
    """Tests for a view or an expansion of one tensor that has one reader, and to which nothing writes."""
    if not node.op.startswith("call") or is_barrier(node) or facts(node).computes or len(node.users) > 1:
        return False
    tensors = [each for each in node.all_input_nodes if not isinstance(value_of(each), torch.SymInt)]
    return is_tensor(node) and tensors == [node.args[0]] and is_tensor(tensors[0]) and not is_ever_written(tensors[0])


def show_autocasts_casts(graph: Graph) -> None:
    """Spells out the casts of a product's operands, which a norm before it can then store in 16 bits.

    A cast goes ahead of the steps that only repeat a tensor, as grouped-query attention does with K.
    """
    for node in [each for each in graph.nodes if calls(each, (*PRODUCTS, F.scaled_dot_product_attention))]:
        y = value_of(node)
        for place, x in enumerate(node.args[: 1 if calls(node, PRODUCTS) else 2]):
            if value_of(x).dtype != torch.float32 or y.dtype not in HALVES or not is_plain(y):
                continue
            chain = [node]
            while node.args.count(node.args[place]) == 1 and only_repeats(x) and not is_ever_written(x):
                chain, x = [x, *chain], x.args[0]  # type: ignore[list-item, union-attr]
            trains = [value_of(each).requires_grad for each in chain]
            chain[0].update_arg(0 if chain[1:] else place, insert_before(chain[0], "to", x, y.dtype, trains=trains[0]))
            for each, flag in zip(chain[:-1], trains, strict=False):
                compute_example(each, flag)


def merge_equal_casts(graph: Graph) -> None:
    """Merges equal casts of one tensor, which only a write or the graph's caller could tell apart.

    A norm's result would be stored once for each. But a stream that is widened for a norm, and again for a later add,
    is cheaper to widen twice than to store in fp32.
    """
    casts: dict[tuple[Any, ...], Node] = {}
    for node in list(graph.nodes):
        if is_barrier(node) or facts(node).written:
            casts.clear()
        elif facts(node).ops == ("_to_copy",) and not is_ever_written(node):
            if is_inlined_cast(node) or any(each.op == "output" or is_barrier(each) for each in readers_of(node)):
                continue
            example = value_of(node)
            first = casts.setdefault((node.args[0], example.dtype, example.device, str(example.stride())), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def split_off_biases(graph: Graph) -> None:
    """Turns a convolution's bias into an add, which a norm's kernel can take.

    On a GPU, torch and Inductor both add a convolution's bias in a step of its own.
    """
    for node in [each for each in graph.nodes if calls(each, CONVOLUTIONS) and len(each.args) > 2]:
        y, bias = value_of(node), node.args[2]
        if is_tensor(bias) and is_plain(y) and y.dim() == value_of(node.args[1]).dim():
            users, insert = list(node.users), partial(insert_before, node.next, trains=y.requires_grad)
            lined_up = insert(operator.getitem, bias, (slice(None), *[None] * (y.dim() - 2)))
            total = insert(
                operator.add, node, lined_up if value_of(bias).dtype == y.dtype else insert("to", lined_up, y.dtype)
            )
            node.meta["example_value"], total.meta["example_value"] = value_of(total), y  # Later views are of y.
            node.update_arg(2, None)
            for user in users:
                user.replace_input_with(node, total)
            repeat_for_group_norm(total)


def repeat_for_group_norm(total: Node) -> None:
    """Repeats an add for the GroupNorm that reads it.

    With an add of its own, a GroupNorm need not store the sum beside its result, which is a third image in memory.

    In training the one sum stays, since the backward kernel then adds up its gradients.
    """
    norm = min(total.users, default=total)
    if facts(norm).in_groups and len(total.users) > 1 and not value_of(total).requires_grad:
        node = total.next
        while node is not norm and not is_barrier(node):
            node = node.next
        if node is norm:
            norm.replace_input_with(total, insert_before(norm, operator.add, *total.args, trains=False))


def merge_equal_views(graph: Graph) -> None:
    """Merges the equal views of each constant, such as a rotation's table.

    Two that are spelled out separately would look like two tables. And Inductor counts each view of a complex tensor as
    memory that is never freed, after which it keeps idle buffers in the belief that the peak comes later.
    """
    views: dict[tuple[Any, str], Node] = {}
    constants = set[Any]()  # Our own views have no examples to ask.
    for node in [each for each in graph.nodes if is_view(each) or each.meta.get(OURS) == "view"]:
        base, own = node.args[0], tensors_of(node)
        is_constant = is_tensor(base) and not any(each.requires_grad for each in (value_of(base), *own))
        if (base in constants or is_constant) and not is_ever_written(base) and not is_returned(node):
            constants.add(first := views.setdefault((node.target, repr((node.args, node.kwargs))), node))
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def is_returned(node: Node) -> bool:
    return any(each.op == "output" for each in node.users)


def prepare(graph: Graph) -> None:
    fold_sizes(graph)
    drop_idle_steps(graph)
    merge_equal_views(graph)
    join_assignments(graph)
    add_as_dtensors(graph)
    show_autocasts_casts(graph)
    merge_equal_casts(graph)
    split_off_biases(graph)
