"""Corrects what a compiled forward saves for our backward kernels, and in which layout.

torch's rules for both assume that Inductor writes the backward's kernels, which read any layout and recompute freely.
"""

from collections.abc import Callable, Collection, Container
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..formula.text import from_text
from ..torch_private import INDUCTOR, PARTITIONER, is_dense, wrap
from .library import is_formula, is_formulas_result

IMAGE_RANK = 4


def holds_rows(node: Node) -> bool:
    """Tests for an operand or a result of a formula that works along the last axis."""
    calls: list[Any] = [*filter(is_formula, node.users), *(node.args[:1] if is_formulas_result(node) else ())]
    return any(not from_text(call.args[2]).groups for call in calls)


def save_as_rows(graph: Graph, taken_for_images: Container[Node]) -> None:
    """Keeps Inductor from saving rows channels-last, as it does every tensor with four axes near a convolution.

    It would copy ConvNeXt's permuted images, which have their channels last already, into a layout with no dense rows.
    """
    output = graph.output_node()
    saved: Any = output.args[0]
    if not isinstance(saved, tuple | list):
        return
    places = output.meta.get("user_visible_output_idxs", range(len(saved)))
    visible = [each for place, each in enumerate(saved) if place in places]
    for node in [each for each in output.all_input_nodes if each in taken_for_images and each not in visible]:
        example = node.meta.get("val")
        if isinstance(example, Tensor) and example.dim() == IMAGE_RANK and is_dense(example) and holds_rows(node):
            with graph.inserting_before(output), example.fake_mode:  # type: ignore[attr-defined]
                alias = graph.call_function(torch.ops.aten.alias.default, (node,))
                has_dense_rows = statically_known_true(example.stride(-1) == 1)
                alias.meta["val"] = example if has_dense_rows else example.new_empty(example.shape)
            output.replace_input_with(node, alias)


def is_step(node: Node) -> bool:
    """Tests for a view or a pointwise op that gives the same values again, and that no checkpoint has a policy for."""
    tags, is_view = getattr(node.target, "tags", ()), getattr(node.target, "is_view", False)
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return (is_view or is_pointwise) and "recompute" not in node.meta


def is_sum(node: Node) -> bool:
    return node.target is torch.ops.aten.add.Tensor


def starts_a_stream(node: Node, saved: Collection[Node]) -> bool:
    """Tests for a sum that can be computed from other saved tensors, of which none is a sum itself."""
    pending, seen = [node], set[Node]()
    while pending:
        if not is_step(step := pending.pop()):
            return False
        sources = set(step.all_input_nodes) - seen
        seen |= sources
        pending += sources.difference(saved)
    return is_sum(node) and not any(map(is_sum, seen.intersection(saved)))


def is_saved_only_for_us(node: Node) -> bool:
    return any(map(is_formula, node.users)) and all(each.op != "output" for each in node.users)


def without_first_sums(saved: list[Node]) -> list[Node]:
    """Recomputes a stream's first sum where its terms are saved anyway, as Inductor does for its own norms.

    Under a layer scale they are. Saving the sum too raised PoolFormer's peak memory by 6%.
    """
    found = set(saved)
    return [each for each in saved if not (is_saved_only_for_us(each) and starts_a_stream(each, found))]


def correct_what_is_saved() -> None:
    def find_images(original: Callable[..., Any], lowering: Any) -> Any:
        save_as_rows(lowering.module.graph, found := original(lowering))
        return found

    def choose_saved(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return without_first_sums(original(*arguments, **keywords))

    wrap(f"{INDUCTOR}.graph:GraphLowering", "find_nodes_prefer_channels_last", find_images)
    wrap(PARTITIONER, "choose_saved_values_set", choose_saved)
