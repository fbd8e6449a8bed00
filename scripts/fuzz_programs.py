"""Compares `fuse`, `patch` and the compile pass with eager torch on random programs: `python -m scripts.fuzz_programs`.

Each program is called several times, with other inputs, modes and state. Values, gradients, strides, aliases and side
effects must be eager's. Where plain torch.compile differs from eager too, the pass need only agree with one of them.
"""

import argparse
import os
import random
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import cutenorm
from cutenorm.backend import fusing
from cutenorm.ops.calls import SAVED_TENSOR_WRITTEN
from cutenorm.tracing.views import shares_memory

from .random_programs import CHANGES, LAYOUTS, SIDE, new_model, source_of

CALLS = 4
Observation = dict[str, Any]  # It holds "error" if the call, or its backward, has raised.
Way = Callable[[Any], Callable[..., Any]]  # from a model to what is called in its place


def patched(model: Any) -> Any:
    cutenorm.patch(model, min_elements=0)
    return model


def pass_then(inner: str, module: Any, examples: Any) -> Any:
    for entry in fusing.fuse_module(module, fusing.ALL_DEVICES):
        assert "cutenorm failed" not in entry.reason, entry
    return torch._dynamo.lookup_backend(inner)(module, examples)


def compiled(backend: Any, model: Any) -> Any:
    torch.compiler.reset()
    return torch.compile(model, backend=backend)


def observe(function: Callable[..., Any], model: Any, pick: random.Random) -> Observation:
    like, shape = model.weight, (pick.choice([2, 2, 3, 1]), SIDE, SIDE, SIDE)
    generator, trains = torch.Generator().manual_seed(pick.randrange(2**30)), pick.random() < 0.7
    leaves = [torch.randn(shape, generator=generator).to(like).requires_grad_(pick.random() < 0.7) for _ in range(2)]
    inputs = [pick.choice(LAYOUTS)(each * 1) for each in leaves]
    inputs[1] = inputs[pick.random() < 0.9]
    with torch.set_grad_enabled(trains):
        results = function(*inputs)
    tensors = [*results, *inputs, model.scratch]
    seen = {
        "values": [each.detach().clone() for each in (*tensors, model.steps)],
        "strides": [
            [stride for size, stride in zip(each.shape, each.stride(), strict=True) if size > 1] for each in results
        ],
        "aliases": [[shares_memory(each, other) for other in tensors] for each in results],
        "needs for gradients": [each.requires_grad for each in results],
        "effects": (model.calls, list(model.log)),
    }
    trained, sources = (
        [each for each in group if each.requires_grad] for group in (results, [*leaves, *model.parameters()])
    )
    if trained and trains:
        incoming = [torch.randn(each.shape, generator=generator).to(each) for each in trained]
        seen["gradients"] = torch.autograd.grad(trained, sources, incoming, materialize_grads=True)
    return seen


def observations(seed: int, device: str, way: Way) -> Iterator[Observation]:
    pick = random.Random(-seed)
    function = way(model := new_model(seed, device, torch.float32))
    for _ in range(CALLS):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                seen = observe(function, model, pick)
        except Exception as error:
            seen = {"error": error}
        yield seen
        if "error" in seen:
            return
        pick.choice(CHANGES)(model)


def are_close(ours: Tensor, theirs: Tensor, scale: float, tolerance: float) -> bool:
    is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    return is_alike and bool((ours - theirs).norm() <= tolerance * max(theirs.norm(), scale))


def difference(ours: Observation, theirs: Observation, tolerance: float, ignored: tuple[str, ...] = ()) -> str | None:
    if "error" in theirs:
        return None  # The program is wrong, and we need not refuse all that torch does.
    if "error" in ours:
        return "".join(traceback.format_exception(ours["error"]))
    for name in (each for each in theirs if each not in ignored):
        if name in ("values", "gradients"):  # A gradient that should be zero holds the rounding errors of the others.
            scale = max(each.norm().item() for each in theirs[name]) if name == "gradients" else 0.0
            pairs = zip(ours[name], theirs[name], strict=True)
            if not all(are_close(own, other, max(scale, 1.0), tolerance) for own, other in pairs):
                return f"other {name}"
        elif ours[name] != theirs[name]:
            return f"other {name}: {ours[name]}, not {theirs[name]}"
    return None


def check(seed: int, device: str, inner: str) -> Counter[str]:
    """Raises AssertionError at the first difference. Returns how many calls of each way were compared."""
    source, counts = source_of(seed), Counter[str]()
    tolerance = 2**-6 if "bfloat16" in source else 2**-12
    eager = list(observations(seed, device, lambda model: model))
    # `fuse` and `patch` keep the layout of a channels-last GroupNorm, which torch does not on a GPU.
    layouts = ("strides", "aliases") if "groups" in source and device == "cuda" else ()
    backend = "cutenorm" if inner == "inductor" else partial(pass_then, inner)
    ways: dict[str, Way] = {"fuse": cutenorm.fuse, "patch": patched, "the pass": partial(compiled, backend)}
    for name, way in ways.items():
        for index, (ours, theirs) in enumerate(zip(observations(seed, device, way), eager, strict=False)):
            error = ours.get("error")
            if name == "fuse" and isinstance(error, cutenorm.FusionError):
                break
            if name != "the pass" and (SAVED_TENSOR_WRITTEN in str(error) or (layouts and "view size" in str(error))):
                break
            problem = difference(ours, theirs, tolerance, () if name == "the pass" else layouts)
            if problem and name == "the pass":
                plain = list(observations(seed, device, partial(compiled, inner)))[: index + 1][-1]
                if "error" in plain or not difference(ours, plain, tolerance):
                    break
            assert not problem, f"{name} differs in call {index} of program {seed}:\n{source}\n{problem}"
            counts[name] += "error" not in theirs
    return counts


def outcome(seed: int, device: str, inner: str) -> Counter[str] | str:
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    try:
        return check(seed, device, inner)
    except AssertionError as error:
        return str(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many programs")
    parser.add_argument("--first", type=int, default=1000, help="the first seed; the tests use those below 1000")
    parser.add_argument("--inner", choices=["aot_eager", "inductor"], default="aot_eager", help="what follows the pass")
    parser.add_argument("--workers", type=int, default=min(15, os.cpu_count() or 1))
    arguments = parser.parse_args()
    device, seeds = (
        "cuda" if torch.cuda.is_available() else "cpu",
        range(arguments.first, arguments.first + arguments.seeds),
    )
    failures, compared = 0, Counter[str]()
    with ProcessPoolExecutor(arguments.workers, get_context("spawn")) as pool:
        outcomes = pool.map(partial(outcome, device=device, inner=arguments.inner), seeds)
        for each in tqdm(outcomes, total=len(seeds), unit="program", mininterval=20):
            if isinstance(each, str):
                failures += 1
                tqdm.write(each)
            else:
                compared += each
    print(f"{failures} of {len(seeds)} programs differed on {device}. Calls compared: {dict(compared)}")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
