"""Times other tilings beside the one that cutenorm/tiling.py picks: `python -m scripts.sweep --help`."""

import argparse
import itertools
import json
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tabulate import tabulate
from tqdm import tqdm

from cutenorm import tiling as rules
from cutenorm.runtime import plan, sources
from cutenorm.runtime.resources import registers_and_spills
from cutenorm.spec import NormSpec, Target
from cutenorm.tiling import Tiling, Variant
from cutenorm.timing import capture_stream, copy_time, device_time, input_sets
from perf.cases import Case
from perf.contenders import call_of, variants_of

Candidates = Callable[[Case, Variant], Iterator[Tiling]]


def fits(variant: Variant) -> bool:
    tiling, spec = variant.tiling, variant.spec
    assert tiling is not None and isinstance(spec, NormSpec)
    shared_memory = rules.shared_memory_bound(spec, tiling) * max(1, tiling.blocks_per_sm)
    whole_warps = tiling.threads % 32 == 0 and (tiling.groups <= 16 or tiling.groups % 16 == 0)
    resident = tiling.threads <= 1024 and tiling.threads * tiling.blocks_per_sm <= 2048 and tiling.blocks_per_sm <= 32
    return whole_warps and resident and shared_memory <= variant.target.shared_memory


def compile_variant(variant: Variant) -> tuple[int, int]:
    return registers_and_spills(sources.compiled(variant).image)


@contextmanager
def tiled_as(variant: Variant) -> Iterator[None]:
    usual = rules.tiling_for
    plan.state.plans.clear()
    with mock.patch.object(rules, "tiling_for", lambda spec, *rest: variant.tiling if spec == variant.spec else usual(spec, *rest)):
        yield


def time_variants(case: Case, variants: Sequence[Variant], pool: Any) -> Iterator[float]:
    """Each one's time over a copy's."""
    calls, copy = [call_of(case, "cuda") for _ in range(input_sets(case.bytes_moved))], copy_time(case.bytes_moved)
    for variant in variants:
        with tiled_as(variant):
            yield round(device_time(calls, replays=5, pool=pool) / copy, 4)


def sweep(cases: Sequence[Case], candidates: Candidates, target: Target, output: Path | None) -> list[dict[str, Any]]:
    """The first row of each case is the tiling of the rules. With no `output`, it only fills the cache."""
    needed = {case: variants_of(case, target) for case in cases}
    tried = {}
    for case, variants in needed.items():
        usual = variants[case.backward]
        tried[case] = list(dict.fromkeys([usual, *filter(fits, (replace(usual, tiling=tiling) for tiling in candidates(case, usual)))]))
    everything = list(dict.fromkeys(itertools.chain(*tried.values(), *needed.values())))
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        used = dict(zip(everything, tqdm(pool.map(compile_variant, everything), "compiling", len(everything), mininterval=5), strict=True))
    if output is None:
        return []
    rows, anchor = [], torch.cuda.CUDAGraph()
    with torch.cuda.graph(anchor):  # keeps one pool of memory alive, so that each capture need not allocate its own
        torch.zeros(1, device="cuda")
    torch.autograd.set_multithreading_enabled(False)  # plans belong to a thread, and `tiled_as` clears this one's
    with torch.cuda.stream(capture_stream()), output.open("w") as file:
        for case in tqdm(cases, "timing", mininterval=5):
            variants = [variant for index, variant in enumerate(tried[case]) if index == 0 or used[variant][1] <= 16]
            for variant, ratio in zip(variants, time_variants(case, variants, anchor.pool()), strict=True):
                assert variant.tiling is not None
                rows.append({"case": str(case), "over_copy": ratio, "used": used[variant], **asdict(variant.tiling)})
                print(json.dumps(rows[-1]), file=file, flush=True)
    return rows
