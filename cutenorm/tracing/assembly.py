"""From what the recogniser has seen to a formula, and the views to take round its launch."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula import steps
from ..formula.analysis import reduction_rounds
from ..formula.definition import Formula, Output
from ..formula.dtypes import dtype_name
from ..formula.graph import Node, ancestors, substituted
from ..formula.text import to_text
from ..formula.windows import Cuts, Window, WindowMap, window_shape
from .aten import mean_of
from .errors import (
    MOST_NORMS,
    MOST_OPERANDS,
    MOST_OUTPUTS,
    MOST_PARTS,
    MOST_REDUCTIONS,
    FusionError,
    Unfollowed,
    check_limit,
)
from .operands import OperandList, cuts_with_rows_last, rows_last
from .placing import Placement, has_rows, placed
from .proxies import Proxy, watched_in
from .recogniser import Recogniser, count_norms
from .tensor_meta import DynamicAxes
from .views import Intermediate, Source, ViewStep, shares_memory, take_views


class Program(NamedTuple):
    formula: str
    numbers: tuple[float, ...]
    operands: tuple[Source, ...]
    masks: tuple[int, ...]  # Each dropout names an operand of the full shape. Its keys follow the operands.
    results: tuple[Source | None, ...]  # They are counted through the call's tensors, and then the formula's outputs.
    container: str  # It is "tuple", "list", or "" for a lone tensor.
    is_specific: bool  # It holds only for the sizes, or only for the gaps, that it was traced with.
    transposes_groups: bool  # A GroupNorm in it changes the layout, and so moves an element at a time.
    is_one_kernel: bool = False  # torch too computes it in one kernel.

    def is_plain(self, tensors: int) -> bool:
        """Tests whether the program holds for any row count, and takes and returns that many tensors as they are, in
        order.
        """
        in_order = tuple(map(Source, range(tensors + len(self.results))))
        return self.operands + self.results == in_order and not (self.masks or self.is_specific)


class OutputTile(NamedTuple):
    """One tile of one result."""

    result: int
    cuts: Cuts  # These and the shape have the rows along the last axis.
    shape: tuple[int, ...]
    node: Node


class Assembly:
    def __init__(self, recogniser: Recogniser, names: Sequence[str], dynamic: DynamicAxes) -> None:
        self.recogniser, self.leaves, self.dynamic = recogniser, recogniser.leaves, dynamic
        self.operands = OperandList(self.leaves, names)

    def rows_last(self, tensor: Tensor) -> Tensor:
        return take_views(tensor, rows_last(self.leaves, tensor.dim()))

    def tiles(self, results: Sequence[Placement]) -> list[OutputTile]:
        found = []
        for number, result in enumerate(results):
            whole = result.stored.shape if result.stored else self.rows_last(result.tensor).shape
            for cuts, node in result.mosaic.tiles:
                own = cuts_with_rows_last(self.leaves, cuts)
                found.append(OutputTile(number, own, window_shape(whole, own), node))
        roots = share_welford_steps([each.node for each in found])
        self.recogniser.joiner.check_whole(roots)
        return [each._replace(node=root) for each, root in zip(found, roots, strict=True)]

    def parts(self, tiles: Sequence[OutputTile]) -> list[list[OutputTile]]:
        """Groups the tiles by the shape of their rows. A pointwise result joins the first group that fits it."""

        def width(tile: OutputTile) -> int:
            if tile.shape[-1:] not in ((), (1,)) or self.leaves.groups:
                return tile.shape[-1]
            tensors = (self.leaves.tensor_of(source) for source in self.leaves.read_by([tile.node]).values())
            return max((size for each in tensors for size in self.rows_last(each).shape[-1:]), default=1)

        keys = [(*each.shape[:-1], width(each)) for each in tiles]
        own = [bool(each.cuts) or has_rows(each.node) for each in tiles]
        shapes = list(dict.fromkeys(compress(keys, own))) or keys[:1]
        if len(set(map(len, shapes))) > 1:
            raise FusionError("fuse needs the rows of all results to have the same number of axes")
        check_limit(len(shapes), MOST_PARTS, "shapes of rows")
        fitting = [
            [shape for shape in shapes if shape == key] or [each for each in shapes if each[:-1] == key[:-1]] or shapes
            for key in keys
        ]
        return [[each for each, homes in zip(tiles, fitting, strict=True) if homes[0] == shape] for shape in shapes]

    def masks(self, roots: Sequence[Node], full: torch.Size | None) -> tuple[list[Node], tuple[int, ...]]:
        """Returns the keys of the dropouts that are used, and Program.masks."""
        used = {keys: tensor for keys, tensor in self.recogniser.masks.items() if keys[0] in ancestors(roots)}
        whole = [index for index, each in enumerate(self.operands.reads) if each.operand.is_full_size]
        if any(not whole or self.rows_last(tensor).shape != full for tensor in used.values()):
            raise FusionError(
                "fuse cannot take aten.dropout of a tensor that is broadcast afterwards, or beside other rows"
            )
        return [key for keys in used for key in keys], tuple(whole[0] for _ in used)

    def output(self, result: Placement, tile: OutputTile, full: torch.Size) -> Output:
        name, moved = f"result {result.index}", self.rows_last(result.tensor)
        order = tuple(sorted(range(moved.dim()), key=lambda axis: -moved.stride()[axis]))
        if result.stored and result.stored.shape == full and not tile.cuts:
            kept = result.stored.output
            return replace(
                kept, name=name, node=tile.node, like=None, order=order if kept.extent == "element" else None
            )
        if result.stored or (tile.shape != full and (self.leaves.groups or tile.shape != (*full[:-1], 1))):
            raise FusionError(
                f"{name} has neither a value for each element nor one for each row; compute it outside of fuse"
            )
        if not moved.is_floating_point():
            raise FusionError(f"{name} is a mask; compute it outside of fuse")
        name = f"{name} from {', '.join(str(cut.start) for cut in tile.cuts)} on" if tile.cuts else name
        return Output(name, tile.node, dtype_name(moved.dtype), "element" if tile.shape == full else "row", order=order)

    def outputs_of(self, part: Sequence[OutputTile], results: Sequence[Placement]) -> tuple[list[Output], torch.Size]:
        """Returns one part's outputs, and the shape of its elements."""
        roots, sizes = [each.node for each in part], set(self.recogniser.reduced_sizes)
        if self.leaves.groups:
            made, full = self.operands.of_groups(roots)
        else:
            made, full = self.operands.of_rows(roots, next((each.shape for each in part if each.cuts), ()))
        nodes = substituted(roots, made)
        reduced = [each.inputs[0] for each in ancestors(steps.expanded(nodes)) if each.reduces]
        is_covered = full[-1:] and (not reduced or not sizes or full[-1] in sizes)
        if not is_covered or (len(sizes) > 1 and (1 in sizes or not all(each.is_wide for each in reduced))):
            raise FusionError("fuse needs rows of one width, which every reduction covers")
        outputs = [
            self.output(results[each.result], each._replace(node=node), full)
            for each, node in zip(part, nodes, strict=True)
        ]
        check_limit(count_norms(nodes), MOST_NORMS, "norms")
        rounds = reduction_rounds(Formula((), (), tuple(outputs)).expanded)
        check_limit(
            sum(1 if each[0].op in ("centre", "deviations") else len(each) for each in rounds),
            MOST_REDUCTIONS,
            "reductions",
        )
        return outputs, full

    def formula(self, results: Sequence[Placement]) -> tuple[Formula, list[Source], tuple[int, ...]]:
        """Returns the formula, where its tensors come from, and Program.masks."""
        tiles, outputs = self.tiles(results), dict[OutputTile, Output]()
        parts = self.parts(tiles)
        for number, part in enumerate(parts):
            own, full = self.outputs_of(part, results)
            outputs |= {tile: replace(output, part=number) for tile, output in zip(part, own, strict=True)}
        keys, masks = self.masks([each.node for each in tiles], None if parts[1:] else full)
        sources, reads = self.operands.windows(may_share=not keys)
        check_limit(len(set(sources)), MOST_OPERANDS, "tensors")
        reads += map(Window, range(len(sources), len(sources) + len(keys)))
        insides = [
            Window(number, cuts_with_rows_last(self.leaves, each.mosaic.inside)) for number, each in enumerate(results)
        ]
        windows = WindowMap(
            tuple(reads), tuple(Window(*each[:2]) for each in tiles), tuple(each for each in insides if each.cuts)
        )
        formula = Formula(
            (*(each.operand for each in self.operands.reads), *keys),
            tuple(self.recogniser.numbers),
            tuple(outputs[each] for each in tiles),
            groups=self.leaves.groups or None,
            windows=windows if any(each.cuts for each in windows.operands + windows.outputs) else None,
        )
        return formula, sources, masks

    def check_own_memory(self, results: Sequence[Intermediate]) -> None:
        """Refuses a result that is a view of an input or of another result.

        The kernel gives each result new memory, so a write to one would not show in the tensor that it views.
        """
        for index, result in enumerate(results):
            others = [*self.recogniser.tensors, *(each.base for each in results[:index])]
            is_expanded = any(
                size > 1 and not stride for size, stride in zip(result.base.shape, result.base.stride(), strict=True)
            )
            if is_expanded or any(shares_memory(result.base, each) for each in others):
                raise Unfollowed("it returns a detached or expanded view, which the kernel would copy")
            if result.node is None:
                raise FusionError("fuse cannot return a tensor that is complex or not filled")

    def program(self, returned: Sequence[Any], container: str) -> Program:
        recogniser = self.recogniser
        computed: dict[tuple[int, Node | None], tuple[int, Intermediate]] = {}  # Each has its first position.
        for index, tensor in enumerate(returned):
            if tensor is not None and id(tensor) not in recogniser.traced:
                kind = type(watched_in(tensor).value if type(tensor) is Proxy else tensor).__name__
                raise FusionError(f"result {index} is a {kind} that was not made from the arguments")
            if (traced := recogniser.traced.get(id(tensor))) and traced.argument is None:
                computed.setdefault((id(traced.base), traced.node), (index, traced))
        check_limit(len(computed), MOST_OUTPUTS, "results")
        if not computed:
            raise FusionError("the function computes nothing from its tensors")
        self.check_own_memory([each for _, each in computed.values()])
        results = placed(self.leaves, list(computed.values()), recogniser.reframings)
        formula, sources, masks = self.formula(results)

        def source_of(traced: Intermediate) -> Source:
            if traced.argument is not None:
                return Source(traced.argument, traced.views)
            number, axis = list(computed).index((id(traced.base), traced.node)), self.leaves.row_axis
            turn = () if axis == -1 else (ViewStep("movedim", "int", (-1, axis)),)
            return Source(len(recogniser.tensors) + number, turn + results[number].back + traced.views)

        any_size = self.dynamic == "leading" or (self.dynamic == "images" and self.leaves.groups)
        return Program(
            to_text(formula),
            numbers=tuple(recogniser.numbers.values()),
            operands=tuple(sources),
            masks=masks,
            results=tuple(None if each is None else source_of(recogniser.traced[id(each)]) for each in returned),
            container=container,
            is_specific=not any_size or recogniser.depends_on_gaps,
            transposes_groups=recogniser.transposes_groups,
            is_one_kernel=recogniser.ops == 1 and not formula.groups,
        )


def share_welford_steps(roots: Sequence[Node]) -> list[Node]:
    """Takes a row's mean from the Welford step that sums its deviations, where there is one."""
    for step in ancestors(roots):
        if step.op == "deviations" and mean_of(row := step.inputs[0]) in ancestors(roots):
            return share_welford_steps(substituted(roots, {mean_of(row): steps.centre(row)}))
    return list(roots)
