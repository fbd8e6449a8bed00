"""Gradients of a formula that has windows or picks.

They are derived for the plain formula in which each of those is a tensor of its own. The gradients of one input's
windows are then the windows of one result, and a picked row's gradient is added to its table's.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..formula.analysis import picks
from ..formula.definition import Formula
from ..formula.gradient import BackwardPass, Derivation, derive, unused_name
from ..formula.graph import Broadcast, Node, operand, substituted
from ..formula.windows import Cuts, Window, WindowMap, tensor_count, view_of, window_shape
from .checks import holds
from .evaluation import Evaluation
from .folding import folded
from .training import GradientCall, InputKind, Training, picker, refuse_table_gradients, spans_of
from .windowed import without_windows

# Up to here, a product with a one-hot matrix adds up a 16-bit table's gradient. A scatter would queue for its few rows.
FEW_TABLE_ROWS = 64


def renumbered(windows: Sequence[Window]) -> tuple[tuple[Window, ...], list[int]]:
    """Numbers the windows' tensors from 0, and also returns the numbers that they had."""
    tensors = list(dict.fromkeys(each.tensor for each in windows))
    return tuple(Window(tensors.index(tensor), cuts) for tensor, cuts in windows), tensors


def with_windows(formula: Formula, windows: WindowMap) -> Formula:
    is_plain = all(side == tuple(map(Window, range(len(side)))) for side in windows[:2])
    return formula if is_plain else replace(formula, windows=windows)


def scattered(gradient: Tensor, table: Tensor, index: Tensor) -> Tensor:
    """Adds up the gradients of picked rows into that of their table. An index out of range adds to a spare row."""
    rows, shape = len(table), (*index.shape[:-1], gradient.shape[-1])
    index, terms = index.flatten().long(), gradient.sum_to_size(shape).reshape(-1, shape[-1])
    if gradient.element_size() == 2 and holds(rows <= FEW_TABLE_ROWS, if_unknown=False):
        names = torch.arange(-rows, rows, device=index.device).view(2, rows, 1)  # Two indices name each row.
        return (index == names).any(0).to(terms.dtype) @ terms
    index = index.where((index >= -rows) & (index < rows), -rows - 1)
    index = index.where(index >= 0, index + rows)
    terms = terms.to(torch.promote_types(terms.dtype, torch.float32))  # A scatter rounds after every term.
    return terms.new_zeros(rows + 1, shape[-1]).index_put((index,), terms, accumulate=True)[:rows].to(gradient.dtype)


