"""Moves a thread's channels. Its elements are numbered channel by channel, and within a channel by pixel.

In a contiguous tensor a warp's channels are one aligned run of memory, whatever their size. That run goes through
shared memory in vectors. In a channels-last tensor, neighbouring threads' accesses are coalesced as they are.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from cutlass import Boolean, Float32, Int32, Int64, cute

from ...specs.groups import FewPixelsSpec, has_ring
from ...specs.rows import VECTOR_BYTES, Access, Operand, Role
from ...specs.tiling import WARP, Tiling, ring_stages
from ..common.addresses import (
    Address,
    SharedMemory,
    copy_words,
    load_element,
    load_words,
    memory,
    store_element,
    store_words,
    word_atom,
)
from ..common.convert import pack, unpack_word
from ..common.coordinates import Arguments, ThreadIndex, split_index, widened
from ..common.low_level import when
from ..common.values import NoLoopState, Predicate, elements, registers, select, vector_of

Piece = tuple[Address, range]  # One access moves the elements with these numbers.
Fetched = Callable[[], list[Float32]]  # Calling one gives an operand's elements, and so waits for them.


class ChannelCopies(NoLoopState):
    def __init__(self, spec: FewPixelsSpec, tiling: Tiling, arguments: Arguments, shared: SharedMemory) -> None:
        self.spec, self.tiling, self.arguments, self.shared = spec, tiling, arguments, shared
        self.block = cute.arch.block_idx()[0]
        self.held = tiling.vector_size // spec.pixels  # A thread holds this many channels.
        self.thread, self.sample_threads = ThreadIndex(tiling, self.block), spec.groups * tiling.threads_per_row
        self.first_sample, slot = split_index(self.block * tiling.threads + self.thread.in_block, self.sample_threads)
        self.channel, self.group = slot * self.held, split_index(slot, tiling.threads_per_row)[0]
        self.warp, self.lane = split_index(self.thread.in_block, WARP)
        self.rings = {
            each: shared.address(ring_stages(each, tiling) * tiling.threads * self.bytes_of(each))
            for each in filter(has_ring, spec.operands)
        }

    def bytes_of(self, operand: Operand) -> int:
        return self.tiling.vector_size * operand.itemsize

    def samples_before(self, iteration: Int32) -> Int64:
        return widened(iteration) * self.arguments["samples_at_once"]

    def samples_in(self, iteration: Int32) -> Int32:
        """Returns how many samples an iteration covers. All but the last cover as many as the grid can."""
        last, arguments = Int32(self.arguments["iterations"]) - 1, self.arguments
        at_the_end = select(iteration == last, Int32(arguments["last_samples"]), 0)
        return select(iteration < last, Int32(arguments["samples_at_once"]), at_the_end)

    def has_sample(self, iteration: Int32) -> Boolean:
        return self.first_sample < self.samples_in(iteration)

    def warps_slot(self, operand: Operand, iteration: Int32) -> Int32:
        stage = split_index(iteration, ring_stages(operand, self.tiling))[1]
        return self.rings[operand] + (stage * self.tiling.threads + self.warp * WARP) * self.bytes_of(operand)

    def warps_vectors(self, operand: Operand, iteration: Int32) -> Iterator[tuple[cute.Tensor, cute.Tensor]]:
        """Yields this lane's vectors of the warp's run, each in global and in shared memory."""
        size, first_thread = self.bytes_of(operand), self.block * self.tiling.threads + self.warp * WARP
        lanes = self.samples_in(iteration) * self.sample_threads - first_thread
        end = cute.math.max(cute.math.min(lanes, Int32(WARP)), Int32(0)) * size
        own, slot = self.lane * VECTOR_BYTES, self.warps_slot(operand, iteration)
        start = self.arguments[operand.name] + widened(first_thread) * size + widened(own)
        start += self.samples_before(iteration) * (self.sample_threads * size)
        for first in range(0, WARP * size, WARP * VECTOR_BYTES):
            with when(own + first < end):
                yield memory(start + first, Int32, 4), memory(slot + own + first, Int32, 4)

    def in_tensor(self, operand: Operand, iteration: Int32 | None) -> list[Piece]:
        """Returns the accesses for this thread's part of a tensor. With no iteration, all samples share that part."""
        name, sizes = operand.name, self.spec.sizes if operand.role is Role.FULL_SIZE else ()
        stride = self.arguments[f"{name}_column_stride"]
        strides = [self.arguments[f"{name}_stride{axis}"] for axis in range(operand.axes)]
        if operand.access is Access.COLUMN_MAJOR:  # Known strides become part of the instructions.
            stride = operand.itemsize
            strides = [stride * self.spec.channels * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        own = self.arguments[name] + widened(self.group if operand.role is Role.SIDE else self.channel) * stride
        if iteration is not None:
            own += (self.samples_before(iteration) + widened(self.first_sample)) * self.arguments[f"{name}_sample"]
        pixels = [sum(map(operator.mul, place, strides)) for place in product(*map(range, sizes))]
        count = len(pixels)
        return [
            (own + channel * stride + offset, range(channel * count + at, (channel + operand.run) * count, count))
            for channel in range(0, 1 if operand.role is Role.SIDE else self.held, operand.run)
            for at, offset in enumerate(pixels)
        ]

    def in_ring(self, operand: Operand, iteration: Int32) -> list[Piece]:
        slot, size = self.warps_slot(operand, iteration), self.bytes_of(operand)
        if operand.access is Access.COLUMN_MAJOR:  # Each thread reads back only what it copied.
            unit, pieces = operand.run * operand.itemsize, enumerate(self.in_tensor(operand, iteration))
            return [(slot + self.lane * unit + index * WARP * unit, numbers) for index, (_, numbers) in pieces]
        unit = math.gcd(size, VECTOR_BYTES)
        count, own = unit // operand.itemsize if unit >= 4 else 1, slot + self.lane * size
        firsts = range(0, self.tiling.vector_size, count)
        return [(own + first * operand.itemsize, range(first, first + count)) for first in firsts]

    def pieces(self, operand: Operand, iteration: Int32 | None) -> list[Piece]:
        return (self.in_ring if operand in self.rings else self.in_tensor)(operand, iteration)

    def start(self, iteration: Int32) -> None:
        """Starts the copies of an iteration's inputs into their rings, as one cp.async group."""
        cute.arch.sync_warp()  # The other lanes have read what was there.
        for operand in (each for each in self.rings if not each.written):
            if operand.access is Access.VECTOR:
                for source, target in self.warps_vectors(operand, iteration):
                    copy_words(word_atom(4, asynchronous=True), source, target)
                continue
            words = operand.run * operand.itemsize // 4
            with when(self.has_sample(iteration)):
                for ends in zip(self.in_tensor(operand, iteration), self.in_ring(operand, iteration), strict=True):
                    copy_words(word_atom(words, asynchronous=True), *(memory(at, Int32, words) for at, _ in ends))
        cute.arch.cp_async_commit_group()

    def fetch(self, operand: Operand, iteration: Int32 | None) -> Fetched:
        """Issues the loads of an operand. A thread that has no sample gets zeros."""
        pieces = self.pieces(operand, iteration)
        size = len(pieces[0][1]) * operand.itemsize
        loaded = [registers(max(1, size // 4), Int32) for _ in pieces]
        with when(iteration is None or self.has_sample(iteration)):
            for (address, _), words in zip(pieces, loaded, strict=True):
                bits = load_words(address, size // 4) if size >= 4 else [load_element(address, size)]
                words.store(vector_of(bits, Int32))

        def unpacked() -> list[Float32]:
            found: dict[int, Float32] = {}
            for (_, numbers), words in zip(pieces, loaded, strict=True):
                values = [value for word in elements(words.load()) for value in unpack_word(word, operand.dtype)]
                found.update(zip(numbers, values, strict=False))
            return [found[number] for number in sorted(found)]

        return unpacked

    def fetch_shared_parameters(self) -> dict[str, list[Float32]]:
        shared = (each for each in self.spec.having(Role.PARAMETER) if each.name not in self.spec.per_sample)
        return {name: fetched() for name, fetched in [(each.name, self.fetch(each, None)) for each in shared]}

    def store(self, operand: Operand, iteration: Int32, values: Sequence[Float32], stores: Predicate) -> None:
        with when(stores):
            for address, numbers in self.pieces(operand, iteration):
                own = [values[number] for number in numbers]
                if len(own) * operand.itemsize >= 4:
                    store_words(address, pack(vector_of(own), operand.dtype))
                else:
                    store_element(address, operand.itemsize, pack(vector_of(own * 4), operand.dtype)[0])
        if operand in self.rings:
            cute.arch.sync_warp()
            for target, source in self.warps_vectors(operand, iteration):
                target.store(source.load())
