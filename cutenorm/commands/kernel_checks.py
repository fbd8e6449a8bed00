"""One call of every kind of kernel, compared with the CPU implementation. The main job runs them on a new card."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..api.groups import group_norm
from ..api.norms import add_layernorm, layernorm, rmsnorm
from ..api.quantising import rmsnorm_quant
from ..api.rope import qk_norm_rope
from ..ops.transpose import transpose

MOST_DIFFERENCE = 2**-8  # It is half a step of bf16, although few elements differ at all.
MOST_OTHER_CODES = 2e-3  # Another order of summation moves this share of the codes across a tie.
New = Callable[..., Tensor]  # It makes a random tensor from its sizes.


def trained(norm: Callable[..., Any], *tensors: Tensor) -> list[Tensor]:
    outputs = norm(*(each.requires_grad_() for each in tensors))
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    return [*outputs, *torch.autograd.grad(outputs, tensors, [tensors[0].detach().flip(-1) for _ in outputs])]


def in_groups(count: int, x: Tensor, weight: Tensor) -> list[Tensor]:
    return trained(lambda x, weight: group_norm(x, count, weight, activation="silu"), x, weight)


CHECKS: dict[str, Callable[[New], Sequence[Tensor]]] = {
    "rows, with an add": lambda new: trained(add_layernorm, new(40, 1024), new(40, 1024), new(1024), new(1024)),
    "rows of odd width": lambda new: trained(rmsnorm, new(9, 1001), new(1001)),
    "very wide rows": lambda new: trained(rmsnorm, new(2, 2**16), new(2**16)),
    "rows along another axis": lambda new: trained(partial(layernorm, dim=1), new(2, 96, 64), new(96)),
    "Q and K with RoPE": lambda new: qk_norm_rope(new(6, 4, 64), new(6, 2, 64), new(64), new(64), *new(2, 6, 64)),
    "FP8 output": lambda new: rmsnorm_quant(new(8, 1024), new(1024), scale="token"),
    "FP4 output": lambda new: rmsnorm_quant(new(8, 1024), new(1024), scale="nvfp4"),
    "GroupNorm of few pixels": lambda new: in_groups(4, new(40, 32, 3, 3), new(32)),
    "GroupNorm of a small image": lambda new: in_groups(2, new(2, 80, 32, 32), new(80)),
    "GroupNorm of a large image": lambda new: in_groups(64, new(1, 131, 127, 128).movedim(-1, 1), new(128)),
    "transpose": lambda new: [transpose(new(160, 144))],
}


def results_of(name: str, device: str) -> Sequence[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return CHECKS[name](lambda *shape: torch.randn(shape, generator=generator).to(device, torch.bfloat16))


def is_near(actual: Tensor, wanted: Tensor) -> bool:
    if actual.element_size() == 1:
        return bool((actual.view(torch.uint8).cpu() != wanted.view(torch.uint8)).float().mean() <= MOST_OTHER_CODES)
    return bool((actual.cpu().double() - wanted.double()).norm() <= MOST_DIFFERENCE * wanted.double().norm())


def verdict(name: str, device: str) -> str:
    """Returns "ok", or what went wrong in one line."""
    try:
        pairs = zip(results_of(name, device), results_of(name, "cpu"), strict=True)
        return "ok" if all(is_near(*each) for each in pairs) else "WRONG"
    except Exception as error:  # The report should say how the other kernels fare.
        return f"FAILED with {type(error).__name__}: {' '.join(str(error).split())[:200]}"
