"""Adds calls to a graph of Dynamo's, each with its example."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, map_arg

from .examples import fake_mode_of, tensors_of, value_of


def compute_example(node: Node, trains: bool) -> None:
    """Computes the example value of a new node. `trains` says whether gradients are on at the node."""
    call: Any = map_arg((node.args, node.kwargs), value_of)
    arguments, keywords = call
    function: Any = getattr(type(arguments[0]), node.target) if isinstance(node.target, str) else node.target
    first = next(tensor for source in node.all_input_nodes for tensor in tensors_of(source))
    with fake_mode_of(first), torch.set_grad_enabled(trains):
        node.meta["example_value"] = function(*arguments, **keywords)


def insert_before(place: Node, target: Callable[..., Any] | str, *arguments: Any, trains: bool) -> Node:
    """Adds a call to the graph, just before `place`. A string names a method."""
    with place.graph.inserting_before(place):
        node = place.graph.create_node("call_method" if isinstance(target, str) else "call_function", target, arguments)
    compute_example(node, trains)
    return node
