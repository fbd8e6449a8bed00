"""Finds norms that are written out in a Dynamo graph. It starts at the normalised row and works outwards."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .graph_terms import (
    base_of_power,
    changes_state,
    either_order,
    is_cast,
    is_exact_cast,
    is_number,
    is_tensor,
    name_of,
    operands,
    reduced_axis,
    uncast,
    value_of,
)


@dataclass
class Match:
    x: Node
    last: Node  # the node whose value the op gives
    center: bool
    keywords: dict[str, Any]  # of the op
    inner: list[Node] = field(default_factory=list)  # the statistics, which nothing else may use


def mean_of(node: Any, inner: list[Node]) -> tuple[Node, int] | None:
    found = reduced_axis(node, ("dim", "keepdim")) if name_of(node) == "mean" and node.args else None
    if found is None or found[1] not in ({}, {"dtype": torch.float32}):
        return None
    inner.append(node)
    return node.args[0], found[0]


def deviation(node: Any, axis: int, inner: list[Node]) -> tuple[Node, bool]:
    """(x, True) for x - mean(x), and (node, False) for anything else."""
    pair, seen = operands(uncast(node), "sub", 2), [uncast(node)]
    mean = mean_of(pair[1], seen) if pair else None
    if pair and mean and mean[1] == axis and uncast(mean[0]) is uncast(pair[0]):
        inner += seen
        return uncast(pair[0]), True
    return uncast(node), False


def second_moment(node: Any, inner: list[Node]) -> tuple[Node, bool, int] | None:
    """(x, whether it is centred, the axis), for a mean of squares or a biased variance."""
    if name_of(node) == "var" and node.args and (found := reduced_axis(node, ("dim", "unbiased", "keepdim"))):
        inner.append(node)
        return (uncast(node.args[0]), True, found[0]) if found[1] in ({"unbiased": False}, {"correction": 0}) else None
    if not (mean := mean_of(node, inner)):
        return None
    square, axis = uncast(mean[0]), mean[1]
    base = base_of_power(square, 2)
    factors = operands(square, "mul", 2) or operands(square, "square", 1) or (base and (base,))
    if not factors or not all(map(is_tensor, factors)):
        return None
    inner += [mean[0], square]
    sources = {deviation(factor, axis, inner) for factor in factors}
    return (*sources.pop(), axis) if len(sources) == 1 else None


def radicand(node: Any, reciprocal: bool, inner: list[Node]) -> Any:
    """v, if the node is sqrt(v), or its reciprocal where that is asked for."""
    inner.append(node)
    if is_cast(node):
        return radicand(node.args[0], reciprocal, inner)
    if root := operands(node, "rsqrt" if reciprocal else "sqrt", 1):
        return root[0]
    quotient = operands(node, "div", 2)
    inverted = operands(node, "reciprocal", 1) or (quotient and quotient[0] == 1 and quotient[1:])
    return (
        radicand(inverted[0], False, inner)
        if reciprocal and inverted
        else base_of_power(node, -0.5 if reciprocal else 0.5)
    )


def normalised_row(node: Node) -> Match | None:
    quotient = operands(node, "div", 2)
    for row, scale in [(quotient[0], quotient[1])] if quotient else either_order(node, "mul"):
        inner: list[Node] = []
        total = radicand(scale, not quotient, inner) if is_tensor(row) and is_tensor(node) else None
        inner += [total] if total else []
        for moment, eps in either_order(total, "add"):
            found = second_moment(moment, inner) if is_number(eps) else None
            if found and deviation(row, found[2], inner) == found[:2] and (isinstance(eps, Node) or eps >= 0):
                return Match(found[0], node, found[1], {"eps": eps, "dim": found[2]}, inner)
    return None


def fits_as_parameter(node: Any, match: Match) -> bool:
    """It spans the normalised axis and broadcasts over some other. A tensor as large as x is left to Inductor."""
    if not is_tensor(node) or value_of(node).device != value_of(match.x).device:
        return False
    own, shape = value_of(node).shape, value_of(match.x).shape
    padded = (1,) * (len(shape) - len(own)) + tuple(own)
    same = [statically_known_true(a == b) for a, b in zip(padded, shape, strict=False)]
    broadcasts = all(equal or statically_known_true(size == 1) for equal, size in zip(same, padded, strict=False))
    return len(own) <= len(shape) and broadcasts and same[match.keywords["dim"]] and (len(own) == 1 or not all(same))


def parameter_of(user: Node, name: str, match: Match) -> Node | None:
    return next(
        (other for own, other in either_order(user, name) if own is match.last and fits_as_parameter(other, match)),
        None,
    )


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def take_casts(match: Match) -> None:
    """The casts of the normalised row. The first that rounds is the op's `round_to`."""
    while True:
        dtype, user = value_of(match.last).dtype, only_user(match.last)
        if dtype != torch.float32:
            match.keywords.setdefault("round_to", dtype)
        if not (user and is_cast(user) and user.args[0] is match.last):
            return
        if value_of(user).dtype not in (torch.float32, match.keywords.get("round_to", value_of(user).dtype)):
            return
        match.last = user


def take_parameters(match: Match) -> None:
    for role, name in (("weight", "mul"), ("bias", "add")):
        user = only_user(match.last)
        if user and (parameter := parameter_of(user, name, match)):
            match.keywords[role], match.last = uncast(parameter), user
    for weight, offset in either_order(match.keywords.get("weight"), "add"):
        if isinstance(offset, int | float):
            match.keywords |= {"weight": uncast(weight), "weight_offset": float(offset)}
    user = only_user(match.last)
    if user and is_cast(user) and user.args[0] is match.last and value_of(match.last).dtype == torch.float32:
        match.last = user


def used_only_within(node: Node, nodes: set[Node]) -> bool:
    return all(user in nodes or (is_exact_cast(user) and used_only_within(user, nodes)) for user in node.users)


def nothing_changes_between(first: Node, last: Node) -> bool:
    while first is not last and not changes_state(first := first.next):
        pass
    return first is last


def match_at(node: Node) -> Match | None:
    match = normalised_row(node)
    if match is None or not all(used_only_within(inner, {*match.inner, node}) for inner in match.inner):
        return None
    take_casts(match)
    if len(match.last.users) > 1 and any(parameter_of(user, "mul", match) for user in match.last.users):
        return None  # the row is wanted both with and without its weight
    take_parameters(match)
    match.keywords["out_dtype"] = value_of(match.last).dtype
    first_read = min(user for user in match.x.users if user in match.inner or user is node or is_exact_cast(user))
    written = any(changes_state(user) and user > first_read for user in match.x.users)  # the backward pass reads x
    return match if not written and nothing_changes_between(first_read, match.last) else None
