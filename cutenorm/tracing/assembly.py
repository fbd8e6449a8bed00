"""From what the recogniser has seen to a formula, and the views to take round its launch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula import steps
from ..formula.analysis import reduction_rounds
from ..formula.definition import Formula, Output
from ..formula.dtypes import dtype_name
from ..formula.graph import Broadcast, Node, ancestors, operand, substituted
from ..formula.text import to_text
from .aten import mean_of
from .errors import MOST_NORMS, MOST_OPERANDS, MOST_OUTPUTS, MOST_REDUCTIONS, FusionError, Unfollowed, check_limit
from .proxies import Proxy, watched_in
from .recogniser import Recogniser, count_norms
from .tensor_meta import DynamicAxes
from .views import ALONG_CHANNELS, NEW_FIRST_AXIS, Intermediate, Source, ViewStep, shares_memory, take_views


class Program(NamedTuple):
    formula: str
    numbers: tuple[float, ...]
    operands: tuple[Source, ...]
    masks: tuple[int, ...]  # Each dropout names an operand of the full shape. Its keys follow the operands.
    results: tuple[Source | None, ...]  # They are counted through the call's tensors, and then the formula's outputs.
    container: str  # It is "tuple", "list", or "" for a lone tensor.
    is_specific: bool  # It holds only for the sizes, or only for the gaps, that it was traced with.
    transposes_groups: bool  # A GroupNorm in it changes the layout, and so moves an element at a time.

    def is_plain(self, tensors: int) -> bool:
        """Tests whether the program holds for any row count, and takes and returns that many tensors as they are, in
        order.
        """
        in_order = tuple(map(Source, range(tensors + len(self.results))))
        return self.operands + self.results == in_order and not (self.masks or self.is_specific)


class Assembly:
    def __init__(self, recogniser: Recogniser, names: Sequence[str], dynamic: DynamicAxes) -> None:
        self.recogniser, self.names, self.dynamic, self.axis = recogniser, names, dynamic, recogniser.axis

    def rows_last(self, tensor: Tensor) -> tuple[ViewStep, ...]:
        """Returns the view that moves the reduced axis to the end."""
        if self.axis == -1 or not tensor.dim():
            return ()
        if tensor.dim() < -self.axis:
            return (ViewStep("unsqueeze", "default", (-1,)),)
        return (ViewStep("movedim", "int", (self.axis, -1)),)

    def operands(
        self, roots: Sequence[Node], taken: Sequence[Node]
    ) -> tuple[dict[Node, Node], list[Source], torch.Size]:
        """Returns what each leaf that is used becomes, where it comes from, and the shape that they broadcast to."""
        if self.recogniser.groups:
            return self.grouped_operands(roots)
        used, sources, shapes = set(ancestors(roots)), {}, []
        for source, leaf in sorted(self.recogniser.leaves.items(), key=lambda item: item[0].index_):
            if leaf in used:
                tensor = self.recogniser.tensor_of(source)
                sources[leaf] = Source(source.index_, source.views + self.rows_last(tensor))
                shapes.append(take_views(tensor, self.rows_last(tensor)).shape)
        check_limit(len(sources), MOST_OPERANDS, "tensors")
        tables = {each.inputs[0] for each in used if each.op == "angles"}
        full = torch.broadcast_shapes(
            *((*shape[:-1], 1) if leaf in tables else shape for leaf, shape in zip(sources, shapes, strict=True))
        )
        if not full or self.recogniser.reduced_sizes - {full[-1]}:
            raise FusionError("fuse needs rows of one width, which every reduction covers")
        operands: dict[Node, Node] = {}
        for (leaf, source), shape in zip(sources.items(), shapes, strict=True):
            name, names = self.names[source.index_], [each.name for each in (*taken, *operands.values())]
            broadcast = Broadcast.COLUMN if shape[-1:] == full[-1:] else Broadcast.ROW
            broadcast = Broadcast.ELEMENT if shape == full else broadcast
            name = f"view {len(names)} of {name}" if name in names else name
            operands[leaf] = operand(name, Broadcast.TABLE if leaf in tables else broadcast, str(leaf.dtype))
        return operands, list(sources.values()), full

    def grouped_operands(self, roots: Sequence[Node]) -> tuple[dict[Node, Node], list[Source], torch.Size]:
        used, recogniser = set(ancestors(roots)), self.recogniser
        if steps_with_columns := [each.op for each in used if each.op in ("dropout", "rotate")]:
            raise FusionError(f"fuse takes no {steps_with_columns[0]} beside a norm over groups of channels")
        read = sorted((item for item in recogniser.leaves.items() if item[1] in used), key=lambda item: item[0].index_)
        check_limit(len(read), MOST_OPERANDS, "tensors")
        shapes = {
            source: recogniser.tensor_of(source).shape for source, _ in read if ALONG_CHANNELS not in source.views
        }
        full, operands, sources = torch.broadcast_shapes(*shapes.values()), dict[Node, Node](), []
        for (index, views), leaf in read:
            shape, name = shapes.get(Source(index, views)), self.names[index]
            if shape is None:
                views = views[:-1]
            elif shape != full:
                lined_up = (*[1] * (len(full) - len(shape)), *shape)
                if any(size != 1 for size in lined_up[2:]) or full not in shapes.values():
                    raise FusionError(
                        f"{name} must have the shape of GroupNorm's input, or one value for all of its pixels"
                    )
                views += (NEW_FIRST_AXIS,) * (len(full) - len(shape))
                if lined_up[1] != full[1]:
                    recogniser.depends_on(full[1])
                    views += (ViewStep("expand", "default", ((-1, full[1], *[-1] * (len(full) - 2)),)),)
            name = f"view {len(operands)} of {name}" if name in [each.name for each in operands.values()] else name
            operands[leaf] = operand(name, Broadcast.ELEMENT if shape == full else Broadcast.COLUMN, str(leaf.dtype))
            sources.append(Source(index, views))
        return operands, sources, full

    def masks(
        self, roots: Sequence[Node], operands: list[Node], full: torch.Size | None
    ) -> tuple[list[Node], tuple[int, ...]]:
        """Returns the keys of the dropouts that are used, and Program.masks."""
        used = {keys: tensor for keys, tensor in self.recogniser.masks.items() if keys[0] in ancestors(roots)}
        whole = [index for index, each in enumerate(operands) if each.is_full_size]
        if any(not whole or take_views(tensor, self.rows_last(tensor)).shape != full for tensor in used.values()):
            raise FusionError(
                "fuse cannot take aten.dropout of a tensor that is broadcast afterwards, or beside other rows"
            )
        return [key for keys in used for key in keys], tuple(whole[0] for _ in used)

    def shape_of(self, traced: Intermediate) -> torch.Size:
        return traced.stored.shape if traced.stored else take_views(traced.base, self.rows_last(traced.base)).shape

    def output(self, index: int, node: Node, traced: Intermediate, full: torch.Size) -> Output:
        tensor, moved = traced.base, take_views(traced.base, self.rows_last(traced.base))
        order = tuple(sorted(range(moved.dim()), key=lambda axis: -moved.stride()[axis]))
        if traced.stored and traced.stored.shape == full:
            kept = traced.stored.output
            laid_out = order if kept.extent == "element" else None
            return replace(kept, name=f"result {index}", node=node, like=None, order=laid_out)
        if traced.stored or (moved.shape != full and (self.recogniser.groups or moved.shape != (*full[:-1], 1))):
            raise FusionError(
                f"result {index} has neither a value for each element nor one for each row; compute it outside of fuse"
            )
        extent = "element" if moved.shape == full else "row"
        return Output(f"result {index}", node, dtype_name(tensor.dtype), extent, order=order)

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
        recogniser, results = self.recogniser, list[Source | None]()
        computed: dict[tuple[int, Node | None], tuple[int, int, Intermediate]] = {}  # its output, its result, its trace
        back = () if self.axis == -1 else (ViewStep("movedim", "int", (-1, self.axis)),)
        for index, tensor in enumerate(returned):
            if tensor is not None and id(tensor) not in recogniser.traced:
                kind = type(watched_in(tensor).value if type(tensor) is Proxy else tensor).__name__
                raise FusionError(f"result {index} is a {kind} that was not made from the arguments")
            traced = recogniser.traced.get(id(tensor))
            if traced is None or traced.argument is not None:
                results.append(Source(traced.argument or 0, traced.views) if traced else None)
            else:
                place = computed.setdefault((id(traced.base), traced.node), (len(computed), index, traced))[0]
                results.append(Source(len(recogniser.tensors) + place, back + traced.views))
        check_limit(len(computed), MOST_OUTPUTS, "results")
        if not computed:
            raise FusionError("the function computes nothing from its tensors")
        self.check_own_memory([each for _, _, each in computed.values()])

        roots = share_welford_steps([node for _, node in computed if node])
        recogniser.joiner.check_whole(roots)
        shapes = [self.shape_of(each)[:-1] for _, _, each in computed.values()]
        with_rows = [shape for shape, root in zip(shapes, roots, strict=True) if has_rows(root)]
        second = next(
            (shape for shape in with_rows if shape != with_rows[0] and not recogniser.groups), None
        )  # as K's is, beside Q's
        if second is not None and (len(set(with_rows)) > 2 or len(second) != len(with_rows[0])):
            raise FusionError("fuse takes rows of at most two shapes, which have the same number of axes")
        operands, sources, outputs = list[Node](), list[Source](), dict[int, Output]()
        for in_second in (False, True)[: 1 + (second is not None)]:
            own = [each for each in computed.values() if (shapes[each[0]] == second) == in_second]
            made, read, full = self.operands([roots[place] for place, _, _ in own], operands)
            for place, index, traced in own:
                output = self.output(index, substituted([roots[place]], made)[0], traced, full)
                outputs[place] = replace(output, second=in_second or None)
            operands, sources = [*operands, *made.values()], [*sources, *read]
        keys, masks = self.masks(roots, operands, full if second is None else None)
        in_order = tuple(outputs[place] for place in sorted(outputs))
        formula = Formula((*operands, *keys), tuple(recogniser.numbers), in_order, groups=recogniser.groups or None)
        check_limit(count_norms(roots), MOST_NORMS, "norms")
        reductions = sum(
            1 if group[0].op in ("centre", "deviations") else len(group) for group in reduction_rounds(formula.expanded)
        )
        check_limit(reductions, MOST_REDUCTIONS, "reductions")
        any_size = self.dynamic == "leading" or (self.dynamic == "images" and recogniser.groups)
        return Program(
            to_text(formula),
            numbers=tuple(recogniser.numbers.values()),
            operands=tuple(sources),
            masks=masks,
            results=tuple(results),
            container=container,
            is_specific=not any_size or recogniser.depends_on_gaps,
            transposes_groups=recogniser.transposes_groups,
        )


def has_rows(root: Node) -> bool:
    return any(each.reduces or each.op == "rotate" for each in ancestors(steps.expanded([root])))


def share_welford_steps(roots: Sequence[Node]) -> list[Node]:
    """Takes a row's mean from the Welford step that sums its deviations, where there is one."""
    for step in ancestors(roots):
        if step.op == "deviations" and mean_of(row := step.inputs[0]) in ancestors(roots):
            return share_welford_steps(substituted(roots, {mean_of(row): steps.centre(row)}))
    return list(roots)
