"""Runs a formula on one rank's shard of its rows, a stage at a time, with no autograd. See formula/stages.py."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..formula.definition import Formula, Part
from ..formula.stages import ReductionRound, Stages, is_statistic, side_by_side, stages_of
from ..formula.text import to_text
from ..torch_private import collectives, process_group_named
from .calls import already_described, call
from .evaluation import Evaluation, element_shape, is_empty
from .operations import evaluation


def gathered(states: Tensor, name: str) -> Tensor:
    """Returns the `states` of all ranks of the process group with that name, along a new first axis."""
    group = process_group_named(name)
    rank, size = group.rank(), group.size()
    if states.is_cuda and dist.get_backend(group) == dist.Backend.GLOO:
        # gloo's all-gather of CUDA tensors crashes in the form that can be compiled. Adding zeros is exact.
        result = collectives.all_reduce(
            F.pad(states[None], [0, 0] * states.dim() + [rank, size - 1 - rank]), "sum", name
        )
    else:
        result = collectives.all_gather_into_tensor(states[None], size, name)
    return collectives.wait_tensor(result)


@lru_cache(maxsize=4096)
def operation_of_stage(whole: Evaluation, formula: Formula) -> Evaluation:
    return evaluation(whole.request.dependent_launch, to_text(formula), tuple(whole.request.numbers))


class StageCall(NamedTuple):
    formula: Formula
    operands: Sequence[Tensor]
    destinations: Sequence[Tensor] = ()

    def launch(self, whole: Evaluation) -> Sequence[Tensor]:
        return call(already_described, operation_of_stage(whole, self.formula), [*self.operands, *self.destinations])


def launch_all(whole: Evaluation, calls: Sequence[StageCall]) -> list[Sequence[Tensor]]:
    """Returns each call's outputs. Two calls share a launch, so that Q and K read their tables once."""
    shapes = [element_shape(each.formula, [tensor.shape for tensor in each.operands]) for each in calls]
    if len(calls) != 2 or any(map(is_empty, shapes)):
        return [each.launch(whole) for each in calls]
    first, second = calls
    both = side_by_side(first.formula, second.formula)
    known = {node: tensor for each in calls for node, tensor in zip(each.formula.operands, each.operands, strict=True)}
    results = StageCall(both, [*known.values()], [*first.destinations, *second.destinations]).launch(whole)
    return [results[: len(first.formula.outputs)], results[len(first.formula.outputs) :]]


class ShardRun:
    """One part of a formula on its way through its stages."""

    def __init__(self, operation: Evaluation, part: Part, stages: Stages, tensors: Sequence[Tensor], rank: int) -> None:
        self.operation, self.stages, self.formula = operation, stages, part.formula
        self.known = {each: tensors[index] for each, index in zip(part.formula.operands, part.operands, strict=True)}
        given = tensors[len(operation.input_names) :]
        self.destinations = [given[index] for index in part.outputs if given]
        self.device = tensors[0].device
        self.shape = element_shape(part.formula, [each.shape for each in self.known.values()])
        for key in {each.inputs[1] for each in stages.last.nodes if each.op == "dropout"} if rank else ():
            self.known[key] = self.known[key] + rank  # Ranks with one seed would otherwise drop the same columns.

    @property
    def rows(self) -> tuple[int, ...]:
        """Returns the shape of a statistic."""
        return (self.shape[0], self.formula.groups) if self.formula.groups else (*self.shape[:-1], 1)

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:]) // self.formula.groups if self.formula.groups else self.shape[-1]

    def call_of(self, formula: Formula, destinations: Sequence[Tensor] = ()) -> StageCall:
        return StageCall(formula, [self.known[each] for each in formula.operands], destinations)

    def message_sizes(self, stage: ReductionRound) -> list[int]:
        """A rank's message is its count of a row's elements, and then each of its states."""
        return [1, *[math.prod(self.rows)] * (len(stage.merge.operands) - 1)]

    def merge(self, stage: ReductionRound, messages: Sequence[Tensor]) -> None:
        """Takes the messages of all ranks, each with the ranks along its last axis."""
        counts, *states = messages
        merged = StageCall(stage.merge, [counts.expand(math.prod(self.rows), -1), *states]).launch(self.operation)
        self.known |= {each: value.view(self.rows) for each, value in zip(stage.merged, merged, strict=True)}

    def with_statistics(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Completes the last stage's outputs on a rank with no columns, where that stage computes nothing."""
        last, statistics = self.stages.last, self.stages.statistics
        if not (statistics and is_empty(self.shape[-1:])):
            return outputs
        rows = iter(self.call_of(statistics).launch(self.operation))
        return [next(rows) if is_statistic(kind) else each for kind, each in zip(last.outputs, outputs, strict=True)]


def run_round(operation: Evaluation, stages: Mapping[ShardRun, ReductionRound], groups: Sequence[str]) -> None:
    """Runs one round of reductions of all the parts, with one collective for each process group."""
    first, its_stage = next(iter(stages.items()))
    sizes = [size for run, stage in stages.items() for size in run.message_sizes(stage)]
    # The kernels write their states straight into the buffer that travels, which saves a launch.
    buffer = torch.empty(sum(sizes), dtype=getattr(torch, str(its_stage.merged[0].dtype)), device=first.device)
    places, calls = iter(buffer.split(sizes)), []
    for run, stage in stages.items():
        count, *states = (next(places) for _ in stage.merge.operands)
        count.fill_(run.width)
        calls += [run.call_of(stage.states, [each.view(run.rows) for each in states])] if stage.states else []
    launch_all(operation, calls)
    for name in groups:
        buffer = gathered(buffer, name)
    messages = iter(buffer.flatten(0, -2).t().split(sizes))
    for run, stage in stages.items():
        run.merge(stage, [next(messages) for _ in stage.merge.operands])


def run_stages(operation: Evaluation, tensors: Sequence[Tensor], groups: Sequence[str]) -> list[Tensor]:
    """Returns this rank's outputs. The rows are shared out along each of the process groups with these names.

    Every rank merges the same states in the same order.
    """
    formula, rank = operation.formula, 0
    for group in map(process_group_named, groups):
        rank = rank * group.size() + group.rank()
    pairs = zip(formula.parts, stages_of(formula), strict=True)
    runs = [ShardRun(operation, part, stages, tensors, rank) for part, stages in pairs]
    for number in range(max(len(run.stages.rounds) for run in runs)):
        run_round(
            operation, {run: run.stages.rounds[number] for run in runs if number < len(run.stages.rounds)}, groups
        )
    results = launch_all(operation, [run.call_of(run.stages.last, run.destinations) for run in runs])
    outputs = {
        index: each
        for part, run, own in zip(formula.parts, runs, results, strict=True)
        for index, each in zip(part.outputs, run.with_statistics(own), strict=True)
    }
    return [outputs[index] for index in sorted(outputs)]
