"""Replaces each norm of a graph, and as many of its neighbours as pays, by one call of our op."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ..formula.analysis import pairings
from ..formula.text import from_text
from ..planning.device import card
from ..specs.target import Target
from ..torch_private import dual_level
from ..tracing.assembly import Program
from ..tracing.errors import FusionError
from ..tracing.recogniser import count_norms
from ..tracing.trace import IMAGE_RANKS
from .dry_run import dry_run
from .dtensors import check_placements
from .examples import aliases, is_ever_written, tensors_of, value_of
from .graph_nodes import facts, is_barrier, name_of, obstacle_in, readers_of, source_of
from .norms import Norm, norms_in, rotations_in
from .preparation import merge_equal_views, prepare
from .products import rewrite_products
from .regions import Neighbourhood, Region
from .replay import RefusedStep, Replay
from .report import Outcome, Stop, module_name
from .streams import straighten_streams

MOST_ATTEMPTS = 12  # No more regions than this are tried for one norm.
ALL_DEVICES = ("cuda", "cpu")


def target_of(device: torch.device) -> Target | None:
    return card(device.index).target if device.type == "cuda" else None


class Fusion(NamedTuple):
    replay: Replay
    program: Program

    @property
    def region(self) -> Region:
        return self.replay.region


class Fuser:
    def __init__(self, graph: Graph, norms: list[Norm], name_for: Callable[[Node], str]) -> None:
        self.norms, self.name_for = norms, name_for
        self.writers = [
            node for node in graph.nodes if node.op != "output" and (facts(node).written or not facts(node).is_known)
        ]
        self.possible_barriers = sorted({*self.writers, *(node for node in graph.nodes if facts(node).is_idle)})
        self.verdicts: dict[str, Program | FusionError] = {}  # A model's layers have regions that trace alike.
        self.done: set[Node] = set()
        self.returned = [value_of(each) for each in graph.output_node().all_input_nodes]

    def start_before(self, node: Node) -> Node:
        """Returns the first node after the last barrier before this one."""
        earlier = reversed(self.possible_barriers[: bisect_left(self.possible_barriers, node)])
        barrier = next((each for each in earlier if each not in self.done and is_barrier(each)), None)
        return barrier.next if barrier else next(iter(node.graph.nodes))

    def check_writes(self, region: Region) -> None:
        """Refuses a region that trains if a later node writes to one of its tensors.

        The backward pass may need any of the region's tensors, where torch's own steps might not.
        """
        written = [each for each in region.inputs + region.outputs if is_ever_written(each)]
        for node in self.writers if region.trains and written else ():
            if node in self.done or node in region.nodes or node < region.nodes[0]:
                continue
            sources = node.all_input_nodes
            targets = [sources[place] for place in facts(node).written] if facts(node).is_known else sources
            if any(aliases(target, each) for target in targets for each in written):
                raise RefusedStep(
                    None, f"{name_of(node)} later writes to a tensor that its backward may need", name_of(node)
                )

    def check_returned_views(self, region: Region, program: Program) -> None:
        """Refuses a region if the graph returns several views of one of its results.

        torch rebuilds a graph's aliased outputs from their base, and goes wrong where that is a view of ours.
        """
        for node, result in zip(region.outputs, program.results, strict=True):
            if result and result.views and sum(aliases(node, each) for each in self.returned) > 1:
                raise RefusedStep(
                    region.steps.index(node), "the graph returns several views of its result", name_of(node)
                )

    def checked_program(self, replay: Replay) -> Program:
        device, layouts = value_of(replay.tensors[0]).device, replay.layouts()
        # On the CPU torch's GroupNorm keeps channels-last, even in the versions whose graphs say that it does not.
        as_in_torch = IMAGE_RANKS if device.type == "cpu" else ()
        for channels_last_ranks in [(3, *IMAGE_RANKS), as_in_torch] if replay.region.in_groups else [()]:
            program = replay.program(channels_last_ranks)
            formula = from_text(program.formula)
            has_norm = count_norms([each.node for each in formula.outputs if each.extent == "element"])
            if not has_norm and (not pairings(formula) or any(facts(node).is_root for node in replay.region.nodes)):
                raise FusionError("the rest of the norm lies outside of what one kernel could take")
            # Such a GroupNorm took 1.4 times as long as Inductor's. With no pad it took 0.5 to 0.8, and is taken.
            if program.transposes_groups and formula.windows:
                raise FusionError("its GroupNorm would change the memory format as it writes into a pad")
            if replay.looks_the_same(dry_run(replay.at_present_sizes(program), layouts, target_of(device))):
                check_placements(program, replay.tensors, replay.region.outputs)
                return program
        raise FusionError("its results would have other strides than torch gives them")

    def recognised(self, region: Region) -> Fusion:
        self.check_writes(region)
        replay = Replay(region)
        if (key := replay.key) not in self.verdicts:
            try:
                self.verdicts[key] = self.checked_program(replay)
            except FusionError as error:
                self.verdicts[key] = error
            except Exception as error:  # Whatever has gone wrong, Inductor can compile these nodes as they are.
                self.verdicts[key] = FusionError(str(error))
        if isinstance(verdict := self.verdicts[key], FusionError):
            raise verdict.with_traceback(None)
        self.check_returned_views(region, verdict)
        return Fusion(replay, verdict)

    def best_fusion(self, norm: Norm) -> tuple[Fusion | None, Stop]:
        """Returns the best region with its program, and why it could not grow; or else why there is none."""
        if reason := obstacle_in(norm.reduction):
            return None, Stop(name_of(norm.reduction), reason)
        refused, tried, failure = set[Node](), set[Region](), None
        near = Neighbourhood(norm, refused, start := self.start_before(norm.reduction))
        regions = near.worthwhile_regions()
        while (regions := [each for each in regions if each not in tried]) and len(tried) < MOST_ATTEMPTS:
            tried.add(region := regions[0])
            try:
                fusion = self.recognised(region)
                return fusion, failure or stop_after(region)
            except FusionError as error:
                place, culprit = (error.place, error.op) if isinstance(error, RefusedStep) else (None, None)
                failure = failure or Stop(culprit or name_of(region.nodes[-1]), str(error))
                if place is not None and region.steps[place] not in norm[:2]:
                    refused.add(region.steps[place])
                    regions = Neighbourhood(norm, refused, start).worthwhile_regions()
        return None, failure or near.obstacle()

    def with_partner(self, fusion: Fusion) -> Fusion:
        """Adds K's norm and rotation to Q's. They read the same tables."""
        region = fusion.region
        sources, is_lone = set(map(source_of, region.inputs)), not any(facts(node).is_root for node in region.nodes)
        for norm in self.norms if region.rotates else ():
            is_near = norm.root not in self.done and region.nodes[0] < norm.reduction < region.first_reader
            if is_near and norm.root not in region.nodes and norm.is_rotation == is_lone:
                other, _ = self.best_fusion(norm)
                if other and not sources.isdisjoint(map(source_of, other.region.inputs)):
                    both = region.joined(other.region)
                    try:
                        return self.recognised(both) if both.can_be_placed else fusion
                    except FusionError:
                        return fusion
        return fusion

    def fuse_all(self) -> list[Outcome]:
        entries: dict[Norm, Outcome] = {}
        for norm in self.norms:
            if not self.done.isdisjoint(norm[:2]):
                continue
            try:
                fusion, stop = self.best_fusion(norm)
                fusion = fusion and self.with_partner(fusion)
            except Exception as error:  # Nothing is edited yet, so Inductor can compile the norm as it is.
                fusion, stop = None, Stop(name_of(norm.root), f"cutenorm failed on it with {error!r}")
            if fusion is None:
                entries[norm] = Outcome(self.name_for(norm.root), (), *stop)
                continue
            ops = tuple(map(name_of, fusion.region.nodes))
            for each in (each for each in self.norms if each.root in fusion.region.nodes):
                entries[each] = Outcome(self.name_for(each.root), ops, *stop)
            self.done.update(fusion.region.nodes)
            fusion.replay.put_in_place(fusion.program)
        return [outcome for norm, outcome in entries.items() if not norm.is_rotation]


def stop_after(region: Region) -> Stop:
    readers = [each for each in readers_of(region.outputs[-1]) if each not in region.nodes]
    reader = min(readers, default=region.first_reader)
    return Stop(name_of(reader), obstacle_in(reader) or "it needs a later result, or taking it would move more bytes")


def fuse_norms(
    graph: Graph, devices: tuple[str, ...], name_for: Callable[[Node], str] = module_name, rewrite_gemms: bool = False
) -> list[Outcome]:
    """Edits one graph, without its subgraphs, and says what became of each norm on these kinds of device."""

    def is_on_device(node: Node) -> bool:
        return any(each.device.type in devices for each in tensors_of(node))

    if not any(map(is_on_device, graph.nodes)):
        return []
    norms = [each for each in norms_in(graph) if is_on_device(each.root)]
    unsettling = [name_of(node) for node in graph.nodes if facts(node).unsettles]
    if dual_level() >= 0:
        unsettling.append("a dual level")
    if unsettling or not (norms or rotations_in(graph)):
        reason = "it changes a shape or a tangent in place, which the graph does not show"
        return [Outcome(name_for(each.root), (), unsettling[0], reason) for each in norms]
    prepare(graph)
    straighten_streams(norms)
    if rewrite_gemms:
        rewrite_products(norms)
    entries = Fuser(
        graph, norms + [each for each in rotations_in(graph) if is_on_device(each.root)], name_for
    ).fuse_all()
    merge_equal_views(graph)
    graph.lint()
    return entries


def fuse_module(
    module: GraphModule, devices: tuple[str, ...], name_for: Callable[[Node], str] = module_name
) -> list[Outcome]:
    """Does the same for a graph and its subgraphs, such as those of checkpoints."""
    entries = []
    for each in (each for each in module.modules() if isinstance(each, GraphModule)):
        entries += fuse_norms(each.graph, devices, name_for)
        each.recompile()
    return entries
