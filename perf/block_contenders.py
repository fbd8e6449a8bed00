"""How each library runs a block. As in contenders.py, each gives None for one that it lacks."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cutenorm

from .blocks import EPS, Block, group_norm, groups_in
from .own_spellings import own_spelling

Forward = Callable[[Any], Any]


def called(function: Callable[..., Any]) -> Forward:
    return lambda t: function(*t.values())


def ours(block: Block) -> Forward | None:
    if block.function is group_norm:
        return called(lambda x, w, b: cutenorm.group_norm(x, groups_in(x), w, b, EPS, activation="silu"))
    return called(cutenorm.fuse(block.function))


@cache
def compiled_function(function: Callable[..., Any], backend: str, tuned: bool = False) -> Callable[..., Any]:
    import torch._dynamo.config
    import torch._functorch.config

    torch._dynamo.config.recompile_limit = 256
    torch._functorch.config.donated_buffer = False  # the backward runs more than once
    options: Any = {"coordinate_descent_tuning": True} if tuned else None
    return torch.compile(function, dynamic=False, fullgraph=True, backend=backend, options=options)


def inductor(block: Block, tuned: bool, as_in_model: bool) -> Forward | None:
    function = own_spelling(block.norm, block.shape) if as_in_model else block.function
    return called(compiled_function(function, "inductor", tuned)) if function else None


def sglang(block: Block) -> Forward | None:
    """It has no backward. Its kernels for channels-last images take only some shapes."""
    from sglang.kernels.ops.diffusion.norm import group_norm_silu_twopass_triton as channels_last
    from sglang.kernels.ops.diffusion.norm.group_norm_silu_triton import triton_group_norm_silu

    @torch.no_grad()
    def in_groups(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        arguments = x, weight, bias, groups_in(x)
        fits = channels_last.can_use_group_norm_silu_4d(*arguments)
        return (channels_last.group_norm_silu_4d if fits else triton_group_norm_silu)(*arguments, EPS)

    return called(in_groups) if block.function is group_norm and not block.backward else None


def liger(block: Block) -> Forward | None:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction as AddRMSNorm
    from liger_kernel.ops.group_norm import LigerGroupNormFunction as GroupNorm

    def in_groups(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.silu(GroupNorm.apply(x, weight, bias, x.shape[1], groups_in(x), EPS))

    if block.norm == "add":
        return lambda t: AddRMSNorm.apply(*t.values(), EPS, 0.0, "llama", False)
    return called(in_groups) if block.function is group_norm else None


def cudnn(block: Block) -> Forward | None:
    """Its DSL kernels have no activation, so torch's follows."""
    from cudnn.norm import NormVariant, norm_bprop, norm_fprop

    class GroupNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            y, mean, rstd = norm_fprop(NormVariant.GROUP_NORM, x, weight, bias, eps=EPS, num_groups=groups_in(x))
            ctx.save_for_backward(x, weight, mean, rstd)
            return y

        @staticmethod
        def backward(ctx: Any, *incoming: Any) -> Any:
            groups = groups_in(incoming[0])
            return norm_bprop(NormVariant.GROUP_NORM, incoming[0], *ctx.saved_tensors, num_groups=groups)

    return called(lambda *tensors: F.silu(GroupNorm.apply(*tensors))) if block.function is group_norm else None


def quack(block: Block) -> Forward | None:
    from quack.rmsnorm import rmsnorm

    return {"add": lambda t: rmsnorm(t["x"], t["weight"], residual=t["residual"], eps=EPS, prenorm=True)}.get(
        block.norm
    )


def flashinfer(block: Block) -> Forward | None:
    from flashinfer import norm

    def add(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        norm.fused_add_rmsnorm(x, residual, weight, EPS)
        return x, residual

    return called(add) if block.op == "add" else None


INDUCTORS = {
    "compile" + spelling + tuning: partial(inductor, tuned=bool(tuning), as_in_model=bool(spelling))
    for spelling in ("", ", own")
    for tuning in ("", ", tuned")
}
BLOCK_CONTENDERS: dict[str, Callable[[Block], Forward | None]] = {
    "cutenorm": ours,
    "torch": lambda block: called(block.function),
    **INDUCTORS,
    "backend": lambda block: called(compiled_function(block.function, "cutenorm")),
    "QuACK": quack,
    "FlashInfer": flashinfer,
    "Liger": liger,
    "cuDNN": cudnn,
    "SGLang": sglang,
}
