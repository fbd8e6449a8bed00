"""Control flow and raw memory for kernels that are written as plain Python.

The kernels are traced, not preprocessed: a Python `if` or `for` runs at compile time, and `with when(...)` and
`with loop(...)` run on the GPU. A value cannot leave such a block, except through `registers`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import scf
from cutlass.cutlass_dsl import select_

Value = Any  # a DSL scalar, or a Python number where it is known at compile time
Vector = Any  # a TensorSSA of Float32: one chunk of a row
LINE = 128  # bytes: one cache line, and all 32 banks of shared memory
UNSIGNED = {1: cutlass.Uint8, 2: cutlass.Uint16, 4: cutlass.Uint32}

ptx = cute.arch.inline_ptx


@contextmanager
def when(condition: Value) -> Iterator[None]:
    if condition is True:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(Boolean(condition).ir_value()).then_block):
        yield
        scf.YieldOp([])


@contextmanager
def loop(start: Value, stop: Value, step: Value = 1, dtype: Any = Int32) -> Iterator[Value]:
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and 0 < stop - start <= step:
        yield start
        return
    operation = scf.ForOp(*(dtype(bound).ir_value() for bound in (start, stop, step)))
    # Unrolling a persistent loop only costs registers and compile time.
    operation.attributes["loop_annotation"] = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    with ir.InsertionPoint(operation.body):
        yield dtype(operation.induction_variable)
        scf.YieldOp([])


def both(first: Value, second: Value) -> Value:
    return second if first is True else first if second is True else first & second


def select(condition: Value, chosen: Value, otherwise: Value) -> Value:
    if condition is True:
        return chosen
    dtype = getattr(chosen, "dtype", None) or otherwise.dtype
    return dtype(select_(condition, dtype(chosen), dtype(otherwise)))


def registers(count: int, dtype: Any = Float32) -> cute.Tensor:
    """Zeroed registers that can be written inside `when` and `loop`."""
    tensor = cute.make_rmem_tensor(count, dtype)
    tensor.fill(0)
    return tensor


def elements(vector: Vector) -> list[Value]:
    return list(vector.to_elements())


def vector_of(values: Sequence[Value], dtype: Any = Float32) -> Vector:
    vector = cutlass.Vector.from_elements(tuple(dtype(value) for value in values), dtype)
    return cute.TensorSSA(vector.ir_value(), (len(values),), dtype)


def splat(value: Value, like: Vector) -> Vector:
    return cute.full_like(like, Float32(value))


def pointer(address: Value, dtype: Any, alignment: int) -> cute.Pointer:
    """Global addresses are Int64 and shared ones Int32. Nothing checks `alignment`: the plan promises it."""
    space = cutlass.AddressSpace.gmem if isinstance(address, Int64) else cutlass.AddressSpace.smem
    return cute.make_ptr(dtype, address, space, assumed_align=alignment)


def memory(address: Value, dtype: Any, count: int = 1) -> cute.Tensor:
    """`count` values at an address that is aligned to their total size, or to 16 bytes."""
    return cute.make_tensor(pointer(address, dtype, min(count * dtype.width // 8, 16)), cute.make_layout(count))


def load_element(address: Value, itemsize: int) -> Value:
    return Int32(memory(address, UNSIGNED[itemsize])[0].to(cutlass.Uint32))


def store_element(address: Value, itemsize: int, bits: Value) -> None:
    memory(address, UNSIGNED[itemsize])[0] = bits.to(UNSIGNED[itemsize])


def prefetch_l2(address: Value) -> None:
    ptx("prefetch.global.L2 [{$r0}];", read_only_args=[address])


def word_atom(words: int, operation: Any = None) -> cute.CopyAtom:
    return cute.make_copy_atom(operation or cute.nvgpu.CopyUniversalOp(), Int32, num_bits_per_copy=min(words, 4) * 32)


def async_atom(words: int) -> cute.CopyAtom:
    """cp.async. Only its 16-byte form can bypass the L1 cache."""
    modes = cute.nvgpu.LoadCacheMode
    return word_atom(words, cute.nvgpu.cpasync.CopyG2SOp(modes.GLOBAL if words >= 4 else modes.ALWAYS))


def copy_words(atom: cute.CopyAtom, source: cute.Tensor, target: cute.Tensor) -> None:
    per_copy = min(cute.size(source), 4)
    cute.copy(atom, cute.logical_divide(source, per_copy), cute.logical_divide(target, per_copy))


def load_words(address: Value, count: int) -> list[Value]:
    return elements(memory(address, Int32, count).load())


def store_words(address: Value, words: Sequence[Value]) -> None:
    memory(address, Int32, len(words)).store(vector_of(words, Int32))


class SharedMemory:
    """Hands out a block's dynamic shared memory while the kernel is traced, and counts what the launch needs."""

    def __init__(self) -> None:
        self.base = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=128).toint())
        self.used = 0
        self.peak = 0

    def take(self, size: int) -> Value:
        start = -(-self.used // 128) * 128
        self.used = start + size
        self.peak = max(self.peak, self.used)
        return self.base + start

    def release_all(self) -> None:
        cute.arch.cp_async_wait_group(0)
        cute.arch.barrier()
        self.used = 0
