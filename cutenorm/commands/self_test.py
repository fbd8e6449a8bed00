"""The main job: both norms against float64, then their speed, or with no GPU what the compiled kernels use."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import astuple
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..accuracy import Reference, error_over_bound
from ..named_functions import layernorm, rmsnorm
from ..runtime.execution import recording
from ..runtime.resources import HEADERS, resources
from ..spec import Target
from ..tables import table
from ..timing import copy_time, device_time, input_sets

EPS, WIDTH = 1e-6, 4096
Norm = Callable[..., Tensor]
NORMS: dict[str, tuple[Norm, Norm]] = {"rmsnorm": (rmsnorm, F.rms_norm), "layernorm": (layernorm, F.layer_norm)}


def inputs(name: str, rows: int, device: str) -> dict[str, Tensor]:
    shapes = {"x": (rows, WIDTH), "weight": (WIDTH,)} | ({"bias": (WIDTH,)} if name == "layernorm" else {})
    return {key: torch.randn(shape, dtype=torch.bfloat16, device=device) for key, shape in shapes.items()}


def forward_and_backward(name: str, tensors: dict[str, Tensor], dy: Tensor) -> dict[str, Tensor]:
    leaves = {key: tensor.detach().requires_grad_() for key, tensor in tensors.items()}
    y = NORMS[name][0](**leaves, eps=EPS)
    return {
        "y": y,
        **dict(zip((f"d{key}" for key in leaves), torch.autograd.grad(y, list(leaves.values()), dy), strict=True)),
    }


def worst_error(name: str, device: str) -> float:
    tensors = inputs(name, 256, device)
    dy = torch.randn_like(tensors["x"])
    expected = Reference(name == "layernorm", EPS).expected(tensors | {"dy": dy})
    return max(
        error_over_bound(result, expected[key]) for key, result in forward_and_backward(name, tensors, dy).items()
    )


def speed_table() -> str:
    lines = []
    for name, (ours, theirs) in NORMS.items():
        for rows in (16, 1024, 16384):
            moved = 4 * rows * WIDTH
            sets = [list(inputs(name, rows, "cuda").values()) for _ in range(input_sets(moved))]
            our_time = device_time([partial(ours, *tensors, eps=EPS) for tensors in sets])
            torch_time = device_time([partial(theirs, x, (WIDTH,), *parameters, eps=EPS) for x, *parameters in sets])
            lines.append(
                [name, f"{rows} x {WIDTH}", *(f"{time:.1f}" for time in (our_time, torch_time, copy_time(moved)))]
            )
    return table(["Forward", "bf16", "cutenorm, us", "torch, us", "Copy, us"], lines)


def kernel_table() -> str:
    lines = []
    for name in NORMS:
        tensors = inputs(name, 16384, "meta")
        with recording(Target.named("sm_90")) as recorder:
            forward_and_backward(name, tensors, tensors["x"])
        lines += [[f"{name} {variant.spec.kernel}", *astuple(resources(variant))] for variant in recorder.fastest]
    return table([f"sm_90, bf16, width {WIDTH}", *HEADERS], lines)


def run(arguments: Namespace) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    errors = {name: worst_error(name, device) for name in NORMS}
    works, where = max(errors.values()) <= 1, f"this {torch.cuda.get_device_name()}" if device == "cuda" else "the CPU"
    if works:
        print(f"cutenorm works on {where}: both norms and their gradients are as accurate as promised.")
    else:
        print(
            f"cutenorm gives WRONG results on {where}. Please report it, with the output of `python -m cutenorm info`."
        )
    for name, error in errors.items():
        print(f"  {name} against float64: {'ok' if error <= 1 else 'WRONG'}, {error:.0%} of the allowed error")
    if not works:
        raise SystemExit(1)
    if device == "cuda":
        print(
            "\nMicroseconds for one call; lower is better. A plain copy of the same bytes is the limit.\n", flush=True
        )
        print(speed_table())
    else:
        print(
            "\nNo CUDA GPU was found, so the GPU kernels are compiled but not run. This is what they use:\n", flush=True
        )
        print(kernel_table())
