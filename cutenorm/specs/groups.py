"""The description and the shape of a GroupNorm kernel. docs/group-norm.md draws a slab."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ..formula.definition import Output
from ..formula.graph import Node, ancestors
from ..formula.steps import STEPS
from .rows import Access, FormulaSpec, Operand, Parameter, Role

SHORTENED_RUN = 128  # The kernel between two passes merges this many states into one.
SUMMED_FLOATS = 8  # A thread hands in up to this many sums at a time.


@dataclass(frozen=True)
class SlabTiling:
    """The shape of a GroupNorm kernel.

    A slab is some channels of one sample: whole groups, or a part of one. Its blocks share out its pixels.

    A thread keeps to one vector of channels, or to one channel if its vectors run along the pixels.
    """

    vector_size: int
    vectors_along: Literal["channels", "pixels"]
    threads_along: Literal["channels", "pixels"]  # Neighbouring threads differ along this axis.
    channels: int  # A slab has this many.
    pixel_lanes: int = 1  # This many threads share a channel.
    batch: int = 1  # A thread takes this many vectors in one iteration.
    ahead: int = 3  # This many iterations' inputs are on their way to shared memory while one is worked on.
    cluster: int = 1
    blocks_per_sm: int = 0  # It caps the registers.
    # This many iterations' inputs go to the L2 cache while the previous kernel still runs.
    prefetched_iterations: int = 0
    # No vector divides the pixels. Vectors are aligned to the sample, so a channel's first and last are partly its own.
    has_edges: bool = False

    @property
    def channels_per_thread(self) -> int:
        return self.vector_size if self.vectors_along == "channels" else 1

    @property
    def sums_at_once(self) -> int:
        """Returns how many sums over pixels a block adds up together. More save barriers, and take shared memory."""
        return max(1, SUMMED_FLOATS // self.channels_per_thread)

    @property
    def channel_slots(self) -> int:
        return -(-self.channels // self.channels_per_thread)

    @property
    def step_pixels(self) -> int:
        """Returns the pixels that a block covers with one vector in each thread."""
        return self.pixel_lanes * self.vector_size // self.channels_per_thread

    def covered(self, pixels: int) -> int:
        """Returns the most pixels from the start of a channel's first vector to the channel's end."""
        return pixels + (self.vector_size - 1) * self.has_edges

    @property
    def threads(self) -> int:
        return -(-self.channel_slots * self.pixel_lanes // 32) * 32


def state_size(reductions: list[Node]) -> int:
    return 3 if STEPS[reductions[0].op].merge == "moments" else len(reductions)


def state_pitch(reductions: list[Node]) -> int:
    """Returns how many floats a state takes in a workspace, which is a whole number of vectors."""
    return -(-state_size(reductions) // 4) * 4


@dataclass(frozen=True)
class GroupSpec(FormulaSpec):
    """What a GroupNorm kernel computes.

    A formula takes one pass over its input for each reduction round, and one for its outputs. A kernel runs one or all.
    """

    channels: int
    tiling: SlabTiling
    passes: tuple[int, ...]
    dense: bool  # In every input and output that has vectors, a pixel follows the one before it with no gap.
    axes: int = 1  # This many spatial axes are left once neighbours are merged.
    long_indices: bool = False
    kernel: Literal["groups"] = "groups"

    @property
    def group_size(self) -> int:
        return self.channels // self.groups

    @property
    def slab_groups(self) -> int:
        return max(1, self.tiling.channels // self.group_size)

    @property
    def parts(self) -> int:
        """Returns the number of slabs in a group."""
        return -(-self.group_size // self.tiling.channels)

    @property
    def slabs(self) -> int:
        return self.groups // self.slab_groups * self.parts

    @property
    def unit(self) -> int:
        """Returns the length of the runs in which a thread's channels are sure to be in one group."""
        return math.gcd(self.group_size, self.tiling.channels_per_thread)

    @property
    def is_on_chip(self) -> bool:
        return len(self.passes) > 1

    @property
    def state_lists(self) -> range:
        """Returns the reduction rounds whose states it reads from, or writes to, a workspace."""
        return range(0 if self.is_on_chip else min(self.passes[0] + 1, len(self.rounds)))

    def outputs_of(self, number: int) -> list[Output]:
        """Returns the outputs that one pass makes.

        A sum over pixels is made in the first pass that can, and the other outputs in the last.
        """

        def home(output: Output) -> int:
            needed = ancestors([output.node])
            waits = [index + 1 for index, group in enumerate(self.rounds) if any(each in needed for each in group)]
            return len(self.rounds) if output.spans is None else max(waits, default=0)

        return [output for output in self.formula.outputs if home(output) == number]

    def reductions_of(self, number: int) -> list[Node]:
        return self.rounds[number] if number < len(self.rounds) else []

    def roots_of(self, number: int) -> list[Node]:
        """Returns what a pass evaluates."""
        return [
            *(each.inputs[0] for each in self.reductions_of(number)),
            *(each.node for each in self.outputs_of(number)),
        ]

    @cached_property
    def buffer_bytes(self) -> int:
        """Returns the shared memory for one vector of each input in each thread."""
        itemsizes = sum(each.itemsize for each in self.having(Role.FULL_SIZE))
        return itemsizes * self.tiling.vector_size * self.tiling.threads

    @cached_property
    def table_floats(self) -> int:
        """Returns the size of the table in which the threads hand in their states, and then their sums."""
        tiling = self.tiling
        states = max([state_size(each) for each in map(self.reductions_of, self.passes) if each], default=0)
        counts = (sum(each.spans is not None for each in self.outputs_of(number)) for number in self.passes)
        sums = min(max(counts), tiling.sums_at_once)
        per_thread = max(states * tiling.channels_per_thread // self.unit, sums * tiling.channels_per_thread)
        return max(1, per_thread * tiling.channel_slots * tiling.pixel_lanes)

    @cached_property
    def shared_bytes(self) -> int:
        """Returns the shared memory that comes before the inputs' buffer.

        Each buffer takes whole lines of 128 bytes.
        """
        buffers = [4 * self.table_floats, 8 * len(self.rounds)]
        for reductions in self.rounds:
            totals = 4 * state_size(reductions) * self.slab_groups
            buffers += [totals, totals * self.tiling.cluster]
        return sum(-(-size // 128) * 128 for size in buffers)

    @property
    def spread_bytes(self) -> int:
        """Returns all the shared memory of a kernel that runs one pass, whose inputs' buffer is a ring."""
        return self.shared_bytes + (self.tiling.ahead + 1) * self.tiling.batch * self.buffer_bytes

    def parameters(self) -> list[Parameter]:
        integers = [operand.name for operand in self.operands] + [f"states{index}" for index in self.state_lists]
        integers += [
            "pixels",
            "splits",
            "iterations",
            "split_pixels",
            "iteration_pixels",
            "span",
            "read_length",
            "written_length",
        ]
        integers += [f"{name}{axis}" for axis in range(1, self.axes) for name in ("size", "magic", "shift")]
        for operand in self.operands:
            if operand.role is not Role.SUM:
                integers += [f"{operand.name}_sample", f"{operand.name}_column_stride"]
            integers += [f"{operand.name}_stride{axis}" for axis in range(operand.axes)]
        floats = ["per_column", *(each.name for each in self.formula.numbers)]
        return [*((name, "q") for name in integers), *((name, "f") for name in floats)]


@dataclass(frozen=True)
class ShortenSpec:
    """The kernel that merges runs of each group's states."""

    moments: bool
    pitch: int
    kernel: Literal["shorten"] = "shorten"

    def parameters(self) -> list[Parameter]:
        return [(name, "q") for name in ("states", "merged", "length", "runs")]


def has_ring(operand: Operand) -> bool:
    """Tests whether a small image goes through shared memory. cp.async moves no fewer than four bytes."""
    has_words = operand.access is Access.COLUMN_MAJOR and operand.run * operand.itemsize >= 4
    return operand.access is Access.VECTOR or (has_words and not operand.written)


@dataclass(frozen=True)
class FewPixelsSpec(FormulaSpec):
    """What the GroupNorm kernel for small images computes.

    An operand with vectors is contiguous. A column-major one is channels-last, with `run` channels in one access.
    """

    channels: int
    sizes: tuple[int, ...]  # These are the spatial axes that are left once neighbours are merged.
    per_sample: tuple[str, ...]  # These parameters and sums have a value for each sample.
    kernel: Literal["few_pixels"] = "few_pixels"

    @property
    def pixels(self) -> int:
        return math.prod(self.sizes)

    def parameters(self) -> list[Parameter]:
        integers = [operand.name for operand in self.operands] + ["iterations", "samples_at_once", "last_samples"]
        for operand in self.operands:
            integers += [f"{operand.name}_sample", f"{operand.name}_column_stride"]
            integers += [f"{operand.name}_stride{axis}" for axis in range(operand.axes)]
        return [*((name, "q") for name in integers), *((each.name, "f") for each in self.formula.numbers)]
