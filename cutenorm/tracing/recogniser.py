"""Turns torch ops into a formula, one at a time, as they run on tensors that have no memory.

Arithmetic becomes steps, each followed by the rounding that eager torch makes.
"""

import inspect
import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..formula import steps
from ..formula.analysis import pairings
from ..formula.dtypes import CODE_MAX, FLOATS, MASK, dtype_name
from ..formula.graph import Node, ancestors, substituted
from ..formula.steps import rounded
from ..formula.text import from_text
from ..ops.library import ops
from ..planning.operation import memory_order
from ..torch_private import DispatchMode, has_out_argument, tree_flatten, tree_map_only, without_modes
from .aten import Rule, name_and_overload, rule_for
from .errors import MOST_OPS, MOST_UNROLLED, FusionError, Unfollowed, UnknownOp, Unsupported, check_limit
from .mosaics import Mosaic, Tile, concatenated, padded
from .short_axes import is_short_product, summed_axis, unrolled_product, unrolled_sum
from .traced_tensors import TracedTensors
from .views import (
    PARTS,
    PERMUTATIONS,
    RESHAPES,
    Intermediate,
    Stored,
    ViewStep,
    changes_nothing,
    shares_memory,
)

VIEWS = {*PERMUTATIONS, *RESHAPES, *PARTS, "view", "view_as_real"}
JOINS = {"cat", "stack", "view_as_complex"}  # They may end or begin a rotation.
PADS = {"constant_pad_nd", "replication_pad1d", "replication_pad2d", "replication_pad3d"}
EXPANSIONS = {"expand", "expand_as"}
# On an argument that holds no floats, torch takes these before the launch, as it does a view.
TESTS = {"eq.Scalar", "ne.Scalar", "lt.Scalar", "le.Scalar", "gt.Scalar", "ge.Scalar"}


def is_view(op: Any) -> bool:
    name, overload = name_and_overload(op)
    return name in VIEWS and overload != "dtype"


