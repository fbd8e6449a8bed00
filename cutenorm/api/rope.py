"""`qk_norm_rope`: its arguments, and its formula."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula import steps
from ..formula.definition import Output
from ..formula.dtypes import dtype_name
from ..formula.graph import Node
from ..formula.pairing import Pairing
from ..ops.across_ranks import Group, call_across, listed
from ..ops.calls import call
from ..ops.checks import (
    ShapeError,
    broadcasts,
    check_choice,
    check_required,
    check_shape,
    check_tensors,
    concrete,
    float_dtypes,
    whole_number,
)
from ..ops.direct_path import is_dtensor
from ..ops.evaluation import Request
from .recipes import Inputs, Order, checked_offset, describe_order, normalised, recipe, weighted
from .shards import LocalCall, has_split_axes, replicated

OPERANDS = {"q": "element", "k": "element", "q_weight?": "column", "k_weight?": "column"}
OPERANDS |= {"cos": "table", "sin": "table", "positions?": "index"}


class RopeOptions(NamedTuple):
    eps: float
    weight_offset: float
    pairing: tuple[int, ...]  # These are the fields of a Pairing.
    center: bool
    round_to: torch.dtype | None


def rotated(n: Node, tables: Sequence[Node], width: int, table_width: int, pairing: Pairing) -> Node:
    """Returns n * cos + rotate(n) * sin. The columns that do not rotate stay as they are."""
    cos, sin = (steps.angles(table, width, table_width, *pairing) for table in tables)
    y = steps.fma(steps.rotate(n, *pairing), sin, n * cos)
    return steps.if_rotated(y, n, *pairing) if pairing.size < pairing.head else y


@recipe(OPERANDS, ("eps", "weight_offset"))
def q_and_k(
    given: Inputs, center: bool, round_to: str | None, has_offset: bool, pairing: Sequence[int], widths: Sequence[int]
) -> list[Output]:
    """Writes the formula of `qk_norm_rope`. `widths` are those of q's and k's rows, and of the tables."""
    tables, outputs = [given["cos"], given["sin"]], []
    tables = [steps.look_up(table, given["positions"]) for table in tables] if "positions" in given else tables
    for index, name in enumerate("qk"):
        n = normalised(given[name], given["eps"], center, round_to)
        n = weighted(n, given.get(f"{name}_weight"), given["weight_offset"] if has_offset else None, None, None)
        y = rotated(n, tables, widths[index], widths[2], Pairing(*pairing))
        outputs.append(Output(name, y, str(given[name].dtype), like=index, part=index))
    return outputs


def describe_rope(options: RopeOptions, given: Sequence[Any]) -> Request:
    q, k, q_weight, k_weight, cos = given[:5]
    check_choice("round_to", options.round_to, (None, *float_dtypes(q)))
    has_offset = checked_offset(options.weight_offset, q_weight=q_weight, k_weight=k_weight)
    widths = tuple([concrete(each.shape[-1]) for each in (q, k, cos)])
    settings = (options.center, options.round_to and dtype_name(options.round_to), has_offset, options.pairing, widths)
    return describe_order(Order(q_and_k, settings, (options.eps, options.weight_offset)), given)


def checked_rotation(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, offset: Any, size: Any) -> tuple[int, int, int]:
    """Checks the arguments of a rotation, and returns the head's size, rotary_offset and rotary_dim."""
    if q.dim() < 2 or k.dim() != q.dim() or k.shape[-1] != q.shape[-1]:
        raise ShapeError(f"q and k must be (..., heads, D) with one D, but are {tuple(q.shape)} and {tuple(k.shape)}")
    head, offset = concrete(q.shape[-1]), whole_number("rotary_offset", offset)
    size = head - offset if size is None else whole_number("rotary_dim", size)
    if not 0 <= offset < head:
        raise ValueError(f"rotary_offset must be one of a head's {head} columns, not {offset}")
    if size % 2 or not 0 < size <= head - offset:
        raise ValueError(
            f"rotary_dim must be even, and from 2 to the {head - offset} columns that are left, not {size}"
        )
    if cos.shape[-1:] not in ((size,), (size // 2,)):
        raise ShapeError(
            f"cos has shape {tuple(cos.shape)}, but its last axis must be rotary_dim, {size}, or half of it"
        )
    if sin.shape != cos.shape:
        raise ShapeError(f"sin has shape {tuple(sin.shape)}, but cos has shape {tuple(cos.shape)}")
    return head, offset, size


def joined_heads(name: str, x: Tensor, weight: Tensor | None, inplace: bool) -> tuple[Tensor, Tensor | None]:
    if inplace and x.shape[-2] > 1 and x.stride(-2) != x.shape[-1] * x.stride(-1):
        raise ValueError(f"{name}'s heads must follow each other in memory for across_heads and inplace together")
    return x.flatten(-2), weight.flatten() if weight is not None and weight.shape == x.shape[-2:] else weight


def qk_norm_rope(
    q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float = 1e-6,
    *, positions: Tensor | None = None, rotary_dim: int | None = None, rotary_offset: int = 0,
    interleaved: bool = False, across_heads: bool = False, center: bool = False, weight_offset: float = 0.0,
    round_to: torch.dtype | None = None, inplace: bool = False, group: Group = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns n * cos + rotate(n) * sin, for n = rmsnorm(q) * q_weight and likewise for k.

    `rotate` turns (a, b) into (-b, a).

    q and k are (..., heads, D). The tables' leading axes broadcast against those before the heads, or `positions` picks
    their rows. With `across_heads` and `group`, a process group, q and k hold this rank's heads.
    """
    check_required(q=q, k=k, cos=cos, sin=sin)
    check_tensors(("q", "q_weight", "k_weight", "positions"), (q, q_weight, k_weight, positions))
    rotation = checked_rotation(q, k, cos, sin, rotary_offset, rotary_dim)
    options = RopeOptions(eps, weight_offset, (*rotation, int(bool(interleaved))), bool(center), round_to)
    if positions is not None and cos.dim() != 2:
        raise ShapeError(
            f"with positions, cos must have one row for each position, but its shape is {tuple(cos.shape)}"
        )
    name, tokens = ("cos", cos.shape[:-1]) if positions is None else ("positions", positions.shape)
    if not (broadcasts(tokens, q.shape[:-2]) and broadcasts(tokens, k.shape[:-2])):
        raise ShapeError(
            f"{name} is for tokens of shape {tuple(tokens)}, which must broadcast to the axes before the heads of q, "
            f"{tuple(q.shape)}, and of k, {tuple(k.shape)}"
        )
    if group is not None and not across_heads:
        raise ValueError("group needs across_heads=True. A norm of each head needs no other rank's heads.")
    if across_heads and not inplace and has_uneven_heads(q, k):
        return rope_on_shards(options, q, k, q_weight, k_weight, cos, sin, positions)
    given = (q, k, q_weight, k_weight, cos, sin, positions)
    return rope_on_heads(options, *given, across_heads=across_heads, inplace=inplace, groups=listed(group))


def has_uneven_heads(q: Any, k: Any) -> bool:
    """Tests for DTensors whose heads are sharded alike, and unevenly, so that joining them would gather them."""
    if not has_split_axes(q, 2) or has_split_axes(q, 1) or not is_dtensor(k) or q.placements != k.placements:
        return False
    ranks = math.prod([q.device_mesh.size(at) for at, each in enumerate(q.placements) if each.is_shard(q.dim() - 2)])
    return bool(q.shape[-2] % ranks or k.shape[-2] % ranks)


def rope_on_shards(
    options: RopeOptions, q: Any, k: Any, q_weight: Any, k_weight: Any, cos: Any, sin: Any, positions: Any
) -> tuple[Tensor, Tensor]:
    def weight_shard(local: LocalCall, name: str, weight: Any) -> Any:
        heads = local.x.shape[-2:]
        if is_dtensor(weight) and weight.shape != heads:
            check_shape(name, weight.shape, "a row of heads", (heads.numel(),))
            weight = replicated(weight).view(heads)  # Its own shards would not end where the heads do.
        return local.shard(name, weight)

    for_q, for_k = LocalCall(q, 2), LocalCall(k, 2)
    shards = [for_q.shard("q", q), for_k.shard("k", k)]
    shards += [weight_shard(for_q, "q_weight", q_weight), weight_shard(for_k, "k_weight", k_weight)]
    for name, table in (("cos", cos), ("sin", sin)):
        for_q.check(name, table)
        shards.append(for_q.shard(name, table, missing_axes=1) if positions is None else replicated(table).to_local())
    shards.append(for_q.shard("positions", positions, missing_axes=2))
    new_q, new_k = rope_on_heads(options, *shards, across_heads=True, inplace=False, groups=for_q.groups)
    return for_q.like(q, new_q), for_k.like(k, new_k)


def rope_on_heads(
    options: RopeOptions, q: Tensor, k: Tensor, q_weight: Tensor | None, k_weight: Tensor | None, cos: Tensor,
    sin: Tensor, positions: Tensor | None, *, across_heads: bool, inplace: bool, groups: Sequence[Group],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Lines the tensors of `qk_norm_rope` up with its rows, and runs it."""
    rows = q, k
    if across_heads:
        (q_rows, q_weight), (k_rows, k_weight) = (
            joined_heads("q", q, q_weight, inplace),
            joined_heads("k", k, k_weight, inplace),
        )
        rows = (q_rows, k_rows) if q.dim() > 2 else (q_rows[None], k_rows[None])
        positions = None if positions is None else positions.unsqueeze(-1)
    elif positions is None:
        cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    else:
        positions = positions[..., None, None]
    given = (*rows, q_weight, k_weight, cos, sin, positions, *(rows if inplace else ()))
    new_q, new_k = call_across(groups, describe_rope, options, given) if groups else call(describe_rope, options, given)
    if inplace:
        return q, k
    return (new_q.view(q.shape), new_k.view(k.shape)) if across_heads else (new_q, new_k)


def qk_norm_rope_in_place(*arguments: Any, **keywords: Any) -> None:
    qk_norm_rope(*arguments, **keywords, inplace=True)
