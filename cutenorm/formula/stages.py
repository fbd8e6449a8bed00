"""Splits a formula whose rows are shared out among ranks into launches, between which only statistics travel.

Each round of reductions ends a launch, which gives this rank's *states*: a few numbers for each row. A second, tiny
formula merges the states of all ranks, and later launches read its results as operands with one number for each row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from . import steps
from .analysis import depth
from .definition import Formula, Output
from .dtypes import HALVES
from .gradient import unused_name
from .graph import Broadcast, Node, ancestors, literal, node, operand, rewritten, substituted


class ReductionRound(NamedTuple):
    states: Formula | None  # It is None where only the row's width has to travel.
    # Its rows have one column for each rank. It reads the ranks' counts of elements, and then each of their states.
    merge: Formula
    merged: tuple[Node, ...]  # Later launches read the outputs of `merge` as these operands.


class Stages(NamedTuple):
    rounds: tuple[ReductionRound, ...]
    last: Formula
    # It computes the outputs that are the same on all ranks. A rank with no columns has no other way to them.
    statistics: Formula | None


def is_share(output: Output) -> bool:
    """Tests for the gradient of a number that all ranks hold, such as a row's scale. Each rank gives its share."""
    return output.spans is not None and output.extent == "row"


def is_statistic(output: Output) -> bool:
    return output.spans is None and output.extent == "row"


def with_outputs(formula: Formula, outputs: Sequence[Output], known: Sequence[Node]) -> Formula:
    """Returns a formula with these outputs. It reads the `known` operands that they need, or that give its shape."""
    needed = set(ancestors(each.node for each in outputs))
    if not any(each.is_full_size for each in needed):
        needed.update([each for each in known if each.is_full_size][:1] or known)
    operands = tuple(each for each in known if each in needed)

    def placed(output: Output) -> Output:
        model = None if output.like is None else formula.operands[output.like]
        return replace(output, like=operands.index(model) if model in operands else None, part=0)

    return replace(formula, operands=operands, outputs=tuple(map(placed, outputs)))


def remainder_of(row: Node) -> Node:
    """Names the part of a row's merged mean that rounding it leaves out."""
    return node("remainder", row)


def merged_value(whole: Node, counts: Node, states: Mapping[Node, Node]) -> Node:
    """Returns the value over the whole row of a reduction, of a mean's remainder, or of 1 / width."""
    per_column = literal(1) / steps.row_sum(counts)
    if whole is steps.per_column():
        return per_column
    if whole.op not in ("centre", "deviations", "remainder"):
        return (steps.peak if steps.STEPS[whole.op].merge == "max" else steps.row_sum)(states[whole])
    weights, means = counts * per_column, states[steps.centre(*whole.inputs)]
    rough = steps.row_sum(weights * means)
    correction = steps.row_sum(weights * (means - rough))  # It makes a constant row's mean exact.
    if whole.op == "deviations":  # Each rank's are about its own mean, so a large mean does not cancel.
        distance = (means - rough) - correction
        return steps.row_sum(steps.fma(counts * distance, distance, states[whole]))
    mean = rough + correction
    return mean if whole.op == "centre" else (rough - mean) + correction


