"""Checks seeded random calls against float64, with canaries round every tensor: `python -m scripts.fuzz`."""

import argparse
import os
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import torch
from torch import Tensor
from tqdm import tqdm

from cutenorm.commands.accuracy import Expected, Reference
from cutenorm.formula.dtypes import QUANT_MAX, dtype_name

from .canaries import guarded_allocations, memory_of, require, require_contract
from .fuzz_groups import check_groups, draw_groups
from .seeded_calls import SeededCall, draw, laid_out

REFERENCE_OPTIONS = ("eps", "weight_offset", "round_to", "residual_dtype", "gate_activation", "gate_first")


def quantised_results(call: SeededCall, outputs: Sequence[Tensor], y: Expected) -> list[tuple[str, Tensor, Expected]]:
    q, scale = outputs[:2]
    largest, results = QUANT_MAX[dtype_name(q.dtype)], []
    if call.options["scale"] in ("token", "block"):
        peak, margin = (each.abs().reshape(*scale.shape, -1).amax(-1) for each in (y.value, y.margin.expand(q.shape)))
        results.append(("scale", scale, Expected(peak.clamp(min=1e-30) / largest, (margin + peak * 2**-22) / largest)))
        scale = scale.repeat_interleave(q.shape[-1] // scale.shape[1], 1).view(q.shape)
    codes = (y.value / scale).clamp(-largest - (q.dtype == torch.int8), largest)
    return [*results, ("q", q, Expected(codes, y.margin / scale + codes.abs() * 2**-22))]


def check(call: SeededCall, device: str, gradients: bool = True) -> None:
    inputs, keywords = call.inputs(device), call.keywords()
    is_drop_in, is_quantised = "." in call.function, call.function.endswith("_quant")
    tensors = {"x" if name == "input" else name: each.clone() for name, each in inputs.items() if name != "out"}
    written = [] if not is_drop_in else ["out"] if "out" in inputs else ["input", "residual"]
    before = {name: memory_of(tensor).clone() for name, tensor in inputs.items()}
    old_values = {name: inputs[name].clone() for name in written}
    trains = gradients and not (is_drop_in or is_quantised)
    trained = [name for index, name in enumerate(inputs) if trains and call.seed % 7 != index]

    with guarded_allocations():
        outputs = call.outputs({name: each.requires_grad_(name in trained) for name, each in inputs.items()})
        named = dict(zip(("y", "sum"), outputs[::2] if is_quantised else outputs, strict=False))
        if trained:
            for index, (name, output) in enumerate(named.items()):
                values = call.values(list(output.shape), 100 + index).to(output)
                tensors[f"d{name}"] = laid_out(values, call.tensors[trained[-1]][2])
            leaves, incoming = [inputs[name] for name in trained], [tensors[f"d{name}"] for name in named]
            named |= zip((f"d{name}" for name in trained), torch.autograd.grad(outputs, leaves, incoming), strict=True)

    options = {name: keywords[name] for name in REFERENCE_OPTIONS if name in keywords}
    if is_drop_in:
        options = {"eps": 1e-6, "weight_offset": float("gemma" in call.function), "round_sum": False}
    expected = Reference("layernorm" in call.function, **options).expected(tensors)
    results = quantised_results(call, outputs, expected["y"]) if is_quantised else []
    results += [(name, result, expected[name]) for name, result in named.items() if name != "y" or not is_quantised]
    for name, result, wanted in results:
        require_contract(name, result, wanted)
    for name, tensor in inputs.items():
        if name in written:
            tensor.copy_(old_values[name])
        require(torch.equal(memory_of(tensor), before[name]), f"memory in or round {name} was changed")


def failure_of(seed: int, device: str) -> str | None:
    torch.set_num_threads(1)
    call, checker = (draw(seed), check) if seed % 4 else (draw_groups(seed), check_groups)
    try:
        checker(call, device)
    except Exception:
        return f"{call}\n{traceback.format_exc()}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2000, help="how many calls")
    parser.add_argument("--first", type=int, default=1000, help="the first seed; the tests use those below 1000")
    parser.add_argument("--workers", type=int, default=min(15, os.cpu_count() or 1))
    arguments = parser.parse_args()
    device, seeds = (
        "cuda" if torch.cuda.is_available() else "cpu",
        range(arguments.first, arguments.first + arguments.seeds),
    )
    with ProcessPoolExecutor(arguments.workers, get_context("spawn")) as pool:
        outcomes = tqdm(
            pool.map(partial(failure_of, device=device), seeds), total=len(seeds), unit="call", mininterval=5
        )
        failures = [failure for failure in outcomes if failure]
    print(
        *failures, f"{len(seeds) - len(failures)} calls on {device} were right, and {len(failures)} were not", sep="\n"
    )
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
