"""What the pass must know of DTensors. A region of them is found on their whole shapes, as any other is.

It is taken only if none of its tensors is partial, and if our op gives its results the placements that torch gave them.
"""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from ..torch_private import is_from_local
from ..tracing.assembly import Program
from ..tracing.errors import FusionError
from ..tracing.programs import needs_a_gather, run_program
from .editing import insert_before
from .examples import fake_mode_of, is_dtensor, is_ever_written, is_tensor, value_of
from .graph_nodes import is_barrier


def check_placements(program: Program, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
    """Runs a program on the examples of its inputs, and compares the results with the graph's."""
    examples = [value_of(each) for each in inputs]
    if not any(map(is_dtensor, examples)):
        return
    with fake_mode_of(examples[0]), torch.no_grad():
        if reason := needs_a_gather(program, examples):
            raise FusionError(reason)
        results = run_program(program, examples)
    if [each.placements for each in results] != [value_of(each).placements for each in outputs]:
        raise FusionError("its results would have other placements than torch gives them")


def is_sum_of_shards(node: Node, total: Node) -> bool:
    """Tests whether `node` makes a sharded DTensor of `total`, an unread sum of two tensors like it."""
    if total.target is not operator.add or total.kwargs or min(total.users) is not node:
        return False
    tensors = [total, *total.args]
    if not all(map(is_tensor, tensors)) or any(map(is_ever_written, tensors)):  # type: ignore[arg-type]
        return False
    between = total.next
    while between is not node and not is_barrier(between):
        between = between.next
    layouts = {repr((each.shape, each.stride(), each.dtype)) for each in map(value_of, tensors)}
    return between is node and len(layouts) == 1 and all(each.is_shard() for each in value_of(node).placements)


def add_as_dtensors(graph: Graph) -> None:
    """Moves a residual add behind the `from_local` by which sequence parallelism hands its sum to a norm.

    That call is a barrier, and would keep the add out of the norm's kernel.
    """
    for node in [each for each in graph.nodes if is_from_local(each.target) and each.args]:
        total, example = node.args[0], value_of(node)
        if not is_sum_of_shards(node, total):
            continue
        terms, trains = [], example.requires_grad
        layout = {name: getattr(example, name) for name in ("device_mesh", "placements", "shape")}
        for term in total.args:
            with graph.inserting_before(node):
                terms.append(graph.node_copy(node, lambda each: term if each is total else each))  # noqa: B023
            with fake_mode_of(example), torch.set_grad_enabled(trains):
                sharded = type(example).from_local(value_of(term), **layout, stride=example.stride())
            terms[-1].meta["example_value"] = sharded
        new_total = insert_before(node, operator.add, *terms, trains=trains)
        new_total.meta["example_value"] = example  # Later views are of that one.
        node.replace_all_uses_with(new_total)
        graph.erase_node(node)
        if total.users:
            total.replace_all_uses_with(insert_before(min(total.users), "to_local", new_total, trains=trains))
        graph.erase_node(total)
