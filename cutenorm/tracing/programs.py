"""Runs a program: takes the views of its tensors, launches its formula, and takes the views of its results."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..formula.analysis import picks
from ..formula.text import from_text
from ..ops.calls import call
from ..ops.dropout import draw_keys
from ..ops.evaluation import WHERE_IT_PAYS, Request
from .assembly import Program
from .views import PERMUTATIONS, take_views

SHARD_KEEPING_VIEWS = PERMUTATIONS | {"alias", "detach", "unsqueeze"}


def describe_given(options: tuple[str, tuple[float, ...]], tensors: Sequence[Tensor]) -> Request:
    return Request(WHERE_IT_PAYS, *options)


def run_program(program: Program, tensors: Sequence[Tensor]) -> Any:
    operands = [take_views(tensors[index], views) for index, views in program.operands]
    for index in program.masks:
        operands += draw_keys(operands[index])
    tensors = [*tensors, *call(describe_given, (program.formula, program.numbers), operands)]
    results = [None if each is None else take_views(tensors[each[0]], each[1]) for each in program.results]
    return packed(results, program.container)


def packed(results: Sequence[Tensor | None], container: str) -> Any:
    return results[0] if not container else tuple(results) if container == "tuple" else list(results)


def dtensor_type() -> Any:
    """Returns DTensor, or None if the program has not imported it, which takes a second."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def needs_a_gather(program: Program, tensors: Sequence[Any]) -> str | None:
    """Objects to DTensors that a formula would have to gather. torch would place those results in its own way."""
    sharded, formula = dtensor_type(), from_text(program.formula)
    if sharded not in map(type, tensors):
        return None
    from ..ops.split_rows import runs_split

    if any(type(each) is not sharded for each in tensors):
        return "it mixes DTensors with other tensors"
    if formula.windows or picks(formula):
        return "it slices, joins or indexes DTensors"
    for index, views in program.operands:
        if any(each.is_partial() for each in tensors[index].placements):
            return "a DTensor is partial"
        is_whole = all(each.is_replicate() for each in tensors[index].placements)
        if not (is_whole or SHARD_KEEPING_VIEWS.issuperset(step[0] for step in views)):
            return "it reshapes or slices a sharded DTensor"
    operands: list[Any] = [take_views(tensors[index], views) for index, views in program.operands]
    for operand in () if runs_split(formula, operands) else operands:
        whole_axes = range(1, operand.dim()) if formula.groups and operand.dim() > 1 else [operand.dim() - 1]
        if any(each.is_shard(axis) for each in operand.placements for axis in whole_axes):
            return "a DTensor is sharded within a head, a block of scales or a group, or its parameter alone is"
    return None
