"""The main job: the norms against float64, then their speed, or with no GPU what the compiled kernels use."""

import math
import re
from argparse import Namespace
from collections.abc import Callable
from dataclasses import astuple
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..api.groups import group_norm
from ..api.norms import layernorm, rmsnorm
from ..cubins.resources import HEADERS, resources
from ..planning.execution import recording
from ..specs.target import Target
from ..tables import table
from .accuracy import Reference, error_over_bound, expected_in_groups
from .info import versions
from .kernel_checks import CHECKS, verdict
from .timing import copy_time, device_time, input_sets

EPS, WIDTH, GROUPS = 1e-6, 4096, 32
TESTED_CARDS = re.compile(r"\bH[12]00\b")
Norm = Callable[..., Tensor]
# Ours, torch's, and the shapes that are timed. Images are channels-last.
NORMS: dict[str, tuple[Norm, Norm, list[tuple[int, ...]]]] = {
    "rmsnorm": (rmsnorm, partial(F.rms_norm, normalized_shape=(WIDTH,)), [(16, WIDTH), (1024, WIDTH), (16384, WIDTH)]),
    "layernorm": (
        layernorm,
        partial(F.layer_norm, normalized_shape=(WIDTH,)),
        [(16, WIDTH), (1024, WIDTH), (16384, WIDTH)],
    ),
    "group_norm": (
        partial(group_norm, num_groups=GROUPS),
        partial(F.group_norm, num_groups=GROUPS),
        [(2, 1280, 32, 32), (1, 128, 512, 512)],
    ),
}


def inputs(name: str, shape: tuple[int, ...], device: str) -> dict[str, Tensor]:
    new = partial(torch.randn, dtype=torch.bfloat16, device=device)
    parameters = {key: new(shape[1]) for key in ("weight", "bias")[: 1 + (name != "rmsnorm")]}
    return {"x": new(shape[0], *shape[2:], shape[1]).movedim(-1, 1), **parameters}


def forward_and_backward(name: str, tensors: dict[str, Tensor], dy: Tensor) -> dict[str, Tensor]:
    leaves = {key: tensor.detach().requires_grad_() for key, tensor in tensors.items()}
    y = NORMS[name][0](**leaves, eps=EPS)
    return {
        "y": y,
        **dict(zip((f"d{key}" for key in leaves), torch.autograd.grad(y, list(leaves.values()), dy), strict=True)),
    }


def worst_error(name: str, device: str) -> float:
    tensors = inputs(name, (2, 320, 32, 32) if name == "group_norm" else (256, WIDTH), device)
    dy, reference = torch.randn_like(tensors["x"]), Reference(name != "rmsnorm", EPS)
    given = tensors | {"dy": dy}
    expected = expected_in_groups(given, GROUPS, reference) if name == "group_norm" else reference.expected(given)
    return max(
        error_over_bound(result, expected[key]) for key, result in forward_and_backward(name, tensors, dy).items()
    )


def speed_table() -> str:
    lines = []
    for name, (ours, theirs, shapes) in NORMS.items():
        for shape in shapes:
            moved = 4 * math.prod(shape)
            sets = [inputs(name, shape, "cuda") for _ in range(input_sets(moved))]
            calls = [(tensors.pop("x"), tensors) for tensors in sets]
            times = [device_time([partial(norm, x, **rest, eps=EPS) for x, rest in calls]) for norm in (ours, theirs)]
            lines.append([name, " x ".join(map(str, shape)), *(f"{time:.1f}" for time in (*times, copy_time(moved)))])
    return table(["Forward", "bf16", "cutenorm, us", "torch, us", "Copy, us"], lines)


def kernel_table() -> str:
    lines = []
    for name, (_, _, shapes) in NORMS.items():
        tensors = inputs(name, shapes[0 if name == "group_norm" else -1], "meta")
        with recording(Target.named("sm_90")) as recorder:
            forward_and_backward(name, tensors, tensors["x"])
        kinds = zip(("forward", "backward", "finish"), recorder.fastest, strict=True)
        lines += [[f"{name} {kind}", *astuple(resources(variant))] for kind, variant in kinds]
    return table(["sm_90, bf16", *HEADERS], lines)


def accuracy_verdict(name: str, device: str) -> str:
    error = worst_error(name, device)
    return "ok" if error <= 1 else f"WRONG, with {error:.3g} times the allowed error"


def report_new_card(card: str) -> None:
    """Checks every kind of kernel, and prints what a bug report needs. It ends the program if a check fails."""
    print(f"cutenorm has never been run on this {card}, so every kind of kernel is checked first.\n", flush=True)
    verdicts = {name: verdict(name, "cuda") for name in CHECKS}
    print(*versions(), *(f"  {name}: {text}" for name, text in verdicts.items()), sep="\n")
    if set(verdicts.values()) != {"ok"}:
        raise SystemExit("\nSome kernels do not work on this card. Please paste the lines above into a bug report.")
    print("\nAll are ok. The kernels are tuned for the H100 and H200, so they may be slower here.\n")


def run(arguments: Namespace) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and not TESTED_CARDS.search(card := torch.cuda.get_device_name()):
        report_new_card(card)
    verdicts = {name: accuracy_verdict(name, device) for name in NORMS}
    works = set(verdicts.values()) == {"ok"}
    where = f"this {torch.cuda.get_device_name()}" if device == "cuda" else "the CPU"
    if works:
        print(f"cutenorm works on {where}: the norms and their gradients are as accurate as promised.")
    else:
        print(f"cutenorm gives WRONG results on {where}. Please paste these lines into a bug report.")
        print(*versions(), sep="\n")
    print(*(f"  {name} against float64: {text}" for name, text in verdicts.items()), sep="\n")
    if not works:
        raise SystemExit(1)
    if device == "cuda":
        print("\nMicroseconds for one call; lower is better. A copy of the same bytes is the limit.\n", flush=True)
        print(speed_table())
    else:
        print("\nNo CUDA GPU was found, so the kernels are compiled but not run. This is what they use:\n", flush=True)
        print(kernel_table())
