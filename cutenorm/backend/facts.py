"""Learns what a node of Dynamo's graph does from the ATen ops that it emits when it runs on blanks.

No node is judged by its name. One that cannot be run, or that is not torch's own, is *unknown*: it may write to any of
its inputs, or change a mode such as autocast.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.utils.flop_counter import flop_registry

from ..torch_private import (
    MAKE_DUAL,
    OP_TYPES,
    DispatchMode,
    has_effects,
    inductor,
    named_arguments,
    tree_flatten,
    written_arguments,
)
from ..tracing.aten import name_and_overload, rule_for
from ..tracing.purity import is_torch_op
from ..tracing.recogniser import EXPANSIONS, JOINS, PADS, is_view
from ..tracing.short_axes import is_short_product
from ..tracing.trace import Trace, autocast_to
from ..tracing.views import shares_memory
from .examples import hint, is_plain, shard_of, tensors_of, value_of

NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool, torch.Size)
SIZE_FUNCTIONS = (
    torch.Size,
    torch.sym_int,
    torch.sym_float,
    torch.sym_max,
    torch.sym_min,
    torch.sym_sum,
    torch.sym_not,
)
MOST_KNOWN = 4096


class Facts(NamedTuple):
    ops: tuple[str, ...] = ()  # These are ATen ops, such as "add" or "convolution".
    is_known: bool = True
    written: frozenset[int] = frozenset()  # These are places among the node's `all_input_nodes`.
    lacking: str = ""  # This is the first of its ops that the recogniser does not take.
    computes: bool = False  # It does more than view or repeat its input.
    reduced: tuple[int, ...] | None = None  # If it reduces, these are the reduced axes of its first input.
    is_root: bool = False
    in_groups: bool = False
    joins: bool = False  # It may be part of a rotation.
    tiles: bool = False  # It is a `cat`, a `stack` or a pad.
    picks: bool = False  # It takes rows of a matrix by an index.
    mixes: bool = False  # It multiplies each token's streams by a small matrix. Inductor calls a library for that.
    is_random: bool = False
    is_opaque: bool = False  # Inductor calls a kernel for it, and fuses nothing with that.
    is_idle: bool = False  # It is a dropout that is off. Dynamo's example of it is a copy, and eager's result is not.
    unsettles: bool = False  # It changes a tensor's shape or tangent in place, after which no example can be trusted.


UNKNOWN = Facts(is_known=False)


class Stub(NamedTuple):
    place: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Listener(DispatchMode):
    def __init__(self, blanks: Sequence[tuple[int, Tensor]]) -> None:
        super().__init__()
        self.blanks, self.facts = blanks, Facts()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        (name, _), rule, named = name_and_overload(op), rule_for(op, args), named_arguments(op, args, kwargs)
        joins = name in JOINS and "out" not in named and joins_columns(name, named)
        tiles = name in (*PADS, "cat", "stack") and "out" not in named
        mixes = name == "matmul" and "out" not in named and is_short_product(args)
        is_taken = rule or joins or tiles or mixes or is_view(op) or name in (*EXPANSIONS, "repeat")
        if not is_taken and op.namespace == "aten":
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        targets = [each for each in tree_flatten(written_arguments(op, named))[0] if isinstance(each, Tensor)]
        written = {place for place, blank in self.blanks if any(shares_memory(blank, each) for each in targets)}
        facts, is_idle = self.facts, name == "dropout" and not (args[1] and args[2])
        self.facts = Facts(
            ops=(*facts.ops, name.removesuffix("_")),
            is_known=facts.is_known and not has_effects(op),
            written=facts.written | written,
            lacking=facts.lacking or ("" if is_taken else name),
            computes=facts.computes or not (is_view(op) or name in EXPANSIONS),
            reduced=reduced_axes(named, rule.in_groups) if rule and rule.reduces else facts.reduced,
            is_root=facts.is_root or bool(rule and rule.is_root),
            in_groups=facts.in_groups or bool(rule and rule.in_groups),
            joins=facts.joins or joins,
            tiles=facts.tiles or tiles,
            picks=facts.picks or bool(rule and rule.picks),
            mixes=facts.mixes or mixes,
            is_random=facts.is_random or (torch.Tag.nondeterministic_seeded in op.tags and not is_idle),
            is_opaque=facts.is_opaque or mixes or (not is_taken and is_library_call(op)),
            is_idle=is_idle and not facts.ops,
            unsettles=facts.unsettles or (torch.Tag.inplace_view in op.tags and bool(written)),
        )
        return op(*args, **kwargs)


def is_library_call(op: Any) -> bool:
    """Tests for an op that Inductor leaves to a library.

    torch counts the FLOPs of matrix products, convolutions and attention, though not of attention on the CPU.
    """
    is_product = op.overloadpacket in flop_registry or "attention" in op.name()
    return op.namespace != "aten" or is_product or op in (inductor("lowering:fallbacks") or ())


def joins_columns(name: str, named: dict[str, Any]) -> bool:
    if "tensors" not in named:
        return True
    first, *others = named["tensors"]
    is_pair = len(others) == 1 and others[0].shape == first.shape
    return is_pair and named.get("dim", 0) in (-1, first.dim() - (name == "cat"))


def reduced_axes(named: dict[str, Any], in_groups: bool) -> tuple[int, ...]:
    if in_groups:
        return (1,)  # Its kernels are tied to the channels alone.
    if "normalized_shape" in named:
        return tuple(range(-len(named["normalized_shape"]), 0))
    return tuple(named.get("dim") or range(named["self"].dim()))


def listen(target: Any, arguments: Any) -> Facts:
    """Runs a call on tensors with no memory, and collects facts from the ATen ops that it emits.

    The graph does not say where autocast is on, and some calls are valid only there.
    """
    facts = UNKNOWN
    for dtype in (None, torch.bfloat16):
        with Trace("none").on_blanks(), autocast_to(dtype):
            blanks: list[tuple[int, Tensor]] = []
            (args, kwargs), listener = with_blanks(arguments, blanks), Listener(blanks)
            try:
                with listener:
                    (getattr(Tensor, target) if isinstance(target, str) else target)(*args, **kwargs)
            except Exception:
                facts = listener.facts._replace(is_known=False)
                continue
            return UNKNOWN if any(blank.requires_grad for _, blank in blanks) else listener.facts
    return facts


def with_blanks(value: Any, blanks: list[tuple[int, Tensor]]) -> Any:
    if isinstance(value, Stub):
        blank = torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device=value.device)
        blanks.append((value.place, blank))
        return blank
    if isinstance(value, dict):
        return {key: with_blanks(each, blanks) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(with_blanks(each, blanks) for each in value)
    return value


def stub_of(value: Any, place: int) -> Any:
    if isinstance(value, Tensor):
        return Stub(place, stub_of(value.shape, place), stub_of(value.stride(), place), value.dtype, value.device)
    return tuple(stub_of(each, place) for each in value) if isinstance(value, tuple | list) else hint(value, 2)


facts_by_call: dict[tuple[Any, str], Facts] = {}
facts_by_node: "weakref.WeakKeyDictionary[Node, Facts]" = weakref.WeakKeyDictionary()  # torch pickles a node's `meta`.


def facts_of(node: Node) -> Facts:
    if node not in facts_by_node:
        facts_by_node[node] = find_facts(node)
    return facts_by_node[node]


def find_facts(node: Node) -> Facts:
    target, sources = node.target, node.all_input_nodes
    if node.op in ("placeholder", "get_attr"):
        return Facts()
    is_torchs = node.op == "call_method" or (node.op == "call_function" and (is_torch_op(target) or target is getattr))
    is_arithmetic = is_torchs or target in SIZE_FUNCTIONS or getattr(target, "__self__", None) is math
    if isinstance(value_of(node), NUMBERS) and is_arithmetic and not isinstance(target, OP_TYPES):
        return Facts()
    if target in (torch.autograd.forward_ad.make_dual, MAKE_DUAL):
        return UNKNOWN._replace(unsettles=True)
    if not is_torchs or not tensors_of(node):  # A mode or an assertion must never be run here.
        return UNKNOWN
    try:
        arguments = map_arg((node.args, node.kwargs), lambda each: stub_of(value_of(each), sources.index(each)))
    except RuntimeError:  # A nested or sparse tensor has no strides.
        return UNKNOWN
    if len(facts_by_call) >= MOST_KNOWN:
        facts_by_call.clear()
    if (facts := facts_by_call.get(key := (target, repr(arguments)))) is None:
        facts = facts_by_call[key] = listen(target, arguments)
    has_subclass = not all(is_plain(shard_of(tensor)) for each in (node, *sources) for tensor in tensors_of(each))
    return facts._replace(is_known=False) if has_subclass else facts
