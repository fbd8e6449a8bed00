"""Runs a kernel's instructions for some whole clusters. A `mask` marks the threads that are at an instruction."""

import re
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from .arithmetic import TYPES, form_of
from .memory import WARP, Clocks, GlobalMemory, KernelFault, SharedMemory, require

JUNK = np.array([0xCDCDCDCDCDCDCDCD], np.uint64)  # what a register holds before it is written
RANK_SHIFT = 24  # `mapa` puts a block's rank in its cluster, plus 1, above the bits of a shared address
MOST_STEPS, MOST_THREADS = 3_000_000, 8192
ACCESS = re.compile(r"(ld|st)(?:\.relaxed\.gpu)?\.(global|shared)(?:\.ca|\.nc)?(?:\.v(\d))?\.([busf]\d+)")


class Grid(NamedTuple):
    width: int
    height: int
    threads: int
    cluster: int
    shared_memory: int


@dataclass
class Mailbox:
    """An mbarrier, with the remote stores that it counts in its present phase."""

    arrivals: int
    missing: int
    phase: int = 0
    bytes_due: int = 0
    letters: list = field(default_factory=list)  # each is the time of sending, the addresses and the values
    received: int = 0  # These two are as in `Clocks`, for the last whole phase.
    sent: int = 0


@cache
def literal(text, kind):
    dtype = np.dtype(TYPES[kind])
    number = int(text[2:], 16) if text.startswith("0f") else int(text.rstrip("U"), 0)
    return np.array([number % 2 ** (8 * dtype.itemsize)], f"u{dtype.itemsize}").astype(bits_of(dtype)).view(dtype)


def bits_of(dtype):
    return dtype if dtype == np.bool_ else np.dtype(f"u{dtype.itemsize}")


