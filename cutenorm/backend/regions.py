"""The sets of nodes round a norm that one kernel might compute, and what each would cost in memory traffic."""

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch
from torch.fx import Node

from ..tuning.forward import FEW_ELEMENTS
from .descendants import Descendants
from .examples import bytes_of, elements_of, hint, is_tensor, tensors_of, value_of
from .graph_nodes import (
    facts,
    has_barrier,
    is_fusible,
    is_inlined_cast,
    is_stored_by_inductor,
    is_view,
    name_of,
    obstacle_in,
    readers_of,
    source_of,
    transposes_a_part,
    view_chain,
)
from .norms import Norm
from .report import Stop

MOST_BEFORE = 16  # A region has at most this many large nodes before a reduction.


@dataclass(frozen=True)
class Region:
    nodes: tuple[Node, ...]  # They are in the graph's order.
    # These are views of its inputs that stay in the graph. They show the recogniser that two slices are of one tensor.
    borrowed: tuple[Node, ...] = ()

    @cached_property
    def steps(self) -> list[Node]:
        return sorted({*self.borrowed, *self.nodes})

    @cached_property
    def inputs(self) -> list[Node]:
        members = set(self.steps)
        return list({source: None for node in self.steps for source in node.all_input_nodes if source not in members})

    @cached_property
    def outputs(self) -> list[Node]:
        members = set(self.nodes)
        return [node for node in self.nodes if not members.issuperset(node.users)]

    @property
    def in_groups(self) -> bool:
        return any(facts(node).in_groups for node in self.nodes)

    @property
    def rotates(self) -> bool:
        return any(facts(node).joins for node in self.nodes)

    @property
    def trains(self) -> bool:
        return any(tensor.requires_grad for node in self.outputs for tensor in tensors_of(node))

    @cached_property
    def first_reader(self) -> Node:
        """Returns the first node outside the region that reads one of its results. The launch goes just before that."""
        return min(user for node in self.outputs for user in node.users if user not in self.nodes)

    @property
    def can_be_placed(self) -> bool:
        """Tests whether its launch fits after its inputs and before its readers, with no barrier among its nodes."""
        if has_barrier(self.nodes[0], self.nodes[-1]):
            return False
        are_floats = all(is_tensor(each) and value_of(each).dtype != torch.bool for each in self.outputs)
        return bool(self.outputs) and are_floats and max(self.inputs) < self.first_reader

    def joined(self, other: "Region") -> "Region":
        return Region(tuple(sorted({*self.nodes, *other.nodes})), tuple(sorted({*self.borrowed, *other.borrowed})))


def is_read_in_part(node: Node) -> bool:
    """Tests whether only a small part of a result is read, as a ViT reads its last norm only at the class token."""
    return all(map(is_view, node.users)) and 2 * sum(map(elements_of, node.users)) < elements_of(node)


def may_be_last(node: Node) -> bool:
    """Tests for a node that computes something, or that turns a complex product into the reals that a kernel stores."""
    return not is_view(node) or facts(node).ops == ("view_as_real",)


def trimmed(nodes: Iterable[Node]) -> Region:
    """Returns a region of these nodes without the views at its edges, which cost nothing where they are."""
    kept: dict[Node, None] = {}
    for node in sorted(nodes):
        if not is_view(node) or node.args[0] in kept:
            kept[node] = None
    for node in reversed(list(kept)):
        if not may_be_last(node) and not any(user in kept for user in node.users):
            del kept[node]
    return Region(tuple(kept))


