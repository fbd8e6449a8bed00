"""`qk_norm_rope`: its arguments, and its formula."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula import steps
from ..formula.definition import Formula, Output
from ..formula.dtypes import dtype_name
from ..formula.graph import number, operand
from ..formula.pairing import Pairing
from ..formula.text import to_text
from ..ops.calls import call
from ..ops.checks import (
    ShapeError,
    broadcasts,
    check_choice,
    check_number,
    check_required,
    check_tensors,
    concrete,
    float_dtypes,
    whole_number,
)
from ..ops.evaluation import WHERE_IT_PAYS, Request
from ..torch_private import constant_under_dynamo

NAMES = ("q", "k", "q_weight", "k_weight", "cos", "sin", "positions")


class RopeOptions(NamedTuple):
    eps: float
    weight_offset: float
    head: int
    rotary_offset: int
    rotary_dim: int
    interleaved: bool
    center: bool
    round_to: torch.dtype | None


@constant_under_dynamo
def rope_text(fields: tuple[Any, ...], dtypes: tuple[str | None, ...], widths: tuple[int, ...]) -> str:
    return rope_formula(RopeOptions(*fields), dtypes, widths)


@lru_cache(maxsize=1024)
def rope_formula(options: RopeOptions, dtypes: tuple[str | None, ...], widths: tuple[int, ...]) -> str:
    """Builds the formula of `qk_norm_rope`. `widths` are those of q's and k's rows, and of the tables."""
    broadcasts = ("element", "element", "column", "column", "table", "table", "index")
    given = {
        name: operand(name, kind, dtype) for name, kind, dtype in zip(NAMES, broadcasts, dtypes, strict=True) if dtype
    }
    eps, offset = number("eps"), number("weight_offset")
    pairing = Pairing(options.head, options.rotary_offset, options.rotary_dim, int(options.interleaved))
    tables = [given[name] for name in ("cos", "sin")]
    tables = [steps.look_up(table, given["positions"]) for table in tables] if "positions" in given else tables
    outputs = []
    for index, name in enumerate("qk"):
        n = (steps.layer if options.center else steps.rms)(given[name], eps)
        n = steps.rounded(n, dtype_name(options.round_to)) if options.round_to else n
        if weight := given.get(f"{name}_weight"):
            n = n * (weight + offset if options.weight_offset else weight)
        cos, sin = (steps.angles(table, widths[index], widths[2], *pairing) for table in tables)
        y = steps.fma(steps.rotate(n, *pairing), sin, n * cos)
        y = steps.if_rotated(y, n, *pairing) if pairing.size < pairing.head else y
        outputs.append(Output(name, y, str(given[name].dtype), like=index, second=bool(index) or None))
    return to_text(Formula(tuple(given.values()), (eps, offset), tuple(outputs)))


def describe_rope(options: RopeOptions, given: Sequence[Any]) -> Request:
    q, k, q_weight, k_weight, cos, _, positions = tensors = given[: len(NAMES)]
    check_number("eps", options.eps, 0.0)
    check_number("weight_offset", options.weight_offset)
    for name, tensor in zip(NAMES, tensors, strict=True):
        if tensor is not None:
            check_choice(
                f"{name}'s dtype", tensor.dtype, (torch.int32, torch.int64) if tensor is positions else float_dtypes(q)
            )
    check_choice("round_to", options.round_to, (None, *float_dtypes(q)))
    if options.weight_offset and q_weight is None and k_weight is None:
        raise ValueError("weight_offset is added to the weights, but q_weight and k_weight are None")
    fields = tuple(options._replace(eps=0.0, weight_offset=1.0 if options.weight_offset != 0 else 0.0))
    dtypes = tuple([None if each is None else dtype_name(each.dtype) for each in tensors])
    text = rope_text(fields, dtypes, tuple([concrete(each.shape[-1]) for each in (q, k, cos)]))
    return Request(WHERE_IT_PAYS, text, (options.eps, options.weight_offset))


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
    round_to: torch.dtype | None = None, inplace: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns n * cos + rotate(n) * sin, for n = rmsnorm(q) * q_weight and likewise for k.

    `rotate` turns (a, b) into (-b, a).

    q and k are (..., heads, D). The tables' leading axes broadcast against those before the heads, or `positions` picks
    their rows.
    """
    check_required(q=q, k=k, cos=cos, sin=sin)
    check_tensors(("q", "q_weight", "k_weight", "positions"), (q, q_weight, k_weight, positions))
    rotation = checked_rotation(q, k, cos, sin, rotary_offset, rotary_dim)
    options = RopeOptions(eps, weight_offset, *rotation, bool(interleaved), bool(center), round_to)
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
    given = (*rows, q_weight, k_weight, cos, sin, positions)
    new_q, new_k = call(describe_rope, options, (*given, *rows) if inplace else given)
    if inplace:
        return q, k
    return (new_q.view(q.shape), new_k.view(k.shape)) if across_heads else (new_q, new_k)


def qk_norm_rope_in_place(*arguments: Any, **keywords: Any) -> None:
    qk_norm_rope(*arguments, **keywords, inplace=True)