class WindowedTraining(Training):
    def __init__(self, operation: Evaluation, kinds: Sequence[InputKind]) -> None:
        formula, self.request, self.passes = operation.formula, operation.request, {}
        plain = without_windows(formula) if formula.windows else formula
        reads, writes, self.repeats = formula.windows or WindowMap(
            *(tuple(map(Window, range(len(side)))) for side in (formula.operands, formula.outputs))
        )
        self.sources = dict(zip(plain.operands, reads, strict=True))
        refuse_table_gradients(plain, [kinds[each.tensor].requires_grad for each in reads])
        self.inputs, self.returned = tensor_count(reads), tensor_count(writes)
        trained = [each for each in picks(plain) if kinds[self.sources[each.inputs[0]].tensor].trains]
        # Each of these operands stands for a pick while the gradients are derived.
        self.picks = {
            operand(unused_name(f"picked rows {index}", plain), Broadcast.ELEMENT, str(each.inputs[0].dtype)): each
            for index, each in enumerate(trained)
        }
        wanted = [
            spans_of(each, window_shape(kinds[tensor].sizes, cuts)) if kinds[tensor].trains else None
            for each, (tensor, cuts) in self.sources.items()
        ]
        nodes = substituted((each.node for each in plain.outputs), {pick: own for own, pick in self.picks.items()})
        plain = replace(plain.with_nodes(nodes), operands=(*plain.operands, *self.picks))
        self.derivation: Derivation = derive(plain, (*wanted, *[()] * len(self.picks)))

        extra = len(self.derivation.forward.outputs) - len(writes)
        self.writes = (*writes, *map(Window, range(self.returned, self.returned + extra)))
        self.outputs = tensor_count(self.writes[: len(self.derivation.formula.outputs)])
        live = {each.tensor for each, flag in zip(self.writes, self.derivation.differentiable, strict=False) if flag}
        self.constants = [result for result in range(self.outputs) if result not in live]
        forward = self.with_picks(self.derivation.forward, formula.operands)
        forward = replace(forward, outputs=(*formula.outputs, *forward.outputs[len(writes) :]))
        forward = with_windows(forward, WindowMap(reads, self.writes, self.repeats))
        self.forward = self.operation_for(forward, self.request.dependent_launch)

        # Each operand and output of the derivation, as a window of the inputs and then the results.
        results = [Window(self.inputs + tensor, cuts) for tensor, cuts in self.writes]
        self.ports: list[Window | None] = [*reads, *[None] * len(self.picks), *results]
        kept = [self.ports[index] for index in self.derivation.saved]
        kept += [self.sources[each] for pick in trained for each in pick.inputs]
        self.saved = list(dict.fromkeys(each.tensor for each in kept if each))
        self.pick_saved = picker(self.saved)

    def with_picks(self, formula: Formula, operands: Sequence[Node]) -> Formula:
        """Puts the picks back in place of their operands. An output that lay like one of those becomes contiguous."""
        places = {index: operands.index(each) for index, each in enumerate(formula.operands) if each in operands}
        restored = formula.with_nodes(substituted((each.node for each in formula.outputs), self.picks))
        outputs = tuple(
            each if each.like is None else replace(each, like=places.get(each.like)) for each in restored.outputs
        )
        return replace(restored, operands=tuple(operands), outputs=outputs)

    def among_saved(self, window: Window | None) -> Window | None:
        return window and Window(self.saved.index(window.tensor), window.cuts)

    def backward(self, incoming: Sequence[Tensor | None], needed: Sequence[bool], recompute: bool) -> GradientCall:
        derivation, count = self.derivation, len(self.saved) + len(incoming)
        homes = [*self.sources.values(), *(self.sources[pick.inputs[0]] for pick in self.picks.values())]
        flags = [needed[each.tensor] for each in homes]
        refuse_table_gradients(self.forward.formula, flags[: len(self.sources)])
        writes = self.writes[: len(derivation.formula.outputs)]
        separate = {each for each, window in self.sources.items() if window.cuts}
        derived = derivation.backward(
            [incoming[each.tensor] is not None for each in writes], flags, recompute, separate
        )
        # What the derived pass counts through, as windows of the saved tensors and then the incoming gradients.
        known = [self.among_saved(self.ports[index]) for index in derivation.saved]
        known += [Window(len(self.saved) + tensor, cuts) for tensor, cuts in writes]
        operation, read, made = self.gradient_operation(derived, known, homes)
        known += [Window(count + each.tensor) for each in made]
        found = [None if index is None else known[index] for index in derived.results]
        repeats = {len(self.saved) + tensor: cuts for tensor, cuts in self.repeats}
        return GradientCall(
            operation, partial(operands_from, read, repeats), partial(self.gradients_from, found, repeats)
        )

    def gradient_operation(
        self, derived: BackwardPass, known: Sequence[Window | None], homes: Sequence[Window]
    ) -> tuple[Evaluation | None, list[int], tuple[Window, ...]]:
        """Returns the backward's operation, the tensors that it reads, and the windows of its outputs."""
        if derived.formula is None:
            return None, [], ()
        reads = dict(zip(derived.formula.operands, (known[index] for index in derived.operands), strict=True))
        for each in [each for each in reads if each in self.picks]:
            reads |= {source: self.among_saved(self.sources[source]) for source in self.picks[each].inputs}
        present = {each: window for each, window in reads.items() if window}
        read_windows, tensors = renumbered(list(present.values()))
        # The gradient of a window lies in that of its input. Any other output is a result of its own.
        owners = [homes[derived.results.index(len(known) + index)] for index in range(len(derived.formula.outputs))]
        made, _ = renumbered([each if each.cuts else Window(-1 - index) for index, each in enumerate(owners)])
        formula = with_windows(self.with_picks(derived.formula, list(present)), WindowMap(read_windows, made))
        return self.operation_for(formula), tensors, made

    def gradients_from(
        self, found: Sequence[Window | None], repeats: dict[int, Cuts], tensors: Sequence[Any]
    ) -> tuple[Tensor | None, ...]:
        """Returns nothing for the function's first argument, and then each input's gradient."""

        def tensor_at(window: Any) -> Tensor:
            return view_of(operands_from([window.tensor], repeats, tensors)[0], window.cuts)

        totals: list[Tensor | None] = [None] * self.inputs
        for source, window in zip(self.sources.values(), found, strict=False):
            if window:
                totals[source.tensor] = tensor_at(window)
        for pick, window in zip(self.picks.values(), found[len(self.sources) :], strict=True):
            if window:
                table, index = (tensor_at(self.among_saved(self.sources[each])) for each in pick.inputs)
                term, at = scattered(tensor_at(window), table, index), self.sources[pick.inputs[0]].tensor
                totals[at] = term if (earlier := totals[at]) is None else earlier + term
        return None, *totals


def operands_from(indices: Sequence[int], repeats: dict[int, Cuts], tensors: Sequence[Tensor]) -> list[Tensor]:
    return [folded(tensors[index], repeats[index]) if index in repeats else tensors[index] for index in indices]
