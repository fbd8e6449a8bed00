"""The nodes of a formula. Equal expressions are the same object, so a repeated one is computed once."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Union

Term = Union["Node", float]


class Broadcast(str, Enum):
    """How an operand lines up with the rows. The leading axes of all but the first kind broadcast."""

    ELEMENT = "element"  # It has the full shape.
    COLUMN = "column"  # It has the full width.
    ROW = "row"  # It has a width of 1.
    TABLE = "table"  # It has a rotation's width.
    INDEX = "index"  # It has a whole number for each row.


WIDE_BROADCASTS = (Broadcast.ELEMENT, Broadcast.COLUMN, Broadcast.TABLE)
WIDE_STEPS = ("dropout", "rotate", "if_rotated")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str  # This is a name in the table of steps. A leaf has "operand", "number" or "literal".
    inputs: tuple["Node", ...]
    name: str  # This is the name of an operand or a number, or a literal's digits.
    dtype: str | None  # This is an operand's dtype, or the one that "round" rounds to.
    reduces: bool
    is_wide: bool  # It has a value for each column, and not just one for the row.
    broadcast: Broadcast | None = None  # Only an operand has one.

    @property
    def is_full_size(self) -> bool:
        return self.broadcast is Broadcast.ELEMENT

    def __repr__(self) -> str:
        return self.name or f"<{self.op}>"

    def with_inputs(self, inputs: Iterable["Node"]) -> "Node":
        return node(self.op, *inputs, dtype=self.dtype, reduces=self.reduces) if self.inputs else self

    def __add__(self, other: Term) -> "Node":
        return node("add", self, other)

    def __sub__(self, other: Term) -> "Node":
        return node("subtract", self, other)

    def __rsub__(self, other: Term) -> "Node":
        return node("subtract", other, self)

    def __mul__(self, other: Term) -> "Node":
        return node("multiply", self, other)

    def __truediv__(self, other: Term) -> "Node":
        return node("divide", self, other)

    def __neg__(self) -> "Node":
        return node("negate", self)


interned: dict[tuple[object, ...], Node] = {}


def node(op: str, *terms: Term, name: str = "", dtype: str | None = None, reduces: bool = False) -> Node:
    inputs = tuple(term if isinstance(term, Node) else literal(term) for term in terms)
    is_wide = op in WIDE_STEPS or (not reduces and any(each.is_wide for each in inputs))
    return interned.setdefault((op, inputs, name, dtype), Node(op, inputs, name, dtype, reduces, is_wide))


def operand(name: str, broadcast: Broadcast | str | None, dtype: str) -> Node:
    kind = Broadcast(broadcast)
    return interned.setdefault(
        (kind, name, dtype), Node("operand", (), name, dtype, False, kind in WIDE_BROADCASTS, kind)
    )


def number(name: str) -> Node:
    """Returns the node of a float that is passed at each launch, so that a new value compiles nothing."""
    return node("number", name=name)


def literal(value: float) -> Node:
    return node("literal", name=repr(float(value)))


def ancestors(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Returns the roots and all that they need, inputs first. The walk does not look behind a node that is `known`."""
    found: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        current, inputs_done = pending.pop()
        if inputs_done or current in known:
            found.setdefault(current)
        elif current not in found:
            pending += [(current, True), *((each, False) for each in reversed(current.inputs))]
    return list(found)


def rewritten(roots: Iterable[Node], rule: Callable[[Node], Node]) -> list[Node]:
    """Applies `rule` to every node, once its inputs have been rewritten."""
    roots, new = list(roots), dict[Node, Node]()
    for old in ancestors(roots):
        new[old] = rule(old.with_inputs(new[each] for each in old.inputs))
    return [new[root] for root in roots]


def substituted(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    roots, new = list(roots), dict(replacements)
    for old in ancestors(roots, replacements):
        if old not in new:
            new[old] = old.with_inputs(new[each] for each in old.inputs)
    return [new[root] for root in roots]
