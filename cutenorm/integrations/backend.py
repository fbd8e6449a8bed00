"""torch.compile(model, backend="cutenorm"): puts our ops in place of norms, and hands the graph to Inductor."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..nn import functional as drop_ins
from ..ops.library import ops
from ..torch_private import compile_with_inductor
from .graph_terms import is_tensor, operands, value_of
from .matcher import Match, match_at, nothing_changes_between

DROP_INS = {F.layer_norm: drop_ins.layer_norm, F.rms_norm: drop_ins.rms_norm, torch.rms_norm: drop_ins.rms_norm}


def erase_unused(node: Any) -> None:
    """Only along the pattern: Dynamo's graphs hold ops with effects, which a general clean-up would remove."""
    if isinstance(node, Node) and not node.users and not node._erased and is_tensor(node) and node.op != "placeholder":
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for source in inputs:
            erase_unused(source)


def fusable_add(match: Match, norm: Node) -> tuple[Any, ...] | None:
    """The two terms of x, if x is a sum that nothing needs before the norm."""
    terms = operands(match.x, "add", 2)
    if not terms or not all(
        is_tensor(term) and statically_known_true(sym_eq(value_of(term).shape, value_of(match.x).shape))
        for term in terms
    ):
        return None
    needed_earlier = any(user < norm for user in match.x.users) or match.x in norm.kwargs.values()
    return terms if not needed_earlier and nothing_changes_between(match.x, norm) else None


def emit(before: Node, like: Node, target: Callable[..., Any], *arguments: Any, **keywords: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments, keywords)
    node.meta = dict(like.meta)
    return node


def replace(match: Match) -> None:
    name, last = "layernorm" if match.center else "rmsnorm", match.last
    norm = emit(last, last, getattr(ops, name).default, match.x, **match.keywords)
    last.replace_all_uses_with(norm)
    erase_unused(last)
    if terms := fusable_add(match, norm):
        fused = emit(norm, norm, getattr(ops, f"add_{name}").default, *terms, **match.keywords)
        fused.meta["example_value"] = (value_of(norm), value_of(match.x))
        outputs = [emit(norm, old, operator.getitem, fused, index) for index, old in enumerate((norm, match.x))]
        for old, new in zip((norm, match.x), outputs, strict=True):
            old.replace_all_uses_with(new)
            old.graph.erase_node(old)


def replace_norms(module: GraphModule) -> None:
    for graph_module in [each for each in module.modules() if isinstance(each, GraphModule)]:
        for node in list(graph_module.graph.nodes):
            if node.op == "call_function" and node.target in DROP_INS and is_tensor(node):
                node.target = DROP_INS[node.target]
            elif not node._erased and (match := match_at(node)):
                replace(match)
        graph_module.graph.lint()
        graph_module.recompile()


def compile_backend(
    module: GraphModule, example_inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    replace_norms(module)
    return compile_with_inductor(module, list(example_inputs), mode, options or {})