class Splitter:
    def __init__(self, formula: Formula, part: int) -> None:
        self.formula, self.part, self.dtype = formula, part, formula.working_dtype
        self.outputs = [each for each in formula.expanded.outputs if each.part == part]
        self.own = formula.parts[formula.part_numbers.index(part)].formula.operands
        self.stand_ins: dict[Node, Node] = {}  # Each merged value has an operand.

    def launch(self, outputs: Sequence[Output]) -> Formula:
        return with_outputs(self.formula, outputs, [*self.own, *self.stand_ins.values()])

    def over_own_columns(self, reduction: Node) -> Node:
        return reduction.with_inputs(self.with_merged_values(reduction.inputs))

    def with_merged_values(self, roots: Sequence[Node]) -> list[Node]:
        """Returns the roots as a later launch computes them. What subtracts a mean subtracts its remainder too."""
        means = [each for each in self.stand_ins if each.op == "centre"]
        remainders = {self.stand_ins[each]: self.stand_ins.get(remainder_of(*each.inputs)) for each in means}

        def rule(each: Node) -> Node:
            remainder = each.op == "subtract" and remainders.get(each.inputs[1])
            return each - remainder if remainder else each

        return rewritten(substituted(roots, self.stand_ins), rule)

    def next_round(self, reductions: Sequence[Node]) -> ReductionRound:
        means = [steps.centre(each.inputs[0]) for each in reductions if each.op == "deviations"]
        sent = {
            each: operand(f"state {self.part}.{index}", Broadcast.ELEMENT, self.dtype)
            for index, each in enumerate(dict.fromkeys([*means, *reductions]))
        }
        outputs = [Output(state.name, self.over_own_columns(each), self.dtype, "row") for each, state in sent.items()]
        states = replace(self.launch(outputs), is_gradient=False) if sent else None
        counts, wholes = operand("counts", Broadcast.ELEMENT, self.dtype), [*sent, steps.per_column()]
        # A mean is rounded on each rank and again when merged. Only rows of more than 16 bits could show the second.
        if any(each.is_full_size and each.dtype not in HALVES for each in self.own):
            wholes += [remainder_of(*each.inputs) for each in sent if each.op == "centre"]
        for each in wholes:
            name = unused_name(f"merged {self.part}.{len(self.stand_ins)}", self.formula)
            self.stand_ins.setdefault(each, operand(name, Broadcast.ROW, self.dtype))
        merged = tuple(self.stand_ins[each] for each in wholes)
        results = tuple(
            Output(self.stand_ins[each].name, merged_value(each, counts, sent), self.dtype, "row") for each in wholes
        )
        return ReductionRound(states, Formula((counts, *sent.values()), self.formula.numbers, results), merged)

    def last_output(self, output: Output) -> Output:
        if is_share(output) and output.node.op == "sum":
            return replace(output, node=self.over_own_columns(output.node))
        (value,) = self.with_merged_values([output.node])
        if is_share(output):  # Every rank knows all of it, and gives the share that its columns have of the row.
            value = value * (self.stand_ins[steps.per_column()] / steps.per_column())
        return replace(output, node=value)

    def roots_of(self, output: Output) -> Sequence[Node]:
        """Returns the values that an output needs of the whole row."""
        if not is_share(output):
            return [output.node]
        return output.node.inputs if output.node.op == "sum" else [output.node, steps.per_column()]

    def stages(self) -> Stages:
        needed = ancestors(root for output in self.outputs for root in self.roots_of(output))
        reductions = [each for each in needed if each.reduces]
        count = max([steps.per_column() in needed, *map(depth, reductions)])
        rounds = [self.next_round([each for each in reductions if depth(each) == at + 1]) for at in range(count)]
        last = self.launch([*map(self.last_output, self.outputs)])
        if not (rows := [each for each in last.outputs if is_statistic(each)]) or last.groups:
            return Stages(tuple(rounds), last, None)
        narrow = [each for each in last.operands if not each.is_wide]
        return Stages(tuple(rounds), last, replace(with_outputs(last, rows, narrow), is_gradient=False))


@lru_cache(maxsize=1024)
def stages_of(formula: Formula) -> list[Stages]:
    """Returns the stages of each of the formula's parts."""
    return [Splitter(formula, part).stages() for part in formula.part_numbers]


@lru_cache(maxsize=1024)
def side_by_side(*formulas: Formula) -> Formula:
    """Returns one formula with a part for each of these, which are the same stage of different parts."""
    operands = tuple(dict.fromkeys(each for formula in formulas for each in formula.operands))
    outputs = [
        replace(each, part=part, like=None if each.like is None else operands.index(formula.operands[each.like]))
        for part, formula in enumerate(formulas)
        for each in formula.outputs
    ]
    return replace(formulas[0], operands=operands, outputs=tuple(outputs))
