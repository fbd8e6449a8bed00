"""DTensor rules: rows are independent, so a formula can be sharded along any leading axis with no communication.

Importing DTensor takes about a second, so this module is loaded only once the program has imported it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from ..formula.analysis import looked_up
from ..formula.definition import Formula, Output
from ..formula.graph import Broadcast
from ..formula.text import from_text
from .calls import operation_of
from .library import REQUEST, library, ops
from .split_rows import evaluate_split, runs_split

Strategy = tuple[list[Placement | None], list[Placement]]  # of the outputs, and of the operands
# A sharding rule cannot describe a list of results, so DTensors go through an op with a fixed number of them.
MOST_RESULTS = 24


def padded(items: Sequence[Any]) -> list[Any]:
    if len(items) > MOST_RESULTS:
        raise ValueError(f"a formula on DTensors has at most {MOST_RESULTS} outputs, not {len(items)}")
    return [*items, *[None] * (MOST_RESULTS - len(items))]


SIGNATURE = f"(Tensor[] operands, {REQUEST}) -> (Tensor{', Tensor?' * (MOST_RESULTS - 1)})"
library.define("_evaluate_shards" + SIGNATURE)
library.impl("_evaluate_shards", lambda *all: tuple(padded(ops._evaluate.default(*all))), "CompositeExplicitAutograd")
library.impl("_evaluate_shards", torch.library.fallthrough_kernel, "Autograd")


@torch.library.register_torch_dispatch("cutenorm::_evaluate", DTensor, lib=library)
def evaluate_dtensors(kind: type, op: Any, types: Any, arguments: Sequence[Any], keywords: Any) -> list[Any]:
    operands, *request = arguments
    if runs_split(from_text(request[1]), operands):
        return evaluate_split(operation_of(*request), operands, evaluate_whole_rows)
    return evaluate_whole_rows(*arguments)


def evaluate_whole_rows(*arguments: Any) -> list[Any]:
    return [result for result in ops._evaluate_shards.default(*arguments) if result is not None]


def operand_placement(operand: Any, axis: int, rank: int) -> Placement:
    own_axis = axis - (rank - operand.ndim)
    return Shard(own_axis) if own_axis >= 0 and operand.shape[own_axis] != 1 else Replicate()


def output_placement(output: Output, axis: int, rank: int) -> Placement:
    if output.spans is None:
        return Replicate() if output.extent == "one" else Shard(axis)
    own_axis = axis - (rank - len(output.spans))
    return Shard(own_axis) if own_axis >= 0 and output.spans[own_axis] else Partial()


def by_samples(formula: Formula, operands: list[Any]) -> Strategy:
    """Shards a GroupNorm by its samples, since its operands line up at their first axis."""
    outputs = [
        Shard(0) if each.spans is None or (len(each.spans) > 1 and each.spans[0]) else Partial()
        for each in formula.outputs
    ]
    return padded(outputs), [
        Replicate() if each.broadcast is Broadcast.COLUMN and (operand.ndim == 1 or operand.shape[0] == 1) else Shard(0)
        for each, operand in zip(formula.operands, operands, strict=True)
    ]


@register_sharding(ops._evaluate_shards.default)
def formula_strategies(operands: list[Any], dependent_launch: int, text: str, numbers: Any) -> list[Strategy]:
    formula = from_text(text)
    outputs, rank = formula.outputs, max(operand.ndim for operand in operands)
    strategies: list[Strategy] = [(padded([Replicate()] * formula.result_count), [Replicate()] * len(operands))]
    if formula.windows:
        return strategies
    if formula.groups:
        return [*strategies, by_samples(formula, operands)]
    # The rows of a swizzled matrix are shuffled together, so only whole matrices can be shared out.
    for axis in range(min([rank - 1, *(output.swizzled for output in outputs if output.swizzled is not None)])):
        placements = [
            Replicate() if each in looked_up(formula) and axis == rank - 2 else operand_placement(operand, axis, rank)
            for each, operand in zip(formula.operands, operands, strict=True)
        ]
        if all(any(placements[index].is_shard() for index in part.operands) for part in formula.parts):
            strategies.append((padded([output_placement(output, axis, rank) for output in outputs]), placements))
    return strategies


@register_sharding(ops._transpose_forward.default)
def transpose_strategies(x: Any) -> list[Strategy]:
    moved = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
    sharded: list[Strategy] = [([Shard(new)], [Shard(old)]) for old, new in enumerate(moved)]
    return [([Replicate()], [Replicate()]), *sharded]