class Neighbourhood:
    """The nodes round a norm that a region could hold, other than the `refused` ones."""

    def __init__(self, norm: Norm, refused: Container[Node], start: Node) -> None:
        """`start` is the first node after the last barrier before the norm."""
        self.norm, self.refused, self.start = norm, refused, start
        self.x = norm.x
        self.descendants = Descendants(norm.reduction, self.x, self.may_take)
        self.after, self.products = list(self.descendants.members), dict[Node, Node | None]()
        # The smallest part of a `cat` is a norm's input too, as the text tokens are beside an image's.
        parts = [
            part for node in self.after if facts(node).tiles and not facts(node).joins for part in node.all_input_nodes
        ]
        self.size = min(filter(None, map(elements_of, [self.x, *parts])))

    def may_take(self, node: Node) -> bool:
        if facts(node).tiles and facts(self.norm.reduction).in_groups and node < self.norm.reduction:
            return False  # Its parts would be in one group.
        return node not in self.refused and not obstacle_in(node) and not self.is_transposed_into(node)

    def is_transposed_into(self, node: Node) -> bool:
        """Tests for a `cat` or a pad before the norm that transposes a part, as a ViT's does with its patches.

        We would gather that part an element at a time. Inductor reads it in the norm's kernel, in a fifth of the time.
        """
        return node < self.norm.reduction and transposes_a_part(node)

    def with_shared_views(self, region: Region) -> Region:
        """Borrows the views by which several of a region's inputs come from one tensor.

        A `split` counts only if the region reads all its parts. We would fill the others' gradients with zeros.
        """
        chains = [view_chain(each) for each in region.inputs if 4 * elements_of(each) >= self.size]
        borrowed = set[Node]()
        for source in {chain[0] for chain in chains}:
            alike = [chain for chain in chains if chain[0] is source]
            own = {view for chain in alike for view in chain if not all(view in other for other in alike)}
            splits = {base for view in own for base in view.all_input_nodes[:1] if not is_tensor(base)}
            is_whole = all(len(own.intersection(each.users)) == len(tensors_of(each)) for each in splits)
            if is_whole and all(is_view(each) and each >= self.start and self.may_take(each) for each in own | splits):
                borrowed |= own | splits
        return Region(region.nodes, tuple(sorted(borrowed)))

    def is_large(self, node: Node) -> bool:
        return 2 * elements_of(node) >= self.size

    def with_sources(self, after: list[Node], first: Node | None = None) -> set[Node]:
        """Returns `after` with the nodes that feed it: large ones from `first` on, and small ones such as `1 + weight`
        if nothing else needs them.
        """
        found, pending = set(after), {source for node in after for source in node.all_input_nodes}
        while pending:
            pending.remove(node := max(pending))
            if node in found or node < self.start or not self.may_take(node):
                continue
            if facts(node).reduced is not None and not any(map(self.is_large, node.all_input_nodes)):
                continue  # It sums along other rows than the norm's, as where routing weights are normalised.
            if (not first or node >= first) if self.is_large(node) else found.issuperset(node.users):
                found.add(node)
                pending.update(node.all_input_nodes)
        return found

    def regions(self) -> Iterator[Region]:
        sources = sorted(self.with_sources(self.after).difference(self.after))
        firsts = [node for node in sources if self.is_large(node) and not is_view(node)][-MOST_BEFORE:]
        counts = [index + 1 for index, node in enumerate(self.after) if self.is_large(node) and may_be_last(node)]
        for count, first in product(counts, [*firsts, self.after[-1].next]):
            yield self.with_shared_views(trimmed(self.with_sources(self.after[:count], first)))

    def product_before(self, node: Node) -> Node | None:
        """Returns the last node that Inductor cannot fuse and that an input waits for, through small values alone."""
        if node not in self.products:
            pending, seen = {source_of(node)}, set[Node]()
            while pending and (is_fusible(last := max(pending)) or not tensors_of(last)):
                seen.add(last)
                earlier = last.all_input_nodes if is_fusible(last) and not self.is_large(last) else ()
                pending = pending.union(map(source_of, earlier)) - seen
            self.products[node] = max(pending, default=None)
        return self.products[node]

    def added_traffic(self, region: Region) -> dict[Node, int]:
        """Returns the bytes that cross its edges, for each neighbour with which Inductor would have fused the norm."""
        added, members = Counter[Node](), set(region.steps)
        sources = {node: source_of(node) for node in region.inputs if self.is_large(node)}
        last_product = max(filter(None, map(self.product_before, region.inputs)), default=None)
        for node, source in sources.items():
            others = [each for each in readers_of(source) if each not in members]
            is_stored = last_product and any(each <= last_product for each in others)  # An earlier kernel needs it.
            if not is_stored and (self.is_transposed_into(source) or not is_stored_by_inductor(source)):
                added[source] += bytes_of(node) * (1 if others else 2)
        for node in filter(self.is_large, region.outputs):
            readers = [each for each in readers_of(node) if each not in members]
            readers = [last for each in readers for last in (readers_of(each) if is_inlined_cast(each) else [each])]
            at_once = [each for each in readers if is_fusible(each) and not self.descendants.is_later(each)]
            if at_once and at_once == readers:
                added[at_once[0]] += 2 * bytes_of(node)
            elif sharing := [each for each in at_once if not facts(each).picks]:  # A gather has a kernel of its own.
                added[sharing[0]] += bytes_of(node)
            if is_read_in_part(node):  # We would store all of it, and need its gradient, mostly zeros, in memory.
                added[min(node.users)] += bytes_of(node)
        if region.in_groups:  # It reads a second image twice, and keeps it alive where Inductor adds in place.
            added[region.nodes[0]] += 2 * sum(sorted(map(bytes_of, sources))[:-1])
        return added

    def reads_twice(self, region: Region) -> bool:
        """Tests whether Inductor reads x again: for a rotation's partners, or after reducing strided rows."""
        known = facts(self.norm.reduction)
        if self.norm.is_rotation:  # A small one is not worth a launch of its own.
            return self.size >= FEW_ELEMENTS
        return (
            region.rotates
            or region.in_groups
            or all(hint(value_of(self.x).stride(axis)) != 1 for axis in known.reduced or (-1,))
        )

    def excess_traffic(self, region: Region) -> int:
        """Returns how many more bytes the region would move than Inductor does.

        Inductor computes a norm's statistics in one kernel and a `cat` or a pad of its result in another, so an edge
        there costs nothing.
        """
        largest = max(map(bytes_of, filter(self.is_large, region.inputs)), default=0)
        added = sum(
            size
            for node, size in self.added_traffic(region).items()
            if facts(node).joins or not facts(node).tiles or self.is_transposed_into(node)
        )
        return added - (2 * largest if self.reads_twice(region) else 0)

    @cached_property
    def placeable_regions(self) -> list[Region]:
        return [each for each in dict.fromkeys(self.regions()) if self.norm.root in each.nodes and each.can_be_placed]

    def worthwhile_regions(self) -> list[Region]:
        """Returns those that move no more bytes than Inductor would, the best first."""
        paying = [each for each in self.placeable_regions if self.excess_traffic(each) <= 0]
        return sorted(paying, key=lambda region: (sum(self.added_traffic(region).values()), -len(region.nodes)))

    def first_obstacle(self, node: Node) -> Node:
        """Follows a neighbour before the norm back to the op that no region can hold, such as an embedding."""
        earlier = sorted(self.with_sources([node])) if node < self.norm.reduction else []
        sources = [
            node,
            *(source_of(source) for each in earlier for source in each.all_input_nodes if self.is_large(source)),
        ]
        return next((each for each in sources if is_fusible(each) and obstacle_in(each)), node)

    def obstacle(self) -> Stop:
        """Names the op that keeps the norm out, where no region is worthwhile."""
        if not self.placeable_regions:
            blocker = self.descendants.blocker or self.norm.root
            return Stop(name_of(blocker), obstacle_in(blocker) or "it needs a part of the norm before the rest can run")
        added = self.added_traffic(min(self.placeable_regions[::-1], key=self.excess_traffic))
        neighbour = self.first_obstacle(max(added, key=added.__getitem__))
        cause = "it reads only a part of the result" if is_view(neighbour) else obstacle_in(neighbour)
        fact = f"{cause or 'it cannot join the kernel'}; Inductor fuses it with the norm, and so moves fewer bytes"
        return Stop(name_of(neighbour), fact)
