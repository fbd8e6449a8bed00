"""Moves a thread's vectors into the shared buffer, and its results out. A thread reads back only what it copied.

The buffer holds the block's whole input if all passes run in one launch, and is a ring otherwise.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from cutlass import Float32, Int32, Int64, cute

from ...formula.graph import ancestors
from ...specs.rows import Access, Operand, Role
from ..common.addresses import copy_if, load_element, memory, prefetch_l2, store_element, store_words, word_atom
from ..common.convert import element_bits, joined, pack
from ..common.coordinates import split_index, unravel, widened
from ..common.low_level import when
from ..common.values import Index, NoLoopState, Words, both, elements, ptx, registers, vector_of
from .coordinates import SlabCoordinates
from .shifted_store import store_shifted


def kept(address: Int64) -> Int64:
    """Pins an address in registers, which the compiler would otherwise work out again in every iteration."""
    return ptx("mov.b64 {$w0}, {$r0};", write_only_types=[Int64], read_only_args=[address])


class SlabCopies(NoLoopState):
    def __init__(self, coordinates: SlabCoordinates, buffer: Index) -> None:
        self.coordinates, self.spec, self.tiling, self.buffer = (
            coordinates,
            coordinates.spec,
            coordinates.tiling,
            buffer,
        )
        used = {each.name for number in self.spec.passes for each in ancestors(self.spec.roots_of(number))}
        self.full_size_inputs = [operand for operand in self.spec.having(Role.FULL_SIZE) if operand.name in used]
        self.operands = {operand.name: operand for operand in self.spec.operands}
        channel, shift = coordinates.first_channel + coordinates.channel(0), widened(coordinates.shift)
        self.origins = {
            each.name: kept(self.start(each.name, channel) - shift * each.itemsize)
            for each in self.spec.operands
            if each.access is Access.VECTOR
        }

    def start(self, name: str, index: Index) -> Int64:
        """Returns the address at which a channel starts in this sample; for a statistic, that of a group."""
        arguments = self.coordinates.arguments
        sample = arguments[name] + widened(self.coordinates.sample) * arguments[f"{name}_sample"]
        return sample + widened(index) * arguments[f"{name}_column_stride"]

    def address(self, operand: Operand, pixel: Index, element: int = 0) -> Int64:
        coordinates, along_channels = self.coordinates, self.tiling.vectors_along == "channels"
        if self.tiling.has_edges:
            pixel, element = pixel + element - coordinates.shift, 0
        if element and not along_channels and self.origins:  # An operand has vectors, so none crosses an axis's end.
            stride = coordinates.arguments[f"{operand.name}_stride{self.spec.axes - 1}"]
            return self.address(operand, pixel) + element * stride
        address = self.start(operand.name, coordinates.first_channel + coordinates.channel(element * along_channels))
        position = unravel(pixel + element * (not along_channels), range(self.spec.axes), coordinates.arguments)
        for axis, coordinate in enumerate(position):
            address = address + widened(coordinate) * coordinates.arguments[f"{operand.name}_stride{axis}"]
        return address

    def vector_address(self, operand: Operand, iteration: Index, step: int) -> Int64:
        """Returns the address of one of this thread's vectors.

        In dense tensors an iteration's vectors are a known distance apart, which their instructions hold.
        """
        if not self.spec.dense:
            return self.address(operand, self.coordinates.pixel(iteration, step))
        stride = operand.itemsize * (self.spec.channels if self.tiling.vectors_along == "channels" else 1)
        return (
            self.origins[operand.name]
            + widened(self.coordinates.pixel(iteration, 0)) * stride
            + step * self.tiling.step_pixels * stride
        )

    def words_in(self, operand: Operand) -> int:
        return self.tiling.vector_size * operand.itemsize // 4

    def in_buffer(self, operand: Operand, iteration: Index, step: int) -> cute.Tensor:
        inputs = self.spec.having(Role.FULL_SIZE)
        slot = iteration if self.spec.is_on_chip else split_index(iteration, self.tiling.ahead + 1)[1]
        before = sum(map(self.words_in, inputs[: inputs.index(operand)])) * self.tiling.threads
        offset = (slot * self.tiling.batch + step) * self.spec.buffer_bytes + 4 * before
        return memory(
            self.buffer + offset + self.coordinates.thread * (4 * self.words_in(operand)), Int32, self.words_in(operand)
        )

    def start_iteration(self, iteration: Index) -> None:
        """Starts an iteration's copies, as one cp.async group. Inputs that have no vectors are gathered at once."""
        for step, operand in product(range(self.tiling.batch), self.full_size_inputs):
            pixel, target = self.coordinates.pixel(iteration, step), self.in_buffer(operand, iteration, step)
            valid = (iteration < self.coordinates.iterations) & (pixel < self.coordinates.end)
            if operand.access is Access.VECTOR:
                source = memory(self.vector_address(operand, iteration, step), Int32, self.words_in(operand))
                copy_if(valid, word_atom(self.words_in(operand), asynchronous=True), source, target)
                continue
            with when(valid):
                bits = registers(self.tiling.vector_size, Int32)
                for element in range(self.tiling.vector_size):
                    with when(self.coordinates.is_own(pixel, element)):
                        bits[element] = load_element(self.address(operand, pixel, element), operand.itemsize)
                target.store(vector_of(joined(elements(bits.load()), operand.itemsize), Int32))
        cute.arch.cp_async_commit_group()

    def words(self, name: str, iteration: Index, step: int) -> Words:
        return elements(self.in_buffer(self.operands[name], iteration, step).load())

    def store(self, operand: Operand, iteration: Index, step: int, words: Words) -> None:
        pixel, size = self.coordinates.pixel(iteration, step), operand.itemsize
        if operand.access is Access.SHIFTED:
            store_shifted(self.address(operand, pixel), words, size)
        elif operand.access is Access.STRIDED:
            self.store_elements(pixel, words, size, partial(self.address, operand, pixel))
        else:
            address, is_whole = self.vector_address(operand, iteration, step), self.coordinates.is_whole(pixel)
            with when(is_whole):
                store_words(address, words)
            if is_whole is not True:
                with when(~is_whole):
                    self.store_elements(pixel, words, size, lambda element: address + element * size)

    def store_elements(self, pixel: Index, words: Words, itemsize: int, address_of: Callable[[int], Int64]) -> None:
        for element in range(self.tiling.vector_size):
            with when(self.coordinates.is_own(pixel, element)):
                store_element(address_of(element), itemsize, element_bits(words, element, itemsize))

    def prefetch(self, iteration: Index) -> None:
        """Asks for an iteration's inputs in the L2 cache, which is coherent, so it is safe while the previous kernel
        runs.
        """
        for step, operand in product(range(self.tiling.batch), self.full_size_inputs):
            pixel = self.coordinates.pixel(iteration, step)
            if operand.access is Access.VECTOR:
                with when((iteration < self.coordinates.iterations) & (pixel < self.coordinates.end)):
                    prefetch_l2(self.vector_address(operand, iteration, step))

    def constant_bits(self, operand: Operand) -> list[Int32]:
        """Loads a parameter or a statistic for each of this thread's channels."""
        coordinates, is_statistic = self.coordinates, operand.role is Role.SIDE
        run, bits = self.spec.unit if is_statistic else 1, []
        for index in range(0, self.tiling.channels_per_thread, run):
            at = (
                coordinates.first_group + coordinates.group(index)
                if is_statistic
                else coordinates.first_channel + coordinates.readable_channel(index)
            )
            bits += [load_element(self.start(operand.name, at), operand.itemsize)] * run
        return bits

    def store_statistic(self, operand: Operand, values: Sequence[Float32]) -> None:
        """Stores a statistic of each group, from the thread that has the group's first element."""
        coordinates = self.coordinates
        leads = both(coordinates.works, (coordinates.split == 0) & (coordinates.part == 0) & (coordinates.lane == 0))
        for index in range(0, self.tiling.channels_per_thread, self.spec.unit):
            with when(
                both(leads, coordinates.holds(index))
                & (coordinates.channel(index) == coordinates.group(index) * self.spec.group_size)
            ):
                bits = pack(vector_of([values[index]] * 2), operand.dtype)[0]
                store_element(
                    self.start(operand.name, coordinates.first_group + coordinates.group(index)), operand.itemsize, bits
                )
