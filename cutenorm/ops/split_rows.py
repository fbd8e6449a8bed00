"""Runs a formula on DTensors whose rows are *split*: sharded along the normalised axis, or along a GroupNorm's pixels.

Each rank computes on its own shard, and only statistics travel. Like sharding.py, this module imports DTensor.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..formula.analysis import looked_up, pairings, picks, widest_block
from ..formula.definition import Formula, Output, Part
from ..formula.graph import Broadcast, Node, literal, rewritten
from ..planning.operation import Allocation, memory_order
from .evaluation import Evaluation
from .staged import operation_of_stage, run_stages


def split_dimensions(formula: Formula, x: DTensor) -> list[int]:
    """Returns the dimensions of the mesh along which a full-size operand's rows are split."""
    first = 2 if formula.groups else x.dim() - 1
    return [at for at, each in enumerate(x.placements) if type(each) is Shard and each.dim >= first]


def leader_of(part: Part, operands: Sequence[Any]) -> Any:
    """Returns the full-size operand whose placements a part's other tensors take, if there is one with split rows."""
    own = (operands[at] for each, at in zip(part.formula.operands, part.operands, strict=True) if each.is_full_size)
    return next((each for each in own if split_dimensions(part.formula, each)), None)


def can_split(part: Part, x: DTensor) -> bool:
    """Tests whether each shard holds whole heads and whole blocks of scales, and whole rows of any table."""
    formula, width = part.formula, x.shape[-1]
    if picks(formula) or any(each.swizzled is not None for each in formula.outputs):
        return False
    unit = math.lcm(widest_block(formula), *(each.head for each in pairings(formula)))
    for dimension in split_dimensions(formula, x) if unit > 1 else ():
        width = -(-width // x.device_mesh.size(dimension))
        if width % unit:
            return False
    return all(type(each) in (Shard, Replicate, Partial) for each in x.placements)


def runs_split(formula: Formula, operands: Sequence[Any]) -> bool:
    """Tests whether some of the formula's rows are split, and all of those can stay so."""
    if formula.windows or not all(isinstance(each, DTensor) for each in operands):
        return False
    led = [(part, x) for part in formula.parts if (x := leader_of(part, operands)) is not None]
    is_one_mesh = all(each.device_mesh == operands[0].device_mesh for each in operands)
    return bool(led) and is_one_mesh and all(can_split(*each) for each in led)


class SplitPart:
    """Says where each tensor of one part lies, given its leader."""

    def __init__(self, formula: Formula, x: DTensor) -> None:
        self.formula, self.x, self.split = formula, x, split_dimensions(formula, x)
        # Each dimension of the mesh shards one axis or none. Shards of a GroupNorm's channels might cut a group.
        self.axes = [
            each.dim if isinstance(each, Shard) and not (formula.groups and each.dim == 1) else None
            for each in x.placements
        ]

    def placement(self, axis: int | None, shape: Sequence[int], is_wide: bool) -> Placement:
        """Returns the placement of a tensor that broadcasts against x, on a mesh dimension that shards `axis` of x."""
        if axis is None:
            return Replicate()
        if self.formula.groups:  # Its tensors line up at their first axis, apart from a plain vector of channels.
            own = axis if len(shape) > max(1, axis) else -1
        else:
            own = axis - (self.x.dim() - len(shape)) if is_wide or axis < self.x.dim() - 1 else -1
        return Shard(own) if own >= 0 and shape[own] == self.x.shape[axis] else Replicate()

    def local(self, each: Node, operand: Any) -> Tensor:
        is_wide = each.is_wide and each.broadcast is not Broadcast.TABLE
        shape = (*operand.shape[:-2], -1, -1) if each in looked_up(self.formula) else operand.shape
        shape = shape[:2] if self.formula.groups and not each.is_full_size else shape
        placements = [self.placement(at, shape, is_wide) for at in self.axes]
        return operand.detach().redistribute(placements=placements).to_local()  # torch 2.11 needs the detach.

    def output_placement(self, output: Output, shape: Sequence[int], axis: int | None) -> Placement:
        if axis is None or output.extent == "one":
            return Replicate()
        if output.spans is None:
            is_split = axis >= 2 if self.formula.groups else axis == self.x.dim() - 1
            return Replicate() if is_split and output.extent == "row" else Shard(axis)
        own = self.placement(axis, shape[:2] if self.formula.groups else shape, output.extent == "element")
        return own if own.is_shard() else Partial()

    def whole(self, output: Output, local: Tensor, allocation: Allocation, operands: Sequence[Any]) -> DTensor:
        shape, like = allocation.shape, allocation.like
        order = (allocation.order or range(len(shape))) if like is None else memory_order(operands[like])
        strides = [math.prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape))]
        placements = [self.output_placement(output, shape, axis) for axis in self.axes]
        return DTensor.from_local(local, self.x.device_mesh, placements, shape=tuple(shape), stride=tuple(strides))  # type: ignore[arg-type]


def with_own_widths(formula: Formula, shards: Sequence[Tensor]) -> Formula:
    """Returns the formula with each rotation made for its shard's width."""

    def narrowed(output: Output) -> Node:
        part = formula.parts[formula.part_index(output)]
        width = next(shards[at].shape[-1] for at in part.operands if formula.operands[at].is_full_size)

        def rule(each: Node) -> Node:
            is_table = each.op == "angles"
            return each.with_inputs([each.inputs[0], literal(int(width)), *each.inputs[2:]]) if is_table else each

        return rewritten([output.node], rule)[0]

    return formula.with_nodes(map(narrowed, formula.outputs)) if pairings(formula) else formula


def evaluate_split(operation: Evaluation, operands: Sequence[Any], whole_rows: Any) -> list[Any]:
    """Returns the outputs of a formula for which `runs_split` holds. `whole_rows` runs any other formula."""
    formula = operation.formula
    leaders = [leader_of(part, operands) for part in formula.parts]
    if len({None if x is None else x.placements for x in leaders}) > 1:  # Its parts cannot share a collective.
        outputs: dict[int, Any] = {}
        for part, x in zip(formula.parts, leaders, strict=True):
            alone, own = operation_of_stage(operation, part.formula), [operands[at] for at in part.operands]
            results = whole_rows(own, *alone.request) if x is None else evaluate_split(alone, own, whole_rows)
            outputs |= dict(zip(part.outputs, results, strict=True))
        return [outputs[index] for index in sorted(outputs)]

    operation.check_dtypes(operands)
    allocations = operation.allocations([each.shape for each in operands], operands[0].dtype)
    parts = [SplitPart(formula, x) for x in leaders]
    homes = {at: own for own, part in zip(parts, formula.parts, strict=True) for at in part.operands}
    shards = [homes.get(at, parts[0]).local(each, operands[at]) for at, each in enumerate(formula.operands)]
    names = [leaders[0].device_mesh.get_group(dimension).group_name for dimension in parts[0].split]
    results = run_stages(operation_of_stage(operation, with_own_widths(formula, shards)), shards, names)
    return [
        parts[formula.part_index(output)].whole(output, local, allocation, operands)
        for output, local, allocation in zip(formula.outputs, results, allocations, strict=True)
    ]