class Machine:
    def __init__(self, kernel, grid, blocks, symbols, memory, filler):
        self.kernel, self.grid, self.memory = kernel, grid, memory
        self.count = len(blocks) * grid.threads
        self.block, thread = np.divmod(np.arange(self.count), grid.threads)
        y, x = np.divmod(np.array(blocks)[self.block], grid.width)
        special = {"%tid.x": thread, "%laneid": thread % WARP, "%ctaid.x": x, "%ctaid.y": y}
        special |= {"%nctaid.x": [grid.width], "%nctaid.y": [grid.height], "__dynamic_shmem__0": [0]}
        self.registers = {name: np.array(values, np.uint32) for name, values in special.items()} | symbols
        self.clocks = Clocks(self.count)
        self.shared = SharedMemory(len(blocks), grid.shared_memory, kernel.cell_bytes, self.clocks, filler)
        self.alive, self.follows = np.ones(self.count, bool), np.full(self.count, not kernel.starts_early)
        self.in_cluster, self.knows_cluster = np.zeros((2, self.count), bool)
        self.copies, self.committed, self.mailboxes = [], np.zeros(self.count, int), {}

    def read(self, operand, kind):
        if operand[0] in "-0123456789":
            return literal(operand, kind)
        if operand == "%globaltimer_lo":
            return np.array([20 * self.clocks.now], np.uint32)
        dtype = np.dtype(TYPES[kind])
        return self.registers.get(operand, JUNK).astype(bits_of(dtype), copy=False).view(dtype)

    def write(self, name, kind, values, mask):
        dtype = np.dtype(TYPES[kind])
        values = values.astype(dtype, copy=False).view(bits_of(dtype))
        if mask is not self.alive:
            values = np.where(
                mask, values, self.registers[name] if name in self.registers else JUNK.astype(values.dtype)
            )
        self.registers[name] = values

    def each(self, operand, kind, threads):
        values = self.read(operand, kind)
        return values[threads] if len(values) > 1 else values.repeat(len(threads))

    def addresses(self, operand, kind, threads):
        base, _, offset = operand.strip("[]").partition("+")
        return (self.each(base, kind, threads) + literal(offset or "0", kind)).astype(np.int64)

    def in_shared(self, operand, threads, size):
        return self.shared.located(self.block[threads], self.addresses(operand, "u32", threads), size)

    def in_global(self, operand, threads):
        require(self.follows[threads], "global memory is used before the wait for the previous kernel")
        return self.addresses(operand, "u64", threads)

    def compute(self, mask, target, *sources, form):
        self.write(target, form.result, form.function(*map(self.read, sources, form.inputs)), mask)

    def regroup(self, mask, target, source, bits):
        """A `mov` between one register and several narrower ones."""
        if isinstance(target, tuple):
            whole, width = self.read(source, f"b{bits}"), bits // len(target)
            for index, name in enumerate(target):
                self.write(name, f"b{width}", whole >> (index * width), mask)
        else:
            width = bits // len(source)
            parts = [self.read(name, f"b{width}").astype(f"u{bits // 8}") for name in source]
            self.write(target, f"b{bits}", sum(part << (index * width) for index, part in enumerate(parts)), mask)

    def load_parameter(self, mask, target, source, kind):
        self.write(target, kind, self.read(f"parameter {source.strip('[]').rpartition('_')[2]}", kind), mask)

    def load(self, mask, targets, source, space, kind):
        threads, targets = np.flatnonzero(mask), targets if isinstance(targets, tuple) else (targets,)
        dtype = np.dtype(TYPES[kind])
        values = np.zeros((self.count, len(targets)), dtype)
        if space == "global":
            values[threads] = self.memory.load(self.in_global(source, threads), dtype, len(targets))
        else:
            addresses = self.in_shared(source, threads, values[0].nbytes)
            values[threads] = self.shared.load(threads, addresses, dtype, len(targets))
        for name, column in zip(targets, values.T.copy(), strict=True):
            self.write(
                name, f"{kind[0]}64" if kind[0] == "s" else kind, column, mask
            )  # A signed load extends the sign.

    def store(self, mask, target, sources, space, kind):
        threads, sources = np.flatnonzero(mask), sources if isinstance(sources, tuple) else (sources,)
        values = np.stack([self.each(name, f"b{kind[1:]}", threads) for name in sources], 1)
        if space == "global":
            self.memory.store(self.in_global(target, threads), values)
        else:
            addresses = self.in_shared(target, threads, values[0].nbytes)
            self.shared.start_write(threads, addresses, values[0].nbytes)
            self.shared.finish_write(threads, addresses, values)

    def start_copy(self, mask, target, source, size, used=None):
        threads, size = np.flatnonzero(mask), int(size)
        used = self.each(used or str(size), "s32", threads)
        values, reads = np.zeros((len(threads), size // 4), np.uint32), used > 0
        values[reads] = self.memory.load(self.in_global(source, threads[reads]), np.uint32, size // 4, used[reads])
        addresses = self.in_shared(target, threads, size)
        self.shared.start_write(threads, addresses, size)
        self.copies.append((threads, addresses, values, self.committed[threads]))

    def commit_copies(self, mask):
        self.committed += mask

    def wait_for_copies(self, mask, left):
        copies, self.copies = self.copies, []
        for threads, addresses, values, group in copies:
            lands = mask[threads] & (group < self.committed[threads] - int(left))
            if lands.any():
                self.shared.finish_write(threads[lands], addresses[lands], values[lands])
            if not lands.all():
                self.copies.append((threads[~lands], addresses[~lands], values[~lands], group[~lands]))

    def follow_previous_kernel(self, mask):
        self.follows |= mask

    def arrive_in_cluster(self, mask):
        self.in_cluster |= mask

    def map_to_block(self, mask, target, address, rank):
        self.write(target, "u32", self.read(address, "u32") | (self.read(rank, "u32") + 1) << RANK_SHIFT, mask)

    def in_other_block(self, operand, threads, size):
        ranks, offsets = np.divmod(self.addresses(operand, "u32", threads), 2**RANK_SHIFT)
        require((ranks > 0) & (ranks <= self.grid.cluster), "a block writes outside its cluster")
        return self.shared.located(
            self.block[threads] // self.grid.cluster * self.grid.cluster + ranks - 1, offsets, size
        )

    def mailbox(self, address):
        require(address in self.mailboxes, "an mbarrier is used before it is initialised")
        return self.mailboxes[address]

    def open_mailbox(self, mask, address, arrivals):
        threads = np.flatnonzero(mask)
        for at, count in zip(self.in_shared(address, threads, 8), self.each(arrivals, "s32", threads), strict=True):
            self.mailboxes[at] = Mailbox(count, count)

    def expect_bytes(self, mask, _, address, size):
        threads = np.flatnonzero(mask)
        for at, count in zip(self.in_shared(address, threads, 8), self.each(size, "s32", threads), strict=True):
            self.mailbox(at).missing -= 1
            self.mailbox(at).bytes_due += count

    def send(self, mask, target, source, barrier):
        threads = np.flatnonzero(mask)
        require(self.knows_cluster[threads], "a block writes to another before the wait for its cluster")
        addresses, barriers = self.in_other_block(target, threads, 4), self.in_other_block(barrier, threads, 8)
        values = self.each(source, "b32", threads)[:, None]
        self.shared.start_remote_write(threads, addresses, 4)
        for at in np.unique(barriers):
            self.mailbox(at).letters.append((self.clocks.now, addresses[barriers == at], values[barriers == at]))
            self.mailbox(at).bytes_due -= 4 * (barriers == at).sum()

    # The methods below may have to wait. Each returns the mask of the threads that can go on.

    def all_of(self, size, mask):
        return mask if mask is self.alive else mask & (mask | ~self.alive).reshape(-1, size).all(1).repeat(size)

    def sync_warp(self, mask, members):
        require(members == "-1", "a warp's barrier leaves some lanes out")
        self.clocks.warp[ready := self.all_of(WARP, mask)] = self.clocks.now
        return ready

    def sync_block(self, mask, number):
        self.clocks.block[ready := self.all_of(self.grid.threads, mask)] = self.clocks.now
        return ready

    def lane_bits(self, mask):
        return (mask.reshape(-1, WARP) << np.arange(WARP, dtype=np.uint32)).sum(1).repeat(WARP).astype(np.uint32)

    def named(self, mask, members):
        """Checks that the lanes of a partial mask are just those that are here."""
        require((self.read(members, "b32") == self.lane_bits(mask))[mask], "a warp's mask names other lanes")
        return mask

    def active_mask(self, mask, target):
        self.write(target, "b32", self.lane_bits(mask), mask)

    def vote(self, mask, target, flag, members):
        self.write(target, "b32", self.lane_bits(self.named(mask, members) & self.read(flag, "pred")), mask)

    def shuffle(self, mask, target, source, lane, clamp, members, butterfly):
        require(clamp == "31", "a shuffle leaves some lanes out")
        ready, threads = (
            self.all_of(WARP, mask) if members == "-1" else self.named(mask, members),
            np.arange(self.count),
        )
        lanes = (self.each(lane, "s32", threads) ^ (threads if butterfly else 0)) % WARP
        partners = threads // WARP * WARP + lanes
        require(members != "-1" or ready[partners[ready]], "a shuffle reads from a lane that has ended")
        self.write(target, "b32", np.where(ready[partners], self.each(source, "b32", partners), JUNK), ready)
        return ready

    def wait_for_cluster(self, mask):
        ready = mask & self.all_of(self.grid.threads * self.grid.cluster, self.in_cluster)
        self.knows_cluster |= ready
        return ready

    def wait_for_mail(self, mask, done, address, parity, *_):
        threads, ready = np.flatnonzero(mask), np.zeros(self.count, bool)
        addresses, parities = self.in_shared(address, threads, 8), self.each(parity, "s32", threads)
        for at in np.unique(addresses):
            box = self.mailbox(at)
            if box.missing == box.bytes_due == 0:
                for _, cells, values in box.letters:
                    self.shared.finish_write(None, cells, values)
                box.received, box.sent = self.clocks.now, min((time for time, *_ in box.letters), default=0)
                box.phase, box.missing, box.letters = box.phase + 1, box.arrivals, []
            passing = threads[(addresses == at) & (parities != box.phase % 2)]
            ready[passing], self.clocks.received[passing], self.clocks.sent[passing] = True, box.received, box.sent
        self.write(done, "pred", ready, ready)
        return ready

    def run(self):
        """The threads that are furthest behind go first, so that those which a branch has parted meet again."""
        waiting, stuck = {0: self.alive}, set()
        while waiting:
            require(waiting.keys() - stuck, "all threads wait for each other")
            place = min(waiting.keys() - stuck)
            mask, time = waiting.pop(place), self.clocks.now
            moves = self.run_from(place, self.alive if np.array_equal(mask, self.alive) else mask, waiting)
            has_moved = self.clocks.now > time + 1 or any(target != place and each.any() for target, each in moves)
            stuck = set() if has_moved or not moves else stuck | {place}
            for target, each in moves:
                if each.any():
                    waiting[target] = waiting[target] | each if target in waiting else each
            require(self.clocks.now < MOST_STEPS, "the kernel does not end")

    def run_from(self, place, mask, waiting):
        """Runs until the threads part or meet others. Returns where they are then, as pairs of a place and a mask."""
        listing = self.kernel.listing
        while True:
            instruction, method = listing.instructions[place], self.kernel.methods[place]
            self.clocks.now += 1
            active = mask
            if instruction.predicate:
                active = mask & (self.read(instruction.predicate, "pred") != instruction.negated)
            if instruction.opcode == "ret":
                self.alive = self.alive & ~active
                return [(place + 1, mask & ~active)] if instruction.predicate else []
            if method is None:
                self.clocks.now += 1
                return [(listing.target_of(instruction), active), (place + 1, mask & ~active)]
            try:
                ready = method(self, active, *instruction.operands) if active is mask or active.any() else None
            except KernelFault as fault:
                raise KernelFault(f"{fault}, at instruction {place}: {instruction}") from None
            if ready is not None and ready is not active and (held := active & ~ready).any():
                return [(place, held), (place + 1, mask & ~held)]
            place += 1
            if place in waiting:
                return [(place, mask)]


def ignore(*_):
    """Stands for a hint, which changes no value."""


METHODS = {
    **dict.fromkeys(["bra", "bra.uni", "ret"]),
    **dict.fromkeys(["prefetch.global.L2", "griddepcontrol.launch_dependents"], ignore),
    "fence.mbarrier_init.release.cluster": ignore,
    "griddepcontrol.wait": Machine.follow_previous_kernel,
    **dict.fromkeys(["cp.async.ca.shared.global", "cp.async.cg.shared.global"], Machine.start_copy),
    "cp.async.commit_group": Machine.commit_copies,
    "cp.async.wait_group": Machine.wait_for_copies,
    **dict.fromkeys(["bar.sync", "barrier.sync"], Machine.sync_block),
    "bar.warp.sync": Machine.sync_warp,
    "activemask.b32": Machine.active_mask,
    "vote.sync.ballot.b32": Machine.vote,
    "shfl.sync.bfly.b32": partial(Machine.shuffle, butterfly=True),
    "shfl.sync.idx.b32": partial(Machine.shuffle, butterfly=False),
    "barrier.cluster.arrive.relaxed": Machine.arrive_in_cluster,
    "barrier.cluster.wait": Machine.wait_for_cluster,
    "mapa.shared::cluster.u32": Machine.map_to_block,
    "mbarrier.init.shared.b64": Machine.open_mailbox,
    "mbarrier.arrive.expect_tx.shared.b64": Machine.expect_bytes,
    "mbarrier.try_wait.parity.shared.b64": Machine.wait_for_mail,
    "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32": Machine.send,
}


def method_for(instruction):
    opcode, kind = instruction.opcode, instruction.opcode.rpartition(".")[2]
    if opcode in METHODS:
        return METHODS[opcode]
    if access := ACCESS.fullmatch(opcode):
        return partial(Machine.load if access[1] == "ld" else Machine.store, space=access[2], kind=kind)
    if opcode == f"ld.param.{kind}":
        return partial(Machine.load_parameter, kind=kind)
    if opcode.startswith("mov.b") and tuple in map(type, instruction.operands):
        return partial(Machine.regroup, bits=int(kind[1:]))
    try:
        return partial(Machine.compute, form=form_of(opcode))
    except (KeyError, ValueError):
        raise NotImplementedError(f"the interpreter lacks the instruction {opcode}") from None


class InterpretedKernel:
    def __init__(self, listing, starts_early):
        """`starts_early` says that its architecture lets it run beside the previous kernel."""
        self.listing, self.starts_early = listing, starts_early
        self.methods = [method_for(each) for each in listing.instructions]
        accesses = filter(None, (ACCESS.fullmatch(each.opcode) for each in listing.instructions))
        self.cell_bytes = min([4, *(int(each[4][1:]) // 8 for each in accesses if each[2] == "shared")])
        self.variables = {name: np.zeros(size // 8, np.uint64) for name, size in listing.variables.items()}

    def launch(self, grid, parameters, readable, writable):
        """Kernels may load unwritten shared memory and then discard it. A second run shows whether they did."""
        own = [(each.ctypes.data, each.ctypes.data + each.nbytes) for each in self.variables.values()]
        memory = GlobalMemory([*readable, *writable, *own], [*writable, *own])
        named = {f"parameter {index}": value for index, value in enumerate(parameters)}
        named |= {name: start for name, (start, _) in zip(self.variables, own, strict=True)}
        symbols = {name: np.array([value], np.uint64) for name, value in named.items()}
        outputs = memory.written_bytes()[: len(writable)]
        before = [each.copy() for each in outputs]
        if self.run_grid(grid, symbols, memory, filler=0xFF):
            first = [each.copy() for each in outputs]
            for output, old in zip(outputs, before, strict=True):
                output[:] = old
            self.run_grid(grid, symbols, memory, filler=0x3C)
            require(list(map(np.array_equal, first, outputs)), "a result depends on unwritten shared memory")

    def run_grid(self, grid, symbols, memory, filler):
        """Returns whether a thread has read unwritten shared memory."""
        blocks, has_read_unwritten = range(grid.width * grid.height), False
        at_once = max(1, MOST_THREADS // (grid.threads * grid.cluster)) * grid.cluster
        for first in blocks[::at_once]:
            machine = Machine(self, grid, blocks[first : first + at_once], symbols, memory, filler)
            with np.errstate(all="ignore"):
                machine.run()
            has_read_unwritten |= machine.shared.has_read_unwritten
        return has_read_unwritten
