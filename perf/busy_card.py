"""The backward beside a kernel that holds some SMs, as a collective does: `python -m perf.busy_card`."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from unittest import mock

import torch

from cutenorm.commands.timing import REPLAYS, Call, capture_stream, captured
from cutenorm.launch.cubin import Cubin
from cutenorm.launch.driver import Kernel, Launcher
from cutenorm.planning import execution
from cutenorm.planning.device import card
from cutenorm.tuning.pace import Memory

from . import results
from .cases import Case
from .contenders import call_of
from .report import times_table

CASES = [Case("rms_bwd", 8192, 8192), Case("ln_bwd", 16384, 4096)]
HELD = (0, 1, 16)
# Each block has all of an SM's shared memory, and spins until the flag is set, or for four seconds.
HOLDER = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry hold(.param .u64 flag) {
  .reg .u64 address; .reg .u32 start, now, stop; .reg .pred waiting;
  ld.param.u64 address, [flag];
  mov.u32 start, %globaltimer_lo;
again:
  nanosleep.u32 2000;
  ld.volatile.global.u32 stop, [address];
  mov.u32 now, %globaltimer_lo;
  sub.u32 now, now, start;
  setp.lt.u32 waiting, now, 4000000000;
  setp.eq.and.u32 waiting, stop, 0, waiting;
  @waiting bra again;
  ret;
}
"""


def time_beside(calls: Sequence[Call], held: int) -> list[float]:
    """Microseconds a call, for each replay of a graph of them."""
    most = results.current_target().shared_memory
    kernel = Kernel(Cubin(HOLDER.encode() + b"\0", "hold", most, 12), 32, 1, most)
    holder = Launcher(kernel, kernel.configuration(False, 0), [("flag", "q")], 1)
    flag, side = torch.empty(1, dtype=torch.int32, device="cuda").fill_(0), torch.cuda.Stream()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    with captured(calls) as graph:
        graph.replay()
        torch.cuda.synchronize()
        if held:
            holder.launch([flag.data_ptr()], (held, 1), side.cuda_stream)
        for event in events:  # the holder moves in during the first replay, which is not timed
            graph.replay()
            event.record()
        flag.fill_(1)
    return [start.elapsed_time(end) * 1000 / len(calls) for start, end in pairwise(events)]


def busy_table(measured: dict[str, dict[str, float]]) -> str:
    return times_table("Microseconds", measured, "{:.1f}".format)


def main() -> None:
    output = results.output_folder(__doc__)
    results.require_gpu()
    gpu, measured = card(torch.cuda.current_device()), dict[str, dict[str, float]]()
    torch.autograd.set_multithreading_enabled(False)  # plans belong to a thread
    torch.cuda.set_stream(capture_stream())
    for case in CASES:
        calls = [call_of(case, "cuda") for _ in range(8)]
        for name, memory in 2 * [("with the timetable", gpu.memory), ("with none", Memory(0.0, 0))]:
            execution.state.clear()
            with mock.patch.object(gpu, "memory", memory):
                for held in HELD:
                    times = measured.setdefault(f"{case}, {held} SMs held", {})
                    times[name] = min(times.get(name, torch.inf), statistics.median(time_beside(calls, held)))
    print(busy_table(measured), "\nSaved", results.save("busy", {"us": measured}, output))


if __name__ == "__main__":
    main()
