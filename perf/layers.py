"""What a residual add with RMSNorm adds to a real layer, in a CUDA graph. perf/latency.py runs it.

With few rows a layer is the model's MLP. With many it is the attention's last projection, whose time varies less.
"""

import random
import statistics
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

import cutenorm
from cutenorm.backend.products import FEWEST_ADDED_ROWS
from cutenorm.commands.timing import captured
from cutenorm.tables import table

from .block_contenders import compiled_function
from .blocks import llama_norm
from .report import added_by, times_table
from .turns import Measurement

# Each model's width, and that of its MLP.
MODELS = {"0.6B": (1024, 3072), "1B": (2048, 8192), "8B": (4096, 14336), "14B": (5120, 17408), "70B": (8192, 28672)}
DECODE_ROWS = (1, 4, 16)
FEW_ROWS = (*DECODE_ROWS, 64)
MANY_ELEMENTS = (2**23, 2**24, 2**25)  # These are inputs of 17, 34 and 67 MB.
LAYERS, ROTATED_BYTES = 12, 200_000_000  # The weights must not stay in the L2 cache.
# A chain's time moves with its buffers' addresses, so each way is captured a few times.
PLACEMENTS, TURNS = 3, 9
# (a GEMM's input, its weight, the stream, the norm's weight) -> the next layer's input, and the stream.
End = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
Times = dict[str, float]


def add_and_norm(x: Tensor, stream: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return llama_norm(total := stream + x, weight), total


@cutenorm.fuse
def sum_add_and_norm(first: Tensor, second: Tensor, stream: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return add_and_norm((first + second).to(stream.dtype), stream, weight)


fused_norm = cutenorm.fuse(llama_norm)


def rewritten(h: Tensor, down: Tensor, stream: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Does by hand what `rewrite_gemms` does."""
    if len(h) >= FEWEST_ADDED_ROWS:
        return fused_norm(stream.addmm_(h, down.t()), weight), stream
    halves = h.unflatten(1, (2, -1)).transpose(0, 1), down.unflatten(1, (2, -1)).permute(1, 2, 0)
    first, second = torch.bmm(*halves, torch.float32)
    return sum_add_and_norm(first, second, stream, weight)


def after_the_product(block: Callable[..., tuple[Tensor, Tensor]]) -> End:
    return lambda h, down, stream, weight: block(h @ down.t(), stream, weight)


def ways() -> dict[str, End]:
    return {
        "no norm": after_the_product(lambda x, stream, weight: (x, stream)),
        "cutenorm": after_the_product(cutenorm.fuse(add_and_norm)),
        "compile": after_the_product(compiled_function(add_and_norm, "inductor")),
        "rewritten": rewritten,
    }


def row_counts(width: int, has_few_rows: bool) -> list[int]:
    if has_few_rows:
        return [*FEW_ROWS]
    return sorted({max(FEWEST_ADDED_ROWS, elements // width // 256 * 256) for elements in (0, *MANY_ELEMENTS)})


def graph_times(chains: Mapping[str, Callable[[], object]]) -> Times:
    """Returns each chain's microseconds. The graphs take turns, since a card's clock drifts under GEMMs."""
    turns = []
    with ExitStack() as stack:
        graphs = [(name, stack.enter_context(captured([chain]))) for name, chain in [*chains.items()] * PLACEMENTS]
        for _ in range(1 + TURNS):
            for name, graph in random.sample(graphs, len(graphs)):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record()
                graph.replay()
                end.record()
                turns.append((name, start, end))
    times = [(name, 1000 * start.elapsed_time(end)) for name, start, end in turns[len(graphs) :]]
    return {name: statistics.median(time for own, time in times if own == name) for name in chains}


def prepare(model: str, has_few_rows: bool) -> Measurement:
    (width, inner), new = MODELS[model], partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    shapes = [(inner, width), (width, inner)] if has_few_rows else [(width, width)]
    count, weight = max(2, ROTATED_BYTES // (2 * sum(rows * columns for rows, columns in shapes))), new(width)
    count = count if has_few_rows else min(count, LAYERS)
    weights = [[new(shape) / shape[1] ** 0.5 for shape in shapes] for _ in range(count)]
    layers = max(LAYERS, count)

    def chain(end: End, x: Tensor, stream: Tensor) -> None:
        for index in range(layers):
            *up, down = weights[index % count]
            x, stream = end(x @ up[0].t() if up else x, down, stream, weight)

    def chains_of(rows: int) -> dict[str, partial[None]]:
        return {name: partial(chain, end, new(rows, width), new(rows, width)) for name, end in ways().items()}

    def times_of(rows: int) -> Times:
        return {name: round(time / layers, 3) for name, time in graph_times(chains_of(rows)).items()}

    counts = row_counts(width, has_few_rows)
    for run in (run for rows in counts for run in chains_of(rows).values()):
        run()
    return lambda: {title_of(model, rows): times_of(rows) for rows in counts}


def title_of(model: str, rows: int) -> str:
    return f"{model}, {rows} rows"


def layers_table(measured: dict[str, Times]) -> str:
    added = {title: {"the GEMMs": times["no norm"], **added_by(times)} for title, times in measured.items()}
    return times_table("Microseconds that each way adds", added, "{:.2f}".format)


def layers_summary(measured: dict[str, Times]) -> str:
    """Gives each model's mean over few rows in microseconds, and its geometric mean over many as a ratio."""
    lines = []
    for model, (width, _) in MODELS.items():
        few, many = (
            [added_by(measured[title_of(model, rows)]) for rows in counts]
            for counts in (DECODE_ROWS, row_counts(width, has_few_rows=False))
        )
        means = [statistics.mean(each[way] for each in few) for way in ("compile", "cutenorm", "rewritten")]
        for way in ("cutenorm", "rewritten"):
            means.append(statistics.geometric_mean(each[way] / each["compile"] for each in many))
        lines.append([f"{model}, width {width}", *(f"{each:.2f}" for each in means)])
    ours = ["cutenorm", "with `rewrite_gemms`"]
    headers = ["1 to 16 rows, us: Inductor", *ours, f"From 2,048 rows, over Inductor: {ours[0]}", ours[1]]
    return table(["Model", *headers], lines)
