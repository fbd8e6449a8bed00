"""Moves a thread's vectors into the block's stash, and its results out. A thread reads back only what it copied.

The stash is shared memory. It holds the block's whole input if all passes run in one launch, and is a ring otherwise.
"""

from collections.abc import Sequence
from itertools import product

from cutlass import Float32, Int32, Int64, cute

from ...formula.graph import ancestors
from ...specs.rows import Access, Operand, Role
from ..common.addresses import copy_if, load_element, memory, prefetch_l2, store_element, store_words, word_atom
from ..common.convert import element_bits, joined, pack
from ..common.coordinates import split_index, unravel, widened
from ..common.low_level import when
from ..common.values import Index, NoLoopState, Predicate, Words, both, elements, ptx, registers, vector_of
from .place import Place


def kept(address: Int64) -> Int64:
    """Pins an address in registers, which the compiler would otherwise work out again in every iteration."""
    return ptx("mov.b64 {$w0}, {$r0};", write_only_types=[Int64], read_only_args=[address])


class SlabCopies(NoLoopState):
    def __init__(self, place: Place, stash: Index) -> None:
        self.place, self.spec, self.tiling, self.stash = place, place.spec, place.tiling, stash
        used = {each.name for number in self.spec.passes for each in ancestors(self.spec.roots_of(number))}
        self.streams = [operand for operand in self.spec.having(Role.STREAM) if operand.name in used]
        self.operands = {operand.name: operand for operand in self.spec.operands}
        vectors = [each.name for each in self.spec.operands if each.access is Access.VECTOR]
        self.origins = {name: kept(self.start(name, place.first_channel + place.channel(0))) for name in vectors}

    def start(self, name: str, index: Index) -> Int64:
        """Returns the address at which a channel starts in this sample; for a statistic, that of a group."""
        arguments = self.place.arguments
        sample = arguments[name] + widened(self.place.sample) * arguments[f"{name}_sample"]
        return sample + widened(index) * arguments[f"{name}_step"]

    def address(self, operand: Operand, pixel: Index, element: int = 0) -> Int64:
        place, along_channels = self.place, self.tiling.vectors_along == "channels"
        address = self.start(operand.name, place.first_channel + place.channel(element * along_channels))
        coordinates = unravel(pixel + element * (not along_channels), range(self.spec.axes), place.arguments)
        for axis, coordinate in enumerate(coordinates):
            address = address + widened(coordinate) * place.arguments[f"{operand.name}_stride{axis}"]
        return address

    def vector_address(self, operand: Operand, turn: Index, step: int) -> Int64:
        """Returns the address of one of this thread's vectors.

        In dense tensors a turn's vectors are a known distance apart, which their instructions hold.
        """
        if not self.spec.dense:
            return self.address(operand, self.place.pixel(turn, step))
        stride = operand.itemsize * (self.spec.channels if self.tiling.vectors_along == "channels" else 1)
        return (
            self.origins[operand.name]
            + widened(self.place.pixel(turn, 0)) * stride
            + step * self.tiling.step_pixels * stride
        )

    def holds(self, element: int) -> Predicate:
        return self.tiling.vectors_along == "pixels" or self.place.holds(element)

    def words_in(self, operand: Operand) -> int:
        return self.tiling.vector_size * operand.itemsize // 4

    def in_stash(self, operand: Operand, turn: Index, step: int) -> cute.Tensor:
        streams, place = (
            self.spec.having(Role.STREAM),
            turn if self.spec.is_on_chip else split_index(turn, self.tiling.ahead + 1)[1],
        )
        before = sum(map(self.words_in, streams[: streams.index(operand)])) * self.tiling.threads
        offset = (place * self.tiling.batch + step) * self.spec.stash_bytes + 4 * before
        return memory(
            self.stash + offset + self.place.thread * (4 * self.words_in(operand)), Int32, self.words_in(operand)
        )

    def start_turn(self, turn: Index) -> None:
        """Starts a turn's copies, as one cp.async group. Inputs that have no vectors are gathered at once."""
        for step, operand in product(range(self.tiling.batch), self.streams):
            pixel, target = self.place.pixel(turn, step), self.in_stash(operand, turn, step)
            valid = (turn < self.place.turns) & (pixel < self.place.end)
            if operand.access is Access.VECTOR:
                source = memory(self.vector_address(operand, turn, step), Int32, self.words_in(operand))
                copy_if(valid, word_atom(self.words_in(operand), asynchronous=True), source, target)
                continue
            with when(valid):
                bits = registers(self.tiling.vector_size, Int32)
                for element in range(self.tiling.vector_size):
                    with when(self.holds(element)):
                        bits[element] = load_element(self.address(operand, pixel, element), operand.itemsize)
                target.store(vector_of(joined(elements(bits.load()), operand.itemsize), Int32))
        cute.arch.cp_async_commit_group()

    def words(self, name: str, turn: Index, step: int) -> Words:
        return elements(self.in_stash(self.operands[name], turn, step).load())

    def store(self, operand: Operand, turn: Index, step: int, words: Words) -> None:
        if operand.access is Access.VECTOR:
            store_words(self.vector_address(operand, turn, step), words)
            return
        for element in range(self.tiling.vector_size):
            with when(self.holds(element)):
                bits = element_bits(words, element, operand.itemsize)
                store_element(self.address(operand, self.place.pixel(turn, step), element), operand.itemsize, bits)

    def prefetch(self, turn: Index) -> None:
        """Asks for an iteration's inputs in the L2 cache, which is coherent, so it is safe while the previous kernel
        runs.
        """
        for step, operand in product(range(self.tiling.batch), self.streams):
            pixel = self.place.pixel(turn, step)
            if operand.access is Access.VECTOR:
                with when((turn < self.place.turns) & (pixel < self.place.end)):
                    prefetch_l2(self.vector_address(operand, turn, step))

    def constant_bits(self, operand: Operand) -> list[Int32]:
        """Loads a parameter or a statistic for each of this thread's channels."""
        place, is_statistic = self.place, operand.role is Role.SIDE
        run, bits = self.spec.unit if is_statistic else 1, []
        for index in range(0, self.tiling.channels_per_thread, run):
            at = (
                place.first_group + place.group(index)
                if is_statistic
                else place.first_channel + place.readable_channel(index)
            )
            bits += [load_element(self.start(operand.name, at), operand.itemsize)] * run
        return bits

    def store_statistic(self, operand: Operand, values: Sequence[Float32]) -> None:
        """Stores a statistic of each group, from the thread that has the group's first element."""
        place = self.place
        leads = both(place.works, (place.split == 0) & (place.part == 0) & (place.lane == 0))
        for index in range(0, self.tiling.channels_per_thread, self.spec.unit):
            with when(
                both(leads, place.holds(index)) & (place.channel(index) == place.group(index) * self.spec.group_size)
            ):
                bits = pack(vector_of([values[index]] * 2), operand.dtype)[0]
                store_element(self.start(operand.name, place.first_group + place.group(index)), operand.itemsize, bits)
