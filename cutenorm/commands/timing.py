"""Device time, measured so that neither the host nor the L2 cache takes part, and the copy that it is compared with."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch

ROTATED_BYTES = 400_000_000
REPLAYS = 15
Call = Callable[[], object]


@cache
def capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def input_sets(bytes_moved: int) -> int:
    """Returns how many sets of inputs the calls rotate over."""
    return min(128, max(8, -(-2 * ROTATED_BYTES // bytes_moved)))


@contextmanager
def captured(calls: Sequence[Call], pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
    """Captures the calls in one CUDA graph, with every output kept alive.

    Replay it inside the block, which waits for it.
    """
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        calls[0]()
        graph.capture_begin(pool)
        try:
            outputs = [call() for call in calls]
        finally:
            graph.capture_end()
        yield graph
    torch.cuda.synchronize()
    del outputs


def device_time(calls: Sequence[Call], replays: int = REPLAYS, pool: Any = None) -> float:
    """Returns the microseconds that a call takes, in the median replay of a graph of all the calls."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    with captured(calls, pool) as graph:
        for event in events:  # The first replay is not timed.
            graph.replay()
            event.record()
    del graph
    if pool is None:
        torch.cuda.empty_cache()
    milliseconds = statistics.median(start.elapsed_time(end) for start, end in pairwise(events))
    return milliseconds * 1000 / len(calls)


def copy_time(bytes_moved: int) -> float:
    """Returns the time of the faster of two ways to read half of that many bytes and write the other half."""
    sources = [
        torch.randn(bytes_moved // 4, dtype=torch.bfloat16, device="cuda") for _ in range(input_sets(bytes_moved))
    ]
    pairs = [(source, torch.empty_like(source)) for source in sources]
    return min(
        device_time([partial(target.copy_, source) for source, target in pairs]),
        device_time([partial(torch.neg, source, out=target) for source, target in pairs]),
    )
