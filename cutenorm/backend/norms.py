"""Finds the norms of a graph: a reduction, then a square root, and then a step that scales the reduced tensor."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch.fx import Graph, Node

from .examples import elements_of, is_tensor
from .graph_nodes import facts

MOST_STEPS = 8  # No more nodes than this lie between a norm's reduction, its root and its scaling.


class Norm(NamedTuple):
    reduction: Node
    root: Node  # It is the same node where one op does both.
    is_rotation: bool = False  # It stands for a rotation with no norm, and both nodes are the op that joins its pairs.

    @property
    def x(self) -> Node:
        """Returns the node that is reduced, or a rotation's own."""
        return self.reduction if self.is_rotation else next(filter(is_tensor, self.reduction.all_input_nodes))


def nearby(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Yields the nodes that `start` reaches through tensors of its own size, nearest first."""
    front, seen = [start], {start}
    for _ in range(MOST_STEPS):
        found = [each for node in front for each in neighbours(node) if each not in seen and not facts(each).is_opaque]
        seen.update(found)
        yield from found
        front = [each for each in found if elements_of(each) == elements_of(start)]


def norm_with_root(root: Node) -> Norm | None:
    earlier = (root, *nearby(root, lambda node: node.all_input_nodes if facts(node).reduced is None else ()))
    reduction = next((each for each in earlier if facts(each).reduced is not None), None)
    if reduction is None or (reduction is not root and facts(reduction).is_root):
        return None
    size = elements_of((norm := Norm(reduction, root)).x)
    is_scaled = any(elements_of(each) == size for each in (root, *nearby(root, lambda node: node.users)))
    return norm if is_scaled and (reduction is root or elements_of(root) < size) else None


def norms_in(graph: Graph) -> list[Norm]:
    return [norm for node in graph.nodes if facts(node).is_root and node.users and (norm := norm_with_root(node))]


def rotations_in(graph: Graph) -> list[Norm]:
    """Finds the ops that may join the pairs of a rotation."""
    joins = [node for node in graph.nodes if facts(node).joins and node.users]
    return [Norm(node, node, True) for node in joins if facts(node).ops != ("cat",) or len(node.all_input_nodes) == 2]
