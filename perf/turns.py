"""Processes that compile side by side, which is most of the work, and then take turns on the GPU."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch

Measurement = Callable[[], Any]


def autotuning_in_turns(gpu: Any) -> AbstractContextManager[Any]:
    """Makes Inductor's autotuner wait for the GPU, so that other processes' trials do not mislead it."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    usual = CachingAutotuner.bench

    def bench(*arguments: Any, **keywords: Any) -> Any:
        with gpu:
            return usual(*arguments, **keywords)

    return mock.patch.object(CachingAutotuner, "bench", bench)


def take_turn(all_prepared: Any, gpu: Any, prepare: Callable[..., Measurement], *arguments: Any) -> Any:
    try:
        with autotuning_in_turns(gpu):
            measure = prepare(*arguments)
        torch.cuda.synchronize()
    finally:
        all_prepared.wait()
    with gpu:
        result = measure()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return result


@contextmanager
def workers(count: int) -> Iterator[Callable[..., Future[Any]]]:
    """Gives `submit(prepare, *arguments)`. Submit `count` jobs at a time: none is measured until all are prepared."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        all_prepared, gpu = manager.Barrier(count), manager.Lock()
        yield lambda *job: pool.submit(take_turn, all_prepared, gpu, *job)
