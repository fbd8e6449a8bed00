"""Compiles many variants at once. The compiler is not thread-safe, so this takes processes."""

from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import TypeVar

from ..specs.tiling import Variant

Result = TypeVar("Result")


def on_all_cores(function: Callable[[Variant], Result], variants: Sequence[Variant]) -> dict[Variant, Result]:
    from tqdm import tqdm  # `info` must run on a host that has only torch and cuda-python.

    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        results = tqdm(pool.map(function, variants), total=len(variants), unit="kernel")
        return dict(zip(variants, results, strict=True))
