"""Memory by byte address, for the low-level copies; and the copy atoms."""

from typing import TypeAlias

import cutlass
from cutlass import Int32, Int64, Numeric, cute
from cutlass.memory import SmemAllocator

from ...specs.tiling import LINE, ceil_div
from .values import Index, NoLoopState, Predicate, Words, elements, ptx, vector_of

Address: TypeAlias = Int32 | Int64  # Shared memory has 32-bit addresses, and global memory 64-bit ones.
UNSIGNED = {1: cutlass.Uint8, 2: cutlass.Uint16, 4: cutlass.Uint32}


def pointer(address: Address, dtype: type[Numeric], alignment: int) -> cute.Pointer:
    """Makes a pointer into global or shared memory. Nothing checks `alignment`: the plan promises it."""
    space = cutlass.AddressSpace.gmem if isinstance(address, Int64) else cutlass.AddressSpace.smem
    return cute.make_ptr(dtype, address, space, assumed_align=alignment)


def memory(address: Address, dtype: type[Numeric], count: int = 1) -> cute.Tensor:
    """Returns `count` values at an address that is aligned to their total size, or to 16 bytes."""
    return cute.make_tensor(pointer(address, dtype, min(count * dtype.width // 8, 16)), cute.make_layout(count))


def load_element(address: Address, itemsize: int) -> Int32:
    return Int32(memory(address, UNSIGNED[itemsize])[0].to(cutlass.Uint32))


def store_element(address: Address, itemsize: int, bits: Int32) -> None:
    memory(address, UNSIGNED[itemsize])[0] = bits.to(UNSIGNED[itemsize])


def load_words(address: Address, count: int) -> list[Int32]:
    return elements(memory(address, Int32, count).load())


def store_words(address: Address, words: Words) -> None:
    memory(address, Int32, len(words)).store(vector_of(words, Int32))


def prefetch_l2(address: Int64) -> None:
    ptx("prefetch.global.L2 [{$r0}];", read_only_args=[address])


def word_atom(words: int, asynchronous: bool = False) -> cute.CopyAtom:
    """Returns a copy atom that moves up to 128 bits. Only the 16-byte form of cp.async can bypass the L1 cache."""
    modes = cute.nvgpu.LoadCacheMode
    cp_async = cute.nvgpu.cpasync.CopyG2SOp(modes.GLOBAL if words >= 4 else modes.ALWAYS)
    operation = cp_async if asynchronous else cute.nvgpu.CopyUniversalOp()
    return cute.make_copy_atom(operation, Int32, num_bits_per_copy=min(words, 4) * 32)


def copy_words(atom: cute.CopyAtom, source: cute.Tensor, target: cute.Tensor) -> None:
    per_copy = min(cute.size(source), 4)
    cute.copy(atom, cute.logical_divide(source, per_copy), cute.logical_divide(target, per_copy))


@cute.jit
def copy_if(inside: Predicate, atom: cute.CopyAtom, source: cute.Tensor, target: cute.Tensor) -> None:
    if inside:
        copy_words(atom, source, target)


class SharedMemory(NoLoopState):
    """The DSL's allocator, and the count of bytes that a launch must ask for, which is not in the cubin."""

    def __init__(self) -> None:
        self.buffers: list[tuple[int, cute.Pointer]] = []

    def __repr__(self) -> str:
        return ""  # The DSL puts it in the kernel's symbol.

    @property
    def size(self) -> int:
        return sum(ceil_div(size, LINE) * LINE for size, _ in self.buffers)

    def tensor(self, dtype: type[Numeric], layout: cute.Layout) -> cute.Tensor:
        tensor = SmemAllocator().allocate_tensor(dtype, layout, byte_alignment=LINE)
        self.buffers.append((cute.cosize(layout) * dtype.width // 8, tensor.iterator))
        return tensor

    def address(self, size: int) -> Index:
        return Int32(self.tensor(cutlass.Uint8, cute.make_layout(size)).iterator.toint())

    def recycled(self, dtype: type[Numeric], layout: cute.Layout) -> cute.Tensor:
        """For the end of a kernel: waits for all threads, and then takes over a buffer if one is large enough."""
        cute.arch.cp_async_wait_group(0)
        cute.arch.barrier()
        for size, start in self.buffers:
            if size >= cute.cosize(layout) * dtype.width // 8:
                return cute.make_tensor(cute.recast_ptr(start, dtype=dtype), layout)
        return self.tensor(dtype, layout)


class SharedRegion(SharedMemory):
    """Hands out the bytes after `start`. The two parts of a pair use the same ones, since a block runs only one."""

    def __init__(self, start: Index) -> None:
        super().__init__()
        self.start = start

    def tensor(self, dtype: type[Numeric], layout: cute.Layout) -> cute.Tensor:
        start = pointer(self.start + self.size, dtype, LINE)
        self.buffers.append((cute.cosize(layout) * dtype.width // 8, start))
        return cute.make_tensor(start, layout)
