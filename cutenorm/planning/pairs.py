"""Schedules the parts of a formula in turn; or two, such as Q and K, as one launch whose blocks alternate.

Both parts then move through the tokens together, so a table or a fused projection is read from DRAM once.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..specs.tiling import PairSpec, Variant
from .device import Device, Recorder
from .launches import Launch, Schedule, Sum
from .symbolic import larger


class Job(NamedTuple):
    plan: Callable[[Device], Schedule]
    tensors: Sequence[int]  # their numbers in the whole call
    size: int  # in elements


class Share:
    """What one part sees of a card: the pair's kernel, and some of the SMs."""

    def __init__(self, device: Device, pair: Variant, own: Variant, multiprocessors: int) -> None:
        self.device, self.pair, self.own = device, pair, own
        self.target, self.multiprocessors = device.target, multiprocessors
        bandwidth = device.memory.peak_bytes_per_nanosecond * multiprocessors / device.multiprocessors
        self.memory = type(device.memory)(bandwidth, device.memory.l2_bytes * multiprocessors // device.multiprocessors)

    def pick(self, candidates: Sequence[Variant]) -> Variant:
        return self.own

    def resident_clusters(self, variant: Variant, shared_memory: int = 0) -> int:
        resident = self.device.resident_clusters(self.pair, shared_memory)
        return larger(1, resident * self.multiprocessors // self.device.multiprocessors)


def in_turn(jobs: Sequence[Job], devices: Sequence[Device], tensors: int) -> Schedule:
    launches, workspaces, sums, dependent = list[Launch](), list[int](), list[Sum](), None
    for job, device in zip(jobs, devices, strict=True):
        own = job.plan(device).renumbered(job.tensors, tensors + len(workspaces))
        launches += own.launches
        workspaces += own.workspaces
        sums += own.sums
        dependent = dependent or own.dependent_launch
    return Schedule(launches, workspaces, dependent, sums)


def pair_schedule(jobs: Sequence[Job], tensors: int, device: Device) -> Schedule:
    recorders = [Recorder(device.target) for _ in jobs]
    trial = in_turn(jobs, recorders, tensors)
    choices = [
        tuple(variant for each in recorders for variant in each.fastest),
        tuple(variant for each in recorders for variant in each.general),
    ]
    if len(trial.launches) > len(jobs) or any(each.cluster > 1 for parts in choices for each in parts):
        return in_turn(jobs, [device] * len(jobs), tensors)  # The blocks of one launch have one cluster size.
    pair = device.pick([Variant(PairSpec(parts), device.target) for parts in choices])
    assert isinstance(pair.spec, PairSpec)
    first, second = (job.size for job in jobs)
    seconds = larger(1, (device.multiprocessors * second + first // 2) // (first + second + 1))
    counts = larger(1, device.multiprocessors - seconds), seconds
    shares = [Share(device, pair, own, count) for own, count in zip(pair.spec.parts, counts, strict=True)]
    schedule = in_turn(jobs, shares, tensors)
    blocks = [x * y for x, y in (each.grid for each in schedule.launches)]
    values: dict[str, float] = {"second_share": -(-blocks[1] * 2**32 // (blocks[0] + blocks[1]))}
    for index, each in enumerate(schedule.launches):
        own = {**each.values, "grid_x": each.grid[0], "grid_y": each.grid[1]}
        values |= {f"{index}.{name}": value for name, value in own.items()}
    addresses = [index for each in schedule.launches for index in each.tensors]
    launch = Launch(pair, (blocks[0] + blocks[1], 1), addresses, values, schedule.launches[0].shared_memory)
    return replace(schedule, launches=[launch])
