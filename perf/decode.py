"""One decode step of Qwen3-0.6B with all of its layers, compiled and then captured: `python -m perf.decode`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cutenorm
from cutenorm.commands.timing import device_time
from cutenorm.tables import table

from . import results
from .library_models import small_qwen3_with_head
from .turns import Measurement, workers

PROMPT, CACHE_LENGTH, ROUNDS = 16, 128, 5
WAYS: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "Inductor": nullcontext,
    "`enable()`": cutenorm.enable,
    "`enable(rewrite_gemms=True)`": partial(cutenorm.enable, rewrite_gemms=True),
}


def steps_of(device: str) -> tuple[Callable[[], object], Callable[[], Tensor]]:
    """Returns a function that starts a text, and a compiled one that adds a token to it."""
    import transformers

    torch.manual_seed(0)
    with torch.device(device):
        model, prompt = small_qwen3_with_head().bfloat16().eval(), torch.randint(1000, (1, PROMPT))
    cache, token = transformers.StaticCache(model.config, max_cache_len=CACHE_LENGTH), prompt[:, -1:].clone()

    def add(tokens: Tensor) -> Tensor:
        return token.copy_(model(tokens, past_key_values=cache).logits[:, -1:].argmax(-1))

    def start() -> None:
        cache.reset()
        add(prompt)

    return start, partial(torch.compile(add, fullgraph=True), token)


def prepare(way: str) -> Measurement:
    torch.set_grad_enabled(False)
    start, step = steps_of("cuda")
    start()
    with WAYS[way]():
        step()

    def time() -> float:
        start()
        return device_time([step])

    return lambda: round(min(time() for _ in range(ROUNDS)), 1)


def decode_table(measured: dict[str, float]) -> str:
    lines = [[way, f"{time:.0f}", f"{time / measured['Inductor']:.3f}"] for way, time in measured.items()]
    return table(["A decode step of Qwen3-0.6B", "us", "Over Inductor"], lines)


def main() -> None:
    output = results.output_folder(__doc__)
    results.require_gpu()
    with workers(len(WAYS)) as submit:
        futures = {way: submit(prepare, way) for way in WAYS}
        measured = {way: future.result() for way, future in futures.items()}
    print(decode_table(measured), "\nSaved", results.save("decode", {"us": measured}, output))


if __name__ == "__main__":
    main()
