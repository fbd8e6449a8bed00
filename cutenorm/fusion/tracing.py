"""Runs a function under the recogniser, and assembles its formula."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..dtypes import dtype_name
from ..formula import steps
from ..formula.analysis import exchanges
from ..formula.definition import Formula, Output
from ..formula.graph import Node, ancestors, operand, substituted
from ..formula.text import to_text
from ..torch_private import fake_tensors
from .aten import mean_of
from .errors import MOST_NORMS, MOST_OPERANDS, MOST_OUTPUTS, MOST_REDUCTIONS, FusionError, check_limit
from .recogniser import Intermediate, Recogniser, Source, ViewStep, count_norms, take_views

tracers: set[int] = set()  # the threads that are in `trace`


class Blank(NamedTuple):
    """All of a tensor that a trace may depend on."""

    name: str
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    order: tuple[int, ...]  # of its axes in memory, outermost first
    expanded: tuple[bool, ...]  # which have stride 0

    def new(self) -> Tensor:
        shape = [1 if flag else size for size, flag in zip(self.shape, self.expanded, strict=True)]
        return torch.empty_permuted(shape, self.order, dtype=self.dtype, device=self.device).expand(self.shape)


class Program(NamedTuple):
    formula: str
    numbers: tuple[float, ...]
    operands: tuple[Source, ...]
    masks: tuple[int, ...]  # for each dropout, an operand of the full shape. Its keys follow the operands.
    results: tuple[Source | None, ...]  # counted through the call's tensors, then the formula's outputs
    container: str  # "tuple", "list", or "" for a lone tensor
    needs_sizes: bool  # it holds only for the sizes that it was traced with


class WatchedSize(tuple):
    """Tells the recogniser which sizes the function reads."""

    read: Callable[[int], None]

    def __getitem__(self, index: Any) -> Any:
        sizes = super().__getitem__(index)
        for size in sizes if isinstance(index, slice) else [sizes]:
            self.read(size)
        return sizes

    def __iter__(self) -> Iterator[int]:
        return iter(self[:])

    def __eq__(self, other: object) -> bool:
        return self[:] == (other[:] if isinstance(other, WatchedSize) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __add__(self, other: Any) -> Any:
        return self[:] + tuple(other)

    def __radd__(self, other: Any) -> Any:
        return tuple(other) + self[:]

    def __hash__(self) -> int:
        return hash(self[:])

    def numel(self) -> int:
        return torch.Size(self[:]).numel()


class SizeWatcher(TorchFunctionMode):
    def __init__(self, read: Callable[[int], None]) -> None:
        super().__init__()
        self.read = read

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = {name: value[:] if isinstance(value, WatchedSize) else value for name, value in (kwargs or {}).items()}
        result = func(*(each[:] if isinstance(each, WatchedSize) else each for each in args), **kwargs)
        if type(result) is int:  # size(0), numel(), len(), stride(0) ...
            self.read(result)
        elif isinstance(result, tuple) and all(type(each) is int for each in result):
            result = WatchedSize(result)
            result.read = self.read
        return result


def trace(
    run: Callable[[Sequence[Tensor]], Any],
    blanks: Sequence[Blank],
    captured: Sequence[Tensor],
    autocast: torch.dtype | None,
    stand_ins: bool,
) -> Program:
    """`run` takes a tensor for each blank. The last blanks stand for `captured`, which the function reaches itself."""
    with ExitStack() as stack:
        tracers.add(get_ident())
        stack.callback(tracers.remove, get_ident())
        casting = partial(torch.autocast, blanks[0].device.type, autocast) if autocast else ExitStack
        for context in (casting(), torch.inference_mode(), torch.enable_grad(), fake_tensors()):
            stack.enter_context(context)
        tensors = [blank.new() for blank in blanks]
        originals = dict(zip(map(id, captured[::-1]), tensors[::-1], strict=False))
        recogniser = Recogniser(tensors, originals, stand_ins, casting)
        with recogniser, SizeWatcher(recogniser.depends_on) if stand_ins else ExitStack():
            returned = run(tensors)
        container = type(returned).__name__ if type(returned) in (tuple, list) else ""
        results = [originals.get(id(each), each) for each in (returned if container else [returned])]
        return Assembly(recogniser, [blank.name for blank in blanks]).program(results, container)


class Assembly:
    def __init__(self, recogniser: Recogniser, names: Sequence[str]) -> None:
        self.recogniser, self.names, self.axis = recogniser, names, recogniser.axis

    def rows_last(self, tensor: Tensor) -> tuple[ViewStep, ...]:
        """The view that moves the reduced axis to the end."""
        if self.axis == -1 or not tensor.dim():
            return ()
        if tensor.dim() < -self.axis:
            return (ViewStep("unsqueeze", "default", (-1,)),)
        return (ViewStep("movedim", "int", (self.axis, -1)),)

    def operands(self, roots: Sequence[Node]) -> tuple[dict[Node, Node], list[Source], torch.Size]:
        """What each leaf that is used becomes, where it comes from, and the shape that they broadcast to."""
        used, sources, shapes = set(ancestors(roots)), {}, []
        for source, leaf in sorted(self.recogniser.leaves.items(), key=lambda item: item[0].index_):
            if leaf in used:
                tensor = take_views(self.recogniser.tensors[source.index_], source.views)
                sources[leaf] = Source(source.index_, source.views + self.rows_last(tensor))
                shapes.append(take_views(tensor, self.rows_last(tensor)).shape)
        check_limit(len(sources), MOST_OPERANDS, "tensors")
        full = torch.broadcast_shapes(*shapes)
        if not full or self.recogniser.reduced_sizes - {full[-1]}:
            raise FusionError("fuse needs rows of one width, which every reduction covers")
        operands: dict[Node, Node] = {}
        for (leaf, source), shape in zip(sources.items(), shapes, strict=True):
            name, taken = self.names[source.index_], {each.name for each in operands.values()}
            broadcast = "element" if shape == full else "column" if shape[-1:] == full[-1:] else "row"
            name = f"view {len(operands)} of {name}" if name in taken else name
            operands[leaf] = operand(name, broadcast, str(leaf.dtype))
        return operands, list(sources.values()), full

    def masks(
        self, roots: Sequence[Node], operands: list[Node], full: torch.Size
    ) -> tuple[list[Node], tuple[int, ...]]:
        """The keys of the dropouts that are used, and Program.masks."""
        used = {keys: tensor for keys, tensor in self.recogniser.masks.items() if keys[0] in ancestors(roots)}
        whole = [index for index, each in enumerate(operands) if each.step == "element"]
        if any(not whole or take_views(tensor, self.rows_last(tensor)).shape != full for tensor in used.values()):
            raise FusionError("fuse cannot take aten.dropout of a tensor that is broadcast afterwards")
        return [key for keys in used for key in keys], tuple(whole[0] for _ in used)

    def output(self, index: int, node: Node, tensor: Tensor, full: torch.Size) -> Output:
        moved = take_views(tensor, self.rows_last(tensor))
        if moved.shape not in (full, (*full[:-1], 1)):
            raise FusionError(
                f"result {index} has neither a value for each element nor one for each row; compute it outside of fuse"
            )
        order = tuple(sorted(range(moved.dim()), key=lambda axis: -moved.stride()[axis]))
        extent = "element" if moved.shape == full else "row"
        return Output(f"result {index}", node, dtype_name(tensor.dtype), extent, order=order)

    def program(self, returned: Sequence[Any], container: str) -> Program:
        recogniser, results = self.recogniser, list[Source | None]()
        computed: dict[tuple[int, Node | None], tuple[int, int, Intermediate]] = {}  # its output, its result, its trace
        back = () if self.axis == -1 else (ViewStep("movedim", "int", (-1, self.axis)),)
        for index, tensor in enumerate(returned):
            if tensor is not None and id(tensor) not in recogniser.traced:
                raise FusionError(f"result {index} is a {type(tensor).__name__} that was not made from the arguments")
            traced = recogniser.traced.get(id(tensor))
            if traced is None or traced.argument is not None:
                results.append(Source(traced.argument or 0, traced.views) if traced else None)
            else:
                place = computed.setdefault((id(traced.base), traced.node), (len(computed), index, traced))[0]
                results.append(Source(len(recogniser.tensors) + place, back + traced.views))
        check_limit(len(computed), MOST_OUTPUTS, "results")
        if not computed:
            raise FusionError("the function computes nothing from its tensors")

        roots = share_welford_steps([node for _, node in computed if node])
        operands, sources, full = self.operands(roots)
        outputs = [
            self.output(index, node, traced.base, full)
            for (_, index, traced), node in zip(computed.values(), substituted(roots, operands), strict=True)
        ]
        keys, masks = self.masks(roots, list(operands.values()), full)
        formula = Formula((*operands.values(), *keys), tuple(recogniser.numbers), tuple(outputs))
        check_limit(count_norms(roots), MOST_NORMS, "norms")
        reductions = sum(
            1 if group[0].step in ("centre", "deviations") else len(group) for group in exchanges(formula.expanded)
        )
        check_limit(reductions, MOST_REDUCTIONS, "reductions")
        numbers = tuple(recogniser.numbers.values())
        return Program(
            to_text(formula), numbers, tuple(sources), masks, tuple(results), container, not recogniser.stand_ins
        )


def share_welford_steps(roots: Sequence[Node]) -> list[Node]:
    """A row whose deviations are summed gets its mean from the same step."""
    for step in ancestors(roots):
        if step.step == "deviations" and mean_of(row := step.inputs[0]) in ancestors(roots):
            return share_welford_steps(substituted(roots, {mean_of(row): steps.centre(row)}))
    return list(roots)
