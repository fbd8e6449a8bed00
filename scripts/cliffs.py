"""Times the fuzzer's calls, grown to 32 MB or more, beside eager torch's formulas: `python -m scripts.cliffs`."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutenorm.commands.timing import capture_stream, device_time
from cutenorm.formula.dtypes import QUANT_BLOCK, QUANT_MAX, dtype_name
from cutenorm.tables import table
from perf.results import require_gpu
from perf.turns import Measurement, workers

from .seeded_calls import SeededCall, draw, laid_out

LEAST_BYTES = 32 * 10**6  # of x


def known_cliffs() -> list[SeededCall]:
    """Kinds of call that the fuzzer's sizes do not reach."""

    def call(function: str, shape: list[int], layout: str, weight: list[int]) -> SeededCall:
        tensors = {"x": [shape, "bfloat16", layout]} | {
            name: [weight, "bfloat16", "dense"] for name in ("weight", "bias")
        }
        return SeededCall(-1, function, tensors)

    wide = [
        call(norm, [2**25 // width, width], "columns", [width])
        for norm in ("rmsnorm", "layernorm")
        for width in (2048, 4096, 8192, 16384)
    ]
    return [call("layernorm", [1, 8192, 3072], "dense", [1, 8192, 3072]), *wide]


def grown(call: SeededCall) -> SeededCall:
    """With one leading axis, picked by the seed, made longer in x and in every tensor that has it."""
    (shape, dtype, _), *_ = call.tensors.values()
    full = [1] * (2 - len(shape)) + list(shape)
    axis = call.seed % (len(full) - 1) - len(full)
    size = max(full[axis], 1) * -(
        -LEAST_BYTES // (math.prod(max(each, 1) for each in full) * getattr(torch, dtype).itemsize)
    )

    def longer(name: str, own: Sequence[int]) -> list[int]:
        is_stream = name not in ("weight", "bias")
        own = [max(each, 1) for each in (full if is_stream else own)]
        if len(own) >= -axis and (is_stream or own[axis] > 1):
            own[axis] = size
        return own

    return replace(call, tensors={name: [longer(name, own), *rest] for name, (own, *rest) in call.tensors.items()})


def in_eager_torch(call: SeededCall, tensors: dict[str, Tensor]) -> Sequence[Tensor]:
    """With torch's own norm, and with as few casts as give the right dtypes."""
    options, x = call.keywords(), next(iter(tensors.values()))
    total = x + tensors["residual"] if "residual" in tensors else x
    gate = getattr(F, options.get("gate_activation", "silu"))(tensors["gate"]) if "gate" in tensors else None
    y = total * gate if gate is not None and options.get("gate_first") else total
    weight, bias = tensors.get("weight"), tensors.get("bias")
    weight = weight + 1 if weight is not None and (options.get("weight_offset") or "gemma" in call.function) else weight
    inside = {
        name: each
        for name, each in (("weight", weight), ("bias", bias))
        if each is not None and each.dim() == 1 and each.dtype == y.dtype
    }
    if "layernorm" not in call.function or "weight" not in inside:
        inside.pop("bias", None)
    y = (F.layer_norm if "layernorm" in call.function else F.rms_norm)(y, y.shape[-1:], **inside, eps=1e-6)
    y = y * weight if weight is not None and "weight" not in inside else y
    y = y + bias if bias is not None and "bias" not in inside else y
    y = y * gate if gate is not None and not options.get("gate_first") else y
    if call.function.endswith("_quant"):
        dtype, scale = options["dtype"], 0.03 if options["scale"] == "tensor" else options["scale"]
        y = y.unflatten(-1, (-1, QUANT_BLOCK)) if scale == "block" else y
        largest = QUANT_MAX[dtype_name(dtype)]
        scale = y.abs().amax(-1, keepdim=True) / largest if isinstance(scale, str) else scale
        y = (y / scale).clamp(-largest, largest).to(dtype)
    else:
        y = y.to(options.get("out_dtype") or x.dtype)
    return (y, total.to(options.get("residual_dtype") or total.dtype)) if "residual" in tensors else (y,)


def steps_of(call: SeededCall) -> dict[str, Sequence[Callable[[], Any]]]:
    """Ours and eager torch's, for the forward and for a training step if the function has one."""
    tensors = {
        name: laid_out(torch.randn(shape, device="cuda").to(getattr(torch, dtype)), layout)
        for name, (shape, dtype, layout) in call.tensors.items()
    }
    forwards = (call.outputs, partial(in_eager_torch, call))
    found: dict[str, Sequence[Callable[[], Any]]] = {"forward": [partial(each, tensors) for each in forwards]}
    if "." not in call.function and not call.function.endswith("_quant"):
        leaves = {name: each.detach().requires_grad_() for name, each in tensors.items()}
        incoming = [torch.randn_like(each) for each in call.outputs(tensors)]
        found["training"] = [
            lambda forward=forward: torch.autograd.grad(forward(leaves), list(leaves.values()), incoming)  # type: ignore[misc]
            for forward in forwards
        ]
    return found


def prepare(calls: Sequence[SeededCall]) -> Measurement:
    torch.cuda.set_stream(capture_stream())
    for call in calls:
        for ours, _ in steps_of(call).values():
            ours()
    return lambda: [
        (call, way, *(min(device_time([step] * 2, replays=3) for _ in range(2)) for step in steps))
        for call in calls
        for way, steps in steps_of(call).items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=300, help="how many calls")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--workers", type=int, default=min(15, os.cpu_count() or 1))
    arguments = parser.parse_args()
    require_gpu()
    calls = known_cliffs() + [grown(draw(arguments.first + index)) for index in range(arguments.seeds)]
    with workers(arguments.workers) as submit:
        shares = [submit(prepare, calls[first :: arguments.workers]) for first in range(arguments.workers)]
        rows = sorted((row for share in shares for row in share.result()), key=lambda row: row[3] / row[2])
    slower = sum(ours > eager for _, _, ours, eager in rows)
    shown = [row for index, row in enumerate(rows) if index < slower + 5 or row[0].seed < 0]
    lines = [
        [way, f"{ours:.0f}", f"{eager:.0f}", call.seed, call.function, *call.tensors.values()]
        for call, way, ours, eager in shown
    ]
    print(
        table(["", "Ours, us", "Eager, us", "Seed", "Function", "Tensors"], [[*line[:5], line[5:]] for line in lines])
    )
    print(f"{slower} of {len(rows)} timings are slower than eager torch")
    raise SystemExit(bool(slower))


if __name__ == "__main__":
    main()
