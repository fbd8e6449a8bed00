"""Sorts the nodes that need a norm's result, reading no further into the graph than it is asked about."""

from collections.abc import Callable

from torch.fx import Node

from .graph_nodes import facts, is_barrier, is_fusible

MOST_MEMBERS = 128


class Descendants:
    def __init__(self, seed: Node, x: Node, may_take: Callable[[Node], bool]) -> None:
        """`seed` is the norm's reduction, and `x` what it reduces."""
        self.seed, self.x, self.may_take, self.last = seed, x, may_take, seed
        self.members = {seed: None}  # A region could hold these. They are in the graph's order.
        self.outside = set[Node]()  # These cannot join it, but Inductor could fuse them with the norm.
        self.waiting = set[Node]()  # These need a kernel that is not Inductor's, which needs the norm.
        self.barrier: Node | None = None
        self.blocker: Node | None = None  # It is the first node that cannot join, or a barrier before that.
        self.horizon = max([seed, *seed.users, *x.users])
        while self.last < self.horizon:
            self.sort_next()

    def is_later(self, node: Node) -> bool:
        while self.last < node:
            self.sort_next()
        return node in self.waiting

    def is_sibling(self, node: Node) -> bool:
        """Tests for another norm of the same rows, as in a block whose attention and MLP run side by side."""
        if node.args[:1] != (self.x,):
            return False
        known, own = facts(node), facts(self.seed)
        return known.is_root and own.is_root and not own.in_groups and known.reduced == own.reduced

    def sort_next(self) -> None:
        node = self.last = self.last.next
        self.barrier, sources = self.barrier or (node if is_barrier(node) else None), node.all_input_nodes
        if not self.waiting.isdisjoint(sources):
            self.waiting.add(node)
        elif (
            not self.outside.isdisjoint(sources) or not self.members.keys().isdisjoint(sources) or self.is_sibling(node)
        ):
            is_free = not self.barrier and self.outside.isdisjoint(sources) and len(self.members) < MOST_MEMBERS
            if is_free and self.may_take(node) and not (facts(node).picks or facts(node).mixes):
                self.members[node], self.horizon = None, max([self.horizon, *node.users])
            else:
                self.blocker = self.blocker or self.barrier or node
                (self.outside if is_fusible(node) else self.waiting).add(node)
