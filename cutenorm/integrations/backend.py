"""torch.compile(model, backend="cutenorm"): fuses each norm with its neighbours, and hands the graph to Inductor."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..formula.text import from_text
from ..fusion.assembly import Program
from ..fusion.errors import FusionError
from ..fusion.recogniser import count_norms
from ..fusion.tracing import apart
from ..ops.library import prepare_for_tracing
from ..runtime import compiler
from ..runtime.device import card
from ..spec import Target
from ..torch_private import compile_with_inductor
from .graph_nodes import JOINS, NORMS, aliases, hint, name_of, source_of, value_of, writes
from .preparation import prepare
from .regions import GROUPED, Neighbourhood, Region, first_reductions
from .replay import RefusedStep, Replay
from .spills import spilled_bytes

log = logging.getLogger("cutenorm")
MOST_ATTEMPTS = 12  # for one norm
ROOTS = NORMS | {"sqrt", "rsqrt", "pow", "std", "norm", "linalg_norm", "linalg_vector_norm"}


def target_of(device: torch.device) -> Target | None:
    """With no compiler, the kernels are a bundle's, and cannot be chosen."""
    return card(device.index).target if device.type == "cuda" and compiler.is_installed() else None


class Fuser:
    def __init__(self, graph: Graph, outer: dict[Node, Node], traced: dict[str, Program | FusionError]) -> None:
        self.graph, self.outer, self.traced = graph, outer, traced
        self.written = [node for node in graph.nodes if writes(node) and node.args]
        self.done: set[Node] = set()

    def check(self, replay: Replay, program: Program) -> None:
        formula, region = from_text(program.formula), replay.region
        examples = [value_of(node) for node in replay.tensors]
        trains = any(value_of(node).requires_grad for node in region.outputs)
        if not count_norms([output.node for output in formula.outputs if output.extent == "element"]):
            raise FusionError("it is no whole norm")
        for each, (index, _) in zip(formula.operands, program.operands, strict=False):
            if each.step == "table" and trains and examples[index].requires_grad:
                raise FusionError("its rotation's table needs a gradient")
        later = [node.args[0] for node in self.written if node > region.nodes[0] and node not in self.done]
        if (trains or formula.groups) and any(aliases(a, b) for a in later for b in region.inputs + region.outputs):
            raise FusionError("one of its tensors is written later")
        replay.sources([*program.operands, *program.results])

    def spills(self, replay: Replay, program: Program) -> int:
        examples = [value_of(node) for node in replay.tensors]
        if not (target := target_of(examples[0].device)):
            return 0
        trains = any(value_of(node).requires_grad for node in replay.region.outputs)
        layouts = [
            ([*map(hint, each.shape)], [*map(hint, each.stride())], each.dtype, trains and each.requires_grad)
            for each in examples
        ]
        sized = program._replace(operands=tuple(replay.sources(program.operands)))
        sized = torch.fx.map_arg(sized, lambda node: hint(value_of(node)))
        return apart(spilled_bytes, sized, layouts, target)

    def recognised(self, region: Region) -> tuple[Replay, Program]:
        replay = Replay(region)
        if (key := replay.key) not in self.traced:
            try:
                self.traced[key] = replay.program()
            except FusionError as error:
                self.traced[key] = error
        if isinstance(program := self.traced[key], FusionError):
            raise program.with_traceback(None)
        self.check(replay, program)
        if spilled := self.spills(replay, program):
            raise FusionError(f"its kernel would spill {spilled} bytes")
        return replay, program

    def best_region(self, seed: Node) -> tuple[tuple[Replay, Program] | None, str]:
        """And why it is no larger; or why there is none."""
        refused, tried, reason = set[Node](), set[Region](), ""
        near = Neighbourhood(seed, refused, self.outer)
        if ROOTS.isdisjoint(map(name_of, near.after)):
            return None, ""
        regions = near.worthwhile_regions()
        while (regions := [each for each in regions if each not in tried]) and len(tried) < MOST_ATTEMPTS:
            tried.add(region := regions[0])
            try:
                return self.recognised(region), reason
            except FusionError as error:
                reason = reason or str(error)
                if isinstance(error, RefusedStep) and (step := region.nodes[error.place]) is not seed:
                    refused.add(step)
                    regions = Neighbourhood(seed, refused, self.outer).worthwhile_regions()
        return None, reason or "Inductor fuses it with steps that we cannot take, and so moves fewer bytes"

    def with_partner(self, found: tuple[Replay, Program]) -> tuple[Replay, Program]:
        """K's norm and rotation, if this is Q's: they read the same tables."""
        region = found[0].region
        sources = set(map(source_of, region.inputs))
        for seed in first_reductions(self.graph) if JOINS & region.names else ():
            if seed not in region.nodes and region.nodes[0] < seed < region.first_reader:
                other, _ = self.best_region(seed)
                if other and not sources.isdisjoint(map(source_of, other[0].region.inputs)):
                    both = region.joined(other[0].region)
                    try:
                        return self.recognised(both) if both.can_be_placed else found
                    except FusionError:
                        return found
        return found

    def fuse_all(self) -> None:
        for seed in first_reductions(self.graph):
            found, reason = (None, "") if seed in self.done else self.best_region(seed)
            if not found:
                if reason:
                    log.info("Left the norm at %s to Inductor: %s", seed.name, reason)
                continue
            replay, program = self.with_partner(found)
            region = replay.region
            steps = ", ".join(name_of(node) for node in region.nodes)
            reason = reason or f"{name_of(region.first_reader)} needs its result"
            log.info("Fused the norm at %s, as one call of %s. It stops because %s", seed.name, steps, reason)
            self.done.update(region.nodes)
            replay.put_in_place(program)
            if GROUPED & region.names:  # the result may be channels-last where torch's would not be
                for node in self.graph.find_nodes(op="call_method", target="view"):
                    node.target = "view" if any(isinstance(each, torch.dtype) for each in node.args) else "reshape"


def fuse_norms(module: GraphModule, outer: dict[Node, Node], traced: dict[str, Program | FusionError]) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(inner := getattr(module, str(node.target), None), GraphModule):
            given = [each for user in node.users for each in user.all_input_nodes if each is not node]
            fuse_norms(inner, dict(zip(inner.graph.find_nodes(op="placeholder"), given, strict=False)), traced)
    if not ROOTS.isdisjoint(map(name_of, graph.nodes)):
        prepare(graph)
        Fuser(graph, outer, traced).fuse_all()
        graph.lint()
        module.recompile()


def replace_norms(module: GraphModule) -> None:
    fuse_norms(module, {}, {})


def compile_backend(
    module: GraphModule, example_inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    replace_norms(module)
    prepare_for_tracing()  # torch looks in its caches before any of the new ops has run
    return compile_with_inductor(module, list(example_inputs), mode, options or {})
