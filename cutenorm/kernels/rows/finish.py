"""The backward pass's second launch: adds the blocks' partial sums in a fixed order, and rounds once."""

import operator

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, Numeric, Uint32, cute, range_constexpr

from ...formula.dtypes import ITEMSIZE
from ...specs.tiling import FEW_PARTIALS, FINISH_COLUMNS, FINISH_THREADS, WARP, Variant
from ..common.addresses import SharedMemory, copy_if, memory, store_element, word_atom
from ..common.convert import pack
from ..common.coordinates import split_index
from ..common.entry import follow_previous_kernel, named_arguments
from ..common.values import elements, pairwise, registers, vector_of

LANES = FINISH_COLUMNS // 4  # Each lane reads four columns.
SLICES = FINISH_THREADS // LANES  # This many threads share a column.
WARPS = FINISH_THREADS // WARP
IN_FLIGHT = 9  # With this many loads in a thread, one round trip covers two partial rows for each of 144 SMs.


@cute.kernel
def cutenorm_finish(variant: Constexpr[Variant], shared: Constexpr[SharedMemory], values: tuple[Numeric, ...]) -> None:
    """Adds up the partial sums that the backward kernel has left.

    blockIdx.y picks the output, and blockIdx.x one of its rows and some of its columns.
    """
    arguments, dtypes = named_arguments(variant, values), variant.spec.dtypes
    block, output, _ = cute.arch.block_idx()
    table = shared.tensor(Float32, cute.make_layout((4, LANES, WARPS)))
    follow_previous_kernel(variant.target)
    for index in range_constexpr(len(dtypes)):
        count, width, pitch = arguments[f"count{index}"], arguments[f"width{index}"], arguments[f"pitch{index}"]
        blocks_per_row = Uint32(arguments[f"blocks{index}"])
        row, in_row = Int64(Uint32(block) // blocks_per_row), Int64(Uint32(block) % blocks_per_row)
        if (output == index) & (row < arguments[f"rows{index}"]):
            partials = arguments[f"partials{index}"] + row * count * pitch * 4
            row_address = arguments[f"gradient{index}"] + row * width * ITEMSIZE[dtypes[index]]
            if count <= FEW_PARTIALS:
                column = (in_row * FINISH_THREADS + Int64(cute.arch.thread_idx()[0])) * 4
                if column < pitch:
                    totals = elements(sum_of_partial_rows(partials + column * 4, Int32(0), 1, count, pitch))
                    for part in range_constexpr(4):
                        store_total(totals[part], row_address, column + part, width, dtypes[index])
            else:
                sum_by_warp(partials, in_row * FINISH_COLUMNS, count, pitch, table)
                cute.arch.barrier()
                store_totals(table, row_address, in_row * FINISH_COLUMNS, width, dtypes[index])


def sum_of_partial_rows(column_address: Int64, start: Int32, stride: int, count: Int64, pitch: Int64) -> cute.TensorSSA:
    loaded = [registers(4, Int32) for _ in range(IN_FLIGHT)]
    for step, words in enumerate(loaded):
        index = Int64(start + step * stride)
        copy_if(index < count, word_atom(4), memory(column_address + index * pitch * 4, Int32, 4), words)
    return pairwise([words.load().bitcast(Float32) for words in loaded], operator.add)


@cute.jit
def sum_by_warp(partials: Int64, first: Int64, count: Int64, pitch: Int64, table: cute.Tensor) -> None:
    thread = cute.arch.thread_idx()[0]
    own_slice, lane = split_index(thread, LANES)
    column, total = first + Int64(lane * 4), registers(4)
    if column < pitch:
        for start in cutlass.range(own_slice, Int32(count), SLICES * IN_FLIGHT, unroll=1):
            total.store(total.load() + sum_of_partial_rows(partials + column * 4, start, SLICES, count, pitch))
    sums = elements(total.load())
    for step in range_constexpr(LANES.bit_length() - 1, WARP.bit_length() - 1):
        sums = [value + cute.arch.shuffle_sync_bfly(value, 1 << step) for value in sums]
    warp, warp_lane = split_index(thread, WARP)
    if warp_lane < LANES:
        table[None, lane, warp].store(vector_of(sums))


@cute.jit
def store_totals(table: cute.Tensor, row_address: Int64, first: Int64, width: Int64, dtype: str) -> None:
    thread, by_column = cute.arch.thread_idx()[0], cute.group_modes(table, 0, 2)
    if thread < FINISH_COLUMNS:
        total = pairwise([by_column[thread, warp] for warp in range(WARPS)], operator.add)
        store_total(total, row_address, first + Int64(thread), width, dtype)


@cute.jit
def store_total(total: Float32, row_address: Int64, column: Int64, width: Int64, dtype: str) -> None:
    if column < width:
        store_element(row_address + column * ITEMSIZE[dtype], ITEMSIZE[dtype], pack(vector_of([total] * 2), dtype)[0])
