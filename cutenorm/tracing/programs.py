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
from .views import take_views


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


def needs_communication(program: Program, tensors: Sequence[Any]) -> str | None:
    """Objects to DTensors whose rows are not whole on one rank. torch would place those results in its own way."""
    sharded = dtensor_type()
    if sharded not in map(type, tensors):
        return None
    if any(type(each) is not sharded for each in tensors):
        return "it mixes DTensors with other tensors"
    in_groups = from_text(program.formula).groups
    if from_text(program.formula).windows or picks(from_text(program.formula)):
        return "it slices, joins or indexes DTensors"
    for index, views in program.operands:
        if views and not all(each.is_replicate() for each in tensors[index].placements):
            return "it takes a view of a sharded DTensor"
        whole_axes = range(1, tensors[index].dim()) if in_groups else [tensors[index].dim() - 1]
        whole_axes = [0] if tensors[index].dim() == 1 else whole_axes
        if any(each.is_partial() or any(map(each.is_shard, whole_axes)) for each in tensors[index].placements):
            return "a DTensor is partial, or sharded along the normalised axis"
    return None
