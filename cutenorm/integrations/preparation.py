"""Rewrites of Dynamo's graph that change no value, and show each norm's neighbours as Inductor will see them."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from .graph_nodes import (
    ACTIVATIONS,
    CASTS,
    CONVOLUTIONS,
    PRODUCTS,
    REDUCTIONS,
    aliases,
    argument,
    is_barrier,
    is_plain,
    is_tensor,
    is_view,
    name_of,
    value_of,
    writes,
)

OUT_OF_PLACE = {"iadd": operator.add, "isub": operator.sub, "imul": operator.mul, "itruediv": operator.truediv}
HALVES = (torch.float16, torch.bfloat16)


def replace_uses(node: Node, value: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda each: value if each is node else each)


def insert_before(place: Node, target: Callable[..., Any] | str, *arguments: Any) -> Node:
    """A string names a method."""
    with place.graph.inserting_before(place):
        node = place.graph.create_node("call_method" if isinstance(target, str) else "call_function", target, arguments)
    examples = map_arg(arguments, value_of)
    with examples[0].fake_mode:
        node.meta["example_value"] = (getattr(torch.Tensor, target) if isinstance(target, str) else target)(*examples)
    return node


def fix_widths(graph: Graph) -> None:
    """A kernel is for one width, so the graph is tied to the size of each axis that a norm reduces."""
    for node in (each for each in graph.nodes if name_of(each) in REDUCTIONS and each.args and is_tensor(each.args[0])):
        name, x = name_of(node), value_of(node.args[0])
        if name in ("layer_norm", "rms_norm"):
            sizes = x.shape[-len(value_of(argument(node, 1, "normalized_shape"))) :]
        elif name in ("group_norm", "instance_norm"):
            sizes = x.shape[1:2]
        else:
            axis = argument(node, 2 if "norm" in name else 1, "dim", 1 if name == "normalize" else None)
            axis = axis[0] if isinstance(axis, tuple | list) and len(axis) == 1 else axis
            is_last = axis in (-1, x.dim() - 1)
            sizes = [x.shape[axis]] if type(axis) is int and x.dim() and (is_last or name == "normalize") else []
        for size in (each for each in sizes if isinstance(each, torch.SymInt) and each.node.has_hint()):
            guard_scalar(size)


def fold_sizes(graph: Graph) -> None:
    """So that asking an intermediate result for its size does not count as needing it."""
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
        if is_size and name_of(node) in ("size", "getitem") and not node.users:
            graph.erase_node(node)


def drop_idle_steps(graph: Graph) -> None:
    """A tensor with two names would be read twice."""
    for node in [each for each in graph.nodes if name_of(each) in CASTS | {"dropout"} and is_view(each)]:
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


def write_nothing_in_place(graph: Graph) -> None:
    """Where nothing else can see the tensor that is written."""
    for node in (each for each in graph.nodes if writes(each) and each.args and isinstance(each.args[0], Node)):
        name, target = name_of(node), node.args[0]
        is_fresh = target.op.startswith("call") and not any(aliases(target, each) for each in target.all_input_nodes)
        others = [value_of(each) for each in node.all_input_nodes if is_tensor(each)]
        if not is_fresh or len(target.users) > 1 or not is_plain(others[0]) or len({each.dtype for each in others}) > 1:
            continue
        if name in OUT_OF_PLACE:
            node.target = OUT_OF_PLACE[name]
        elif name in ACTIVATIONS:
            node.args, node.kwargs = node.args[:1], {}
        else:
            continue
        with others[0].fake_mode:
            target.meta["example_value"] = others[0].clone()  # later views are of the old one


def show_autocasts_casts(graph: Graph) -> None:
    """Of a product's first operand, which a norm before it can then store in 16 bits."""
    casts: dict[tuple[Node, torch.dtype], Node] = {}
    for node in list(graph.nodes):
        if is_barrier(node):
            casts.clear()
        elif name_of(node) in PRODUCTS and is_tensor(node) and node.args and is_tensor(x := node.args[0]):
            dtype = value_of(node).dtype
            if is_plain(value_of(x)) and value_of(x).dtype == torch.float32 and dtype in HALVES:
                casts[x, dtype] = casts.get((x, dtype)) or insert_before(node, "to", x, dtype)
                node.update_arg(0, casts[x, dtype])


def split_off_biases(graph: Graph) -> None:
    """On a GPU, torch and Inductor both add a convolution's bias in a step of its own."""
    for node in [each for each in graph.nodes if name_of(each) in CONVOLUTIONS and len(each.args) > 2]:
        y, bias = value_of(node), node.args[2]
        if is_tensor(bias) and is_plain(y) and y.dim() == value_of(node.args[1]).dim():
            users, place = list(node.users), node.next
            lined_up = insert_before(place, operator.getitem, bias, (slice(None), *[None] * (y.dim() - 2)))
            lined_up = lined_up if value_of(bias).dtype == y.dtype else insert_before(place, "to", lined_up, y.dtype)
            total = insert_before(place, operator.add, node, lined_up)
            node.meta["example_value"], total.meta["example_value"] = value_of(total), y  # later views are of y
            node.update_arg(2, None)
            for user in users:
                user.replace_input_with(node, total)
            repeat_for_group_norm(total)


def repeat_for_group_norm(total: Node) -> None:
    """With an add of its own, a GroupNorm need not store the sum beside its result, which is a third image in memory.

    In training the one sum stays, since the backward kernel then adds up its gradients.
    """
    norm = min(total.users, default=total)
    if name_of(norm) == "group_norm" and len(total.users) > 1 and not value_of(total).requires_grad:
        node = total.next
        while node is not norm and not is_barrier(node):
            node = node.next
        if node is norm:
            norm.replace_input_with(total, insert_before(norm, operator.add, *total.args))


def prepare(graph: Graph) -> None:
    fix_widths(graph)
    fold_sizes(graph)
    drop_idle_steps(graph)
    write_nothing_in_place(graph)
    show_autocasts_casts(graph)
    split_off_biases(graph)
