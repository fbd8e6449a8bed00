"""Keeps Inductor from padding buffers before our ops that it would not pad before its own norms.

Inductor pads nothing that leads to a convolution, but its search stops at a custom op. A Conformer's softmax was then
padded, and so could not overwrite its scores, which raised the peak memory by 29%.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from ..torch_private import INDUCTOR, wrap
from .library import is_formula, is_formulas_result

CONVOLUTIONS = (torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default)


def passes_density_on(node: Node) -> bool:
    """Tests for a node that Inductor's search crosses, or would cross if our op were a norm of its own."""
    return is_formulas_result(node) or (hasattr(node.target, "tags") and torch.Tag.reduction not in node.target.tags)


def mark_dense_operands(graph: Graph) -> None:
    """Marks the operands of each formula that leads to a convolution. Inductor's search goes on from the marks."""
    dense = set[Node]()
    for node in reversed(graph.nodes):
        if node in dense or node.target in CONVOLUTIONS:
            dense.update(sources := [*filter(passes_density_on, node.all_input_nodes)])
            for source in sources if is_formula(node) else ():
                source.meta["dislike_padding"] = True


def extend_inductors_search() -> None:
    def mark_nodes(original: Callable[..., Any], graph: Graph, *arguments: Any, **keywords: Any) -> Any:
        mark_dense_operands(graph)
        return original(graph, *arguments, **keywords)

    wrap(f"{INDUCTOR}.graph:", "mark_nodes_dislike_padding", mark_nodes)
