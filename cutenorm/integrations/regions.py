"""The sets of nodes round a norm that one kernel might compute, and what each would cost in memory traffic."""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from torch.fx import Graph, Node

from .graph_nodes import (
    JOINS,
    REDUCTIONS,
    bytes_of,
    elements_of,
    is_barrier,
    is_fusible,
    is_takeable,
    is_tensor,
    is_view,
    name_of,
    readers_of,
    source_of,
)

MOST_BEFORE, MOST_AFTER = 16, 96  # nodes on either side of a norm's first reduction
GROUPED = {"group_norm", "instance_norm"}


@dataclass(frozen=True)
class Region:
    nodes: tuple[Node, ...]  # in the graph's order

    @cached_property
    def inputs(self) -> list[Node]:
        members = set(self.nodes)
        return list({source: None for node in self.nodes for source in node.all_input_nodes if source not in members})

    @cached_property
    def outputs(self) -> list[Node]:
        members = set(self.nodes)
        return [node for node in self.nodes if not members.issuperset(node.users)]

    @cached_property
    def names(self) -> set[str]:
        return set(map(name_of, self.nodes))

    @cached_property
    def first_reader(self) -> Node:
        """The launch goes just before it."""
        return min(user for node in self.outputs for user in node.users if user not in self.nodes)

    @property
    def can_be_placed(self) -> bool:
        """After all of its inputs, and before all that needs its outputs."""
        return bool(self.outputs) and all(map(is_tensor, self.outputs)) and max(self.inputs) < self.first_reader

    def joined(self, other: "Region") -> "Region":
        return Region(tuple(sorted({*self.nodes, *other.nodes})))


def is_read_in_part(node: Node) -> bool:
    """As a ViT's last norm is, at its class token."""
    return all(map(is_view, node.users)) and 2 * sum(map(elements_of, node.users)) < elements_of(node)


def trimmed(nodes: Iterable[Node]) -> Region:
    """Without the views at its edges, which cost nothing where they are."""
    kept: dict[Node, None] = {}
    for node in sorted(nodes):
        if not is_view(node) or node.args[0] in kept:
            kept[node] = None
    for node in reversed(list(kept)):
        if is_view(node) and not any(user in kept for user in node.users):
            del kept[node]
    return Region(tuple(kept))


class Neighbourhood:
    """Of a norm's first reduction."""

    def __init__(self, seed: Node, refused: Container[Node], outer: Mapping[Node, Node]) -> None:
        """`outer` gives what each placeholder of a checkpoint's graph stands for."""
        self.refused, self.outer = refused, outer
        self.size = elements_of(seed.all_input_nodes[0])
        self.after, self.later = [seed], set[Node]()
        start, stop = seed.prev, None
        while start.op != "root" and not is_barrier(start):
            start = start.prev
        self.start = start.next
        # What needs the norm and cannot join it; and of that, what has to wait for a kernel that is not Inductor's.
        members, outside, node = {seed}, set[Node](), seed.next
        while node.op != "root":
            stop, sources = stop or (node if is_barrier(node) else None), node.all_input_nodes
            if not self.later.isdisjoint(sources):
                self.later.add(node)
            elif not outside.isdisjoint(sources) or not members.isdisjoint(sources):
                if not stop and outside.isdisjoint(sources) and self.may_take(node) and len(members) < MOST_AFTER:
                    members.add(node)
                    self.after.append(node)
                else:
                    (outside if is_fusible(node) else self.later).add(node)
            node = node.next

    def may_take(self, node: Node) -> bool:
        return node not in self.refused and is_takeable(node)

    def is_large(self, node: Node) -> bool:
        return 2 * elements_of(node) >= self.size

    def with_sources(self, after: list[Node], first: Node | None = None) -> set[Node]:
        """Large ones from `first` on. Small ones, such as `1 + weight`, if nothing else needs them."""
        found, pending = set(after), {source for node in after for source in node.all_input_nodes}
        while pending:
            pending.remove(node := max(pending))
            if node in found or node < self.start or not self.may_take(node):
                continue
            if (not first or node >= first) if self.is_large(node) else found.issuperset(node.users):
                found.add(node)
                pending.update(node.all_input_nodes)
        return found

    def regions(self) -> Iterator[Region]:
        sources = sorted(self.with_sources(self.after).difference(self.after))
        firsts = [node for node in sources if self.is_large(node) and not is_view(node)][-MOST_BEFORE:]
        counts = [index + 1 for index, node in enumerate(self.after) if self.is_large(node) and not is_view(node)]
        for count, first in product(counts, [*firsts, self.after[-1].next]):
            yield trimmed(self.with_sources(self.after[:count], first))

    def added_traffic(self, region: Region) -> int:
        """The bytes that cross its edges to or from steps with which Inductor would have fused the norm."""
        total, members = 0, set(region.nodes)
        sources = {node: source_of(node) for node in region.inputs if self.is_large(node)}
        last_product = max((each for each in sources.values() if not is_fusible(each)), default=None)
        for node, source in sources.items():
            others = [each for each in readers_of(source) if each not in members]
            if last_product and any(each <= last_product for each in others):
                continue  # an earlier kernel has needed it, as it has a residual
            if is_fusible(source_of(self.outer.get(source, source))):
                total += bytes_of(node) * (1 if others or source in self.outer else 2)
        for node in filter(self.is_large, region.outputs):
            readers = [each for each in readers_of(node) if each not in members]
            at_once = [is_fusible(each) and each not in self.later for each in readers]
            total += bytes_of(node) * (any(at_once) + all(at_once))
            if is_read_in_part(node):
                total += bytes_of(node)  # we would store all of it, and need its gradient, mostly zeros, in memory
        if region.names & GROUPED:  # it reads a second stream twice, and keeps it alive where Inductor adds in place
            total += 2 * sum(sorted(map(bytes_of, sources))[:-1])
        return total

    def allowance(self, region: Region) -> int:
        """Inductor reads x again for a rotation's partners; for GroupNorm it does, and copies x to another layout."""
        largest = max(map(bytes_of, filter(self.is_large, region.inputs)), default=0)
        return 2 * largest if region.names & (JOINS | GROUPED) else 0

    def worthwhile_regions(self) -> list[Region]:
        """The best first."""
        added = {each: self.added_traffic(each) for each in dict.fromkeys(self.regions()) if each.can_be_placed}
        paying = [region for region in added if added[region] <= self.allowance(region)]
        return sorted(paying, key=lambda region: (added[region], -len(region.nodes)))


def first_reductions(graph: Graph) -> Iterator[Node]:
    """The graph may change between two of them."""
    for node in list(graph.nodes):
        if name_of(node) in REDUCTIONS and node.users and is_takeable(node):
            yield node