class Recogniser(TracedTensors, DispatchMode):
    """Turns the ATen ops that torch code emits into the nodes of a formula.

    Run it under inference_mode, where composite ops arrive whole, with autocast's casts before them.
    """

    def __init__(self, has_dynamic_axes: bool, channels_last_ranks: tuple[int, ...]) -> None:
        """A GroupNorm of a channels-last input of one of these ranks keeps that layout, which torch's may not."""
        DispatchMode.__init__(self)
        TracedTensors.__init__(self, has_dynamic_axes)
        self.channels_last_ranks, self.expanded = channels_last_ranks, set[int]()
        self.ops, self.dispatched = 0, 0  # They count the ops that compute, and all ops.
        self.autocast: torch.dtype | None = None  # This is its state where the present op was called.
        self.depends_on_gaps = False  # The code has treated a tensor with gaps otherwise than a dense one.
        self.transposes_groups = False  # A GroupNorm's result has another layout than its input.

    def note_autocast(self) -> None:
        device = self.device.type
        self.autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # It asks about a tensor, such as for its device.
            return op(*args, **kwargs)
        self.dispatched += 1
        try:
            if op is torch.ops.aten.lift_fresh.default:
                return self.literal_tensor(op, args[0])
            if not torch.is_grad_enabled():
                raise Unsupported("under no_grad or in a custom autograd.Function; use detach()")
            for tensor in tree_flatten((args, kwargs))[0]:
                if isinstance(tensor, Tensor):
                    self.lookup(tensor)
            return self.translate(op, args, kwargs)
        except Unsupported as reason:
            raise FusionError(f"fuse cannot take {op.overloadpacket} {reason}") from None

    def literal_tensor(self, op: Any, values: Tensor) -> Tensor:
        """Takes `torch.tensor(number)`, whose values come in a real tensor."""
        if values.dim():
            raise Unsupported("of a tensor with axes that is made from Python numbers; pass it as an argument")
        with without_modes():
            number = values.item()
        self.remember(result := op(values), Intermediate(result, self.exact(number)))
        return result

    def translate(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, overload = name_and_overload(op)
        if op is ops._evaluate.default:
            return self.quantising(*args)
        if not has_out_argument(op) and (special := self.several_steps(name, op, args, kwargs)) is not None:
            return special
        if name == "repeat" or (
            f"{name}.{overload}" in TESTS and not args[0].is_floating_point() and self.lookup(args[0]).node is None
        ):
            return self.view(op, ViewStep(name, overload or "default", tuple(map(frozen, args[1:]))), args[0])
        if is_view(op) and not kwargs:
            name = "reshape" if name == "view" else name  # The call's own tensor may have gaps that this one lacks.
            return self.view(op, ViewStep(name, overload or "default", tuple(map(frozen, args[1:]))), args[0])
        if name in EXPANSIONS:  # Operands broadcast anyway.
            self.remember(result := op(*args, **kwargs), Intermediate(result, self.exact(args[0])))
            self.expanded |= {id(result), id(self.lookup(args[0]).base)}
            return result
        if name.removesuffix("_") == "dropout" and not (args[1] and args[2]):  # torch returns the same tensor.
            return args[0]
        if name in ("layer_norm", "rms_norm") and len(args[1]) > 1:
            return self.over_last_axes(op, *args)
        if rule := rule_for(op, args):
            return self.arithmetic(op, rule, args, kwargs, in_place=name.endswith("_"))
        if name.endswith("_as") and name != "type_as":  # It will spell out the other tensor's sizes.
            self.depends_on(args[1].numel())
        return self.decomposed(op, args, kwargs)

    def several_steps(self, name: str, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """Returns the result of an op that is part of a rotation or a mosaic, or sums over a short axis."""
        try:
            if (joined := self.joiner.translate(name, op, args, kwargs)) is not None:
                return joined
        except Unsupported:
            if name not in ("cat", "stack") or any(each in self.joiner.pieces for each in self.nodes_behind(args[0])):
                raise
            return self.concatenate(op(*args, **kwargs), name == "stack", *args, **kwargs)
        if name in PADS:
            return self.pad(op(*args, **kwargs), name != "constant_pad_nd", *args, **kwargs)
        if (
            name in ("sum", "mean")
            and (axis := summed_axis(*args, **kwargs))
            and self.is_short(args[0], axis, op(*args, **kwargs))
        ):
            like = op(*args, **kwargs)
            with self:
                return unrolled_sum(args[0], axis, name == "mean", like)
        if name == "matmul" and not has_out_argument(op) and args[0].dim() > 2:
            for size in args[0].shape[-2:]:
                self.depends_on(size)
            if is_short_product(args):
                like = op(*args)
                with self:
                    return unrolled_product(args[0], args[1], like)
        return None

    def is_short(self, x: Tensor, axis: int, result: Tensor) -> bool:
        """Tests whether a sum is over a short axis. A norm's own keeps its axis, or is along the known row."""
        if (
            axis == self.leaves.row_axis
            or (result.dim() == x.dim() and not self.reduced_sizes)
            or not result.is_contiguous()
        ):
            return False
        self.depends_on(x.shape[axis])
        return x.shape[axis] <= MOST_UNROLLED

    def nodes_behind(self, tensors: Sequence[Tensor]) -> list[Node]:
        """Returns all that the tensors are computed from. A result that only repeats an edge has no node of its own."""
        found = []
        for tensor in tensors:
            with suppress(Unsupported):
                found.append(self.exact(tensor))
        return ancestors(found)

    def remember_mosaic(self, result: Tensor, mosaic: Mosaic) -> Tensor:
        for cut in (cut for tile in mosaic.tiles for cut in tile.cuts):
            self.depends_on(cut.stop - cut.start)
        self.remember(result, Intermediate(result, self.leaves.defer(result, mosaic)))
        return result

    def concatenate(self, result: Tensor, stacks: bool, parts: Sequence[Tensor], dim: int = 0) -> Tensor:
        with self:
            parts = [each.unsqueeze(dim) if stacks else each for each in parts if each.numel()]
        if not parts:
            raise Unsupported("of empty tensors")
        cuts, inside = concatenated(parts, [*map(self.lookup, parts)], dim % result.dim() - result.dim())
        dtype = dtype_name(result.dtype)
        tiles = [Tile((cut,), rounded(self.exact(parts[at]), dtype)) for at, cut in cuts.items()]
        return self.remember_mosaic(result, Mosaic(tiles, inside))

    def pad(self, result: Tensor, repeats: bool, x: Tensor, padding: Sequence[int], value: float = 0) -> Tensor:
        if value != 0 or math.copysign(1, value) < 0:
            raise Unsupported(f"with the value {value}; it pads with zeros, or repeats the edges")
        cuts = padded(x.shape, padding)
        if self.leaves.groups and x.dim() in self.channels_last_ranks and x.movedim(1, -1).is_contiguous():
            result = result.movedim(1, -1).contiguous().movedim(-1, 1) if x.stride(1) == 1 < x.shape[1] else result
        return self.remember_mosaic(result, Mosaic([Tile(cuts, self.exact(x))], cuts if repeats else ()))

    def decomposed(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            # An op inside another meets autocast too, which torch has set aside by the time it gets here.
            with self, torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext():
                result = op.decompose(*args, **kwargs)
        except FusionError as inner:
            raise type(inner)(f"fuse cannot take {op.overloadpacket} (inside it, {inner})") from None
        if result is NotImplemented:
            raise UnknownOp(f"fuse cannot take {op.overloadpacket}")
        return result

    def quantising(self, operands: Sequence[Tensor], *request: Any) -> list[Tensor]:
        """Takes a call of `quantise` or a `*_quant` function, whose steps join those of the traced function."""
        formula = from_text(request[1])
        if formula.outputs[0].dtype not in CODE_MAX or formula.parts[1:] or pairings(formula):
            raise Unsupported("but for `quantise` and the `*_quant` functions; write the rest in plain torch")
        results, x = ops._evaluate.default(operands, *request), operands[0]
        self.along(x, -1)
        known = dict(zip(formula.operands, map(self.exact, operands), strict=True))
        known |= dict(zip(formula.numbers, map(self.number, request[2]), strict=True))
        nodes = substituted([output.node for output in formula.outputs], known)
        for output, node, result in zip(formula.outputs, nodes, results, strict=True):
            if output.dtype in FLOATS and output.extent == "element":
                self.remember(result, Intermediate(result, rounded(node, output.dtype)))
            else:
                self.remember(result, Intermediate(result, node, stored=Stored(output, x.shape)))
        return results

    def over_last_axes(self, op: Any, x: Tensor, shape: Sequence[int], *rest: Any) -> Tensor:
        op(x, shape, *rest)  # This raises what torch does for wrong shapes.
        with self:
            flat = [each.flatten(-len(shape)) if isinstance(each, Tensor) else each for each in (x, *rest)]
            return op(flat[0], flat[0].shape[-1:], *flat[1:]).unflatten(-1, shape)

    def view(self, op: Any, step: ViewStep, tensor: Tensor) -> Any:
        takes_all = (
            step.op == "slice" and step.arguments[1:2] == (0,) and step.arguments[2] > 2**62 and len(step.arguments) < 4
        )
        if step.op in PARTS and not takes_all:
            self.depends_on(tensor.shape[(*step.arguments, 0, 0)[PARTS[step.op]]])
        results, traced = op(tensor, *step.arguments), self.lookup(tensor)
        several = isinstance(results, list | tuple)
        for index, result in enumerate(results if several else [results]):
            views = (*traced.views, step._replace(part=index if several else None))
            is_whole = shares_memory(result, traced.base) and changes_nothing(traced.base, views)
            self.remember(result, replace(traced, views=() if is_whole else views))
        self.depends_on_gaps |= step.op in RESHAPES and traced.argument is not None and not tensor.is_contiguous()
        return results

    def check_writable(self, tensor: Tensor) -> None:
        traced = self.lookup(tensor)
        is_whole = tensor.numel() == traced.base.numel() and shares_memory(tensor, traced.base)
        if traced.argument is not None or not is_whole or id(traced.base) in self.expanded:
            raise Unsupported("on an argument or a part of a tensor, since it writes in place")
        if any(shares_memory(tensor, each) for each in self.tensors):
            raise Unfollowed("it writes to a tensor from outside, through `detach`")

    def laid_out_for_groups(self, x: Tensor, result: Tensor) -> Tensor:
        """Returns a GroupNorm's result in the layout that it will have.

        torch may change a GroupNorm's memory format, which takes a slow kernel. Callers can keep their own.
        """

        def is_channels_last(tensor: Tensor) -> bool:
            is_image = tensor.shape == x.shape and x.dim() in self.channels_last_ranks
            return is_image and torch.empty_like(tensor).movedim(1, -1).is_contiguous()

        if is_channels_last(x) and any(map(is_channels_last, self.tensors)):
            return torch.empty_like(x, dtype=result.dtype)
        self.transposes_groups |= memory_order(torch.empty_like(x)) != memory_order(result)
        return result

    def arithmetic(self, op: Any, rule: Rule, args: Any, kwargs: Any, in_place: bool) -> Any:
        self.ops += 1
        check_limit(self.ops, MOST_OPS, "ops")
        if in_place:
            self.check_writable(args[0])
        results = op(*args, **kwargs)
        if rule.in_groups:
            results = self.laid_out_for_groups(args[0], results)
        tensors = results if isinstance(results, tuple) else (results,)
        self.dtype = dtype = dtype_name(tensors[0].dtype)
        if dtype == MASK and rule.compares:
            self.dtype, dtype = dtype_name(torch.result_type(args[0], args[-1])), "float32"
        if dtype not in FLOATS:
            raise Unsupported(f"with a result of {dtype}")
        if (
            in_place and len(args) > 1 and isinstance(args[1], Tensor) and args[1].is_floating_point()
        ):  # It computes in the wider dtype.
            self.dtype = dtype_name(torch.result_type(*args[:2]))
        try:
            inspect.signature(rule.translate).bind(self, *args, **kwargs)
        except TypeError:
            raise Unsupported("with these arguments") from None
        given = [each for each in tree_flatten((args, kwargs))[0] if isinstance(each, Tensor)]
        frame = None if rule.reduces or rule.picks else self.frame_among(given, tensors[0])
        found = None
        if frame:
            with suppress(Unsupported):
                moved = tree_map_only(Tensor, partial(self.in_frame, frame), (args, kwargs))
                found = rule.translate(self, *moved[0], **moved[1]), self.in_frame(frame, tensors[0], is_result=True)
        nodes, base = found or (rule.translate(self, *args, **kwargs), None)
        if in_place:  # Other views of that memory would now be out of date.
            self.traced = {key: each for key, each in self.traced.items() if not shares_memory(each.base, results)}
        for tensor, node in zip(tensors, nodes if isinstance(nodes, tuple) else (nodes,), strict=True):
            is_exact = dtype == "float64" or rule.compares
            traced = Intermediate(tensor, node if is_exact else rounded(rounded(node, self.dtype), dtype))
            if rule.reduces and tensor.dim() < args[0].dim():  # It has no keepdim.
                squeeze = ViewStep("squeeze", "dim", (self.leaves.row_axis,))
                traced = replace(traced, base=tensor.unsqueeze(self.leaves.row_axis), views=(squeeze,))
            elif frame and base is not None:
                traced = replace(traced, base=base, views=frame.views)
                self.remember(traced.base, replace(traced, views=()))
            self.remember(tensor, traced)
        return results


def frozen(argument: Any) -> Any:
    return tuple(argument) if isinstance(argument, list) else argument


def count_norms(roots: Sequence[Node]) -> int:
    """Counts the norms that the roots need, each of which takes one square root of a reduction."""
    nodes = ancestors(steps.expanded(roots))
    roots_of_rows = (each for each in nodes if each.op in ("sqrt", "rsqrt") and not each.is_wide)
    return sum(any(source.reduces for source in ancestors([each])) for each in roots_of_rows)
