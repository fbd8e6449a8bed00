"""Global and shared memory, which check every access. Addresses and threads come as arrays, with threads in order."""

import ctypes

import numpy as np

WARP = 32
UNWRITTEN, REMOTE = 0, -1  # In place of a cell's writer, which is otherwise a thread's number plus 1.
IN_FLIGHT = 2**30  # In place of the time of a write that has been started and not waited for.


class KernelFault(AssertionError):
    """A kernel did something that a GPU forbids, or whose result would depend on luck."""


def require(condition, complaint):
    if not np.all(condition):
        raise KernelFault(complaint)


class GlobalMemory:
    """This process's memory, inside the spans of a launch's tensors. A span is (first byte, byte after the last)."""

    def __init__(self, readable, writable):
        self.readable, self.writable = np.array(readable), np.array(writable)
        self.base = self.readable.min() // 16 * 16
        size = (self.readable.max() - self.base + 31) // 16 * 16
        self.bytes = np.frombuffer((ctypes.c_uint8 * int(size)).from_address(int(self.base)), np.uint8)

    def cells(self, spans, addresses, dtype, count, used):
        size = np.dtype(dtype).itemsize
        require(addresses % (size * count) == 0, "a global access is misaligned")
        inside = (addresses[:, None] >= spans[:, 0]) & ((addresses + used)[:, None] <= spans[:, 1])
        require(inside.any(1), "a global access is out of bounds")
        return self.bytes.view(dtype), ((addresses - self.base) // size)[:, None] + np.arange(count)

    def load(self, addresses, dtype, count, used=None):
        """Reads `count` values at each address. If `used` gives fewer bytes than that, the rest are zeros."""
        size = np.dtype(dtype).itemsize * count
        memory, cells = self.cells(self.readable, addresses, dtype, count, size if used is None else used)
        values = memory[cells]
        if used is not None:
            values.view(np.uint8)[np.arange(size) >= used[:, None]] = 0
        return values

    def store(self, addresses, values):
        memory, cells = self.cells(self.writable, addresses, values.dtype, values.shape[1], values[0].nbytes)
        memory[cells] = values

    def written_bytes(self):
        return [self.bytes[start - self.base : stop - self.base] for start, stop in self.writable]


class Clocks:
    """The number of the present instruction, and for each thread the time up to which it has seen others' accesses."""

    def __init__(self, threads):
        self.now = 1
        self.warp, self.block = np.zeros((2, threads), np.int32)
        # When the bytes that it last awaited from its cluster had all arrived, and when the first of them were sent.
        self.received, self.sent = np.zeros((2, threads), np.int32)

    def has_seen(self, thread, first, last, time):
        """Tests whether accesses at `time`, by threads `first` to `last`, come before the next one of `thread`."""
        same_warp = (first // WARP == thread // WARP) & (last // WARP == thread // WARP)
        own = (first == thread) & (last == thread)
        return own | (time < self.block[thread]) | (same_warp & (time < self.warp[thread]))


class SharedMemory:
    """The shared memory of some blocks, with the last writer and the latest readers of each cell."""

    def __init__(self, blocks, size, cell_bytes, clocks, filler):
        self.size, self.pitch, self.cell_bytes, self.clocks = size, -(-size // 16) * 16, cell_bytes, clocks
        self.bytes = np.full(blocks * self.pitch, filler, np.uint8)
        history = np.zeros((5, len(self.bytes) // cell_bytes), np.int32)
        self.writer, self.written_at, self.first_reader, self.last_reader, self.read_at = history
        self.has_read_unwritten = False

    def located(self, blocks, offsets, size):
        require((offsets >= 0) & (offsets + size <= self.size), "a shared access is out of bounds")
        require(offsets % size == 0, "a shared access is misaligned")
        return blocks * self.pitch + offsets

    def cells(self, addresses, size, cell_bytes):
        return (addresses // cell_bytes)[:, None] + np.arange(size // cell_bytes)

    def require_landed(self, thread, cells):
        writer, time = self.writer[cells], self.written_at[cells]
        require(time != IN_FLIGHT, "shared memory is used before the wait for its asynchronous copy")
        seen = self.clocks.has_seen(thread, writer - 1, writer - 1, time)
        arrived = (writer == REMOTE) & (time <= self.clocks.received[thread])
        require((writer == UNWRITTEN) | seen | arrived, "no barrier follows another thread's write to shared memory")
        return writer

    def has_seen_reads(self, thread, cells):
        time = self.read_at[cells]
        return (time == 0) | self.clocks.has_seen(thread, self.first_reader[cells], self.last_reader[cells], time)

    def load(self, threads, addresses, dtype, count):
        size, thread = np.dtype(dtype).itemsize, threads[:, None]
        cells = self.cells(addresses, size * count, self.cell_bytes)
        self.has_read_unwritten |= (self.require_landed(thread, cells) == UNWRITTEN).any()
        is_past = self.has_seen_reads(thread, cells)
        first = np.where(is_past, thread, np.minimum(thread, self.first_reader[cells]))
        last = np.where(is_past, thread, np.maximum(thread, self.last_reader[cells]))
        self.first_reader[cells], self.last_reader[cells], self.read_at[cells] = IN_FLIGHT, 0, self.clocks.now
        np.minimum.at(self.first_reader, cells.ravel(), first.astype(np.int32).ravel())
        np.maximum.at(self.last_reader, cells.ravel(), last.astype(np.int32).ravel())
        return self.bytes.view(dtype)[self.cells(addresses, size * count, size)]

    def start_write(self, threads, addresses, size):
        thread, cells = threads[:, None], self.cells(addresses, size, self.cell_bytes)
        self.require_landed(thread, cells)
        require(self.has_seen_reads(thread, cells), "no barrier follows another thread's read of shared memory")
        self.written_at[cells] = IN_FLIGHT

    def start_remote_write(self, threads, addresses, size):
        """Another block can know that a cell has been read only from what its readers have sent since."""
        cells = self.cells(addresses, size, self.cell_bytes)
        is_free = (self.read_at[cells] <= self.clocks.sent[threads, None]) & (self.written_at[cells] != IN_FLIGHT)
        require(is_free, "a block writes to another's shared memory, which may still be in use")
        self.written_at[cells] = IN_FLIGHT

    def finish_write(self, threads, addresses, values):
        """`threads` is None where other blocks have sent the values."""
        size = values[0].nbytes
        cells, places = (self.cells(addresses, size, each) for each in (self.cell_bytes, values.itemsize))
        self.writer[cells] = REMOTE if threads is None else threads[:, None] + 1
        self.written_at[cells], self.read_at[cells] = self.clocks.now, 0
        self.bytes.view(values.dtype)[places] = values
        require(self.bytes.view(values.dtype)[places] == values, "two threads write other values to one shared cell")
