"""The backward pass's second launch: adds the blocks' partial sums in a fixed order, and rounds once."""

from cutlass import Float32, Int32, Int64, Uint32, cute

from ..spec import ITEMSIZE, FinishSpec, Target
from ..tiling import FINISH_COLUMNS, FINISH_THREADS, WARP
from .block import follow_previous_kernel
from .convert import pack
from .dsl import SharedMemory, Value, elements, loop, memory, registers, store_element, vector_of, when
from .geometry import Arguments, split_index
from .reduce import pairwise

LANES = FINISH_COLUMNS // 4  # each reads four columns
SLICES = FINISH_THREADS // LANES  # threads that share a column
IN_FLIGHT = 9  # loads a thread issues together: one round trip covers two partial rows for each of 144 SMs


def finish(spec: FinishSpec, target: Target, arguments: Arguments, shared: SharedMemory) -> None:
    block, parameter, _ = cute.arch.block_idx()
    blocks_per_row = Uint32((arguments["width"] + (FINISH_COLUMNS - 1)) // FINISH_COLUMNS)
    row, first = Int64(Uint32(block) // blocks_per_row), Int64(Uint32(block) % blocks_per_row) * FINISH_COLUMNS
    table = shared.take(4 * FINISH_COLUMNS * FINISH_THREADS // WARP)
    follow_previous_kernel(target)
    for index, dtype in enumerate(spec.dtypes):
        with when((parameter == index) & (row < arguments[f"rows{index}"])):
            count, pitch = arguments[f"count{index}"], arguments["pitch"]
            sum_by_warp(arguments[f"partials{index}"] + row * count * pitch * 4, first, count, pitch, table)
            cute.arch.barrier()
            row_address = arguments[f"gradient{index}"] + row * arguments["width"] * ITEMSIZE[dtype]
            store_totals(table, row_address, first, arguments["width"], dtype)


def sum_by_warp(partials: Value, first: Value, count: Value, pitch: Value, table: Value) -> None:
    thread = cute.arch.thread_idx()[0]
    own_slice, lane = split_index(thread, LANES)
    column, total = first + Int64(lane * 4), registers(4)
    with when(column < pitch), loop(own_slice, Int32(count), SLICES * IN_FLIGHT) as start:
        loaded = [registers(4) for _ in range(IN_FLIGHT)]
        for step, values in enumerate(loaded):
            index = Int64(start + step * SLICES)
            with when(index < count):
                values.store(memory(partials + (index * pitch + column) * 4, Float32, 4).load())
        total.store(total.load() + pairwise([values.load() for values in loaded], lambda a, b: a + b))
    sums = elements(total.load())
    for step in range(LANES.bit_length() - 1, WARP.bit_length() - 1):
        sums = [value + cute.arch.shuffle_sync_bfly(value, 1 << step) for value in sums]
    warp, warp_lane = split_index(thread, WARP)
    with when(warp_lane < LANES):
        memory(table + (warp * LANES + lane) * 16, Float32, 4).store(vector_of(sums))


def store_totals(table: Value, row_address: Value, first: Value, width: Value, dtype: str) -> None:
    thread, itemsize = cute.arch.thread_idx()[0], ITEMSIZE[dtype]
    column = first + Int64(thread)
    with when((thread < FINISH_COLUMNS) & (column < width)):
        cells = [table + (warp * FINISH_COLUMNS + thread) * 4 for warp in range(FINISH_THREADS // WARP)]
        total = pairwise([memory(cell, Float32)[0] for cell in cells], lambda a, b: a + b)
        (word, *_) = pack(vector_of([total, total]), dtype)
        store_element(row_address + column * itemsize, itemsize, word)
