"""How each library is called. A contender maps a case and its tensors to the outputs, or to None if it lacks the op."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cutenorm
from cutenorm.planning.execution import recording
from cutenorm.specs.target import Target
from cutenorm.specs.tiling import Variant

from . import plain_quantisers
from .block_contenders import BLOCK_CONTENDERS, compiled_function
from .blocks import TABLES, Block
from .cases import EPS, QUANTISERS, Case

Tensors = Mapping[str, Tensor]
Forward = Callable[[Tensors], Any]
INCOMING = ("dy", "dsum")
FP8 = torch.float8_e4m3fn


def ours(case: Case) -> Forward | None:
    if case.op in QUANTISERS:
        return lambda t: cutenorm.rmsnorm_quant(t["x"], t["weight"], EPS, **QUANTISERS[case.op][0])
    return {
        "rms": lambda t: cutenorm.rmsnorm(t["x"], t["weight"], EPS),
        "head": lambda t: cutenorm.rmsnorm(t["x"], t["weight"], EPS),
        "gated": lambda t: cutenorm.rmsnorm(t["x"], t["weight"], EPS, gate=t["gate"]),
        "add": lambda t: cutenorm.add_rmsnorm(t["x"], t["residual"], t["weight"], EPS),
        "fp8": lambda t: cutenorm.rmsnorm_quant(t["x"], t["weight"], EPS, scale=t["scale"])[0],
        "ln": lambda t: cutenorm.layernorm(t["x"], t["weight"], t["bias"], EPS),
        "adaln": lambda t: cutenorm.layernorm(t["x"], t["weight"], t["bias"], EPS, weight_offset=1.0),
        "channels": lambda t: cutenorm.layernorm(t["x"], t["weight"], t["bias"], EPS, dim=1),
        "transpose": lambda t: cutenorm.transpose(t["x"]),
    }[case.norm]


def eager(case: Case) -> Forward | None:
    shape = (case.width,)
    return {
        "rms": lambda t: F.rms_norm(t["x"], shape, t["weight"], EPS),
        "head": lambda t: F.rms_norm(t["x"], shape, None, EPS) * t["weight"],
        "gated": lambda t: F.rms_norm(t["x"], shape, t["weight"], EPS) * F.silu(t["gate"]),
        "add": lambda t: (F.rms_norm(total := t["x"] + t["residual"], shape, t["weight"], EPS), total),
        "ln": lambda t: F.layer_norm(t["x"], shape, t["weight"], t["bias"], EPS),
        "adaln": lambda t: torch.addcmul(t["bias"], F.layer_norm(t["x"], shape, None, None, EPS), 1 + t["weight"]),
        "channels": lambda t: F.layer_norm(t["x"].mT, shape, t["weight"], t["bias"], EPS).mT,
        "transpose": lambda t: t["x"].t().contiguous(),
    }.get(case.norm)


def formula(norm: str, center: bool, t: Tensors) -> Any:
    if norm == "transpose":
        return t["x"].t().contiguous()
    axis, x = 1 if norm == "channels" else -1, t["x"] + t["residual"] if norm == "add" else t["x"]
    parameters = {name: t[name][:, None] if norm == "channels" else t[name] for name in ("weight", "bias") if name in t}
    u = x.float() - x.float().mean(axis, keepdim=True) if center else x.float()
    weight = 1 + parameters["weight"].float() if norm == "adaln" else parameters["weight"].float()
    y = u * torch.rsqrt(u.square().mean(axis, keepdim=True) + EPS) * weight
    y = y + parameters["bias"].float() if center else y
    y = y * F.silu(t["gate"].float()) if norm == "gated" else y
    if norm == "fp8":
        return (y / t["scale"]).clamp(-448, 448).to(FP8)
    return (y.to(x.dtype), x) if norm == "add" else y.to(x.dtype)


def quantiser(case: Case, tuned: bool) -> Forward | None:
    if case.op not in QUANTISERS:
        return None
    function = compiled_function(plain_quantisers.rmsnorm_quant, "inductor", tuned)
    return lambda t: function(t["x"], t["weight"], **QUANTISERS[case.op][0])


def compiled(case: Case) -> Forward | None:
    if case.op in QUANTISERS:
        return quantiser(case, tuned=False)
    return partial(compiled_function(formula, "inductor"), case.norm, case.center)


def quack(case: Case) -> Forward | None:
    from quack.rmsnorm import layernorm_bwd, layernorm_fwd, rmsnorm

    class LayerNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            y, rstd, mean = layernorm_fwd(x, weight, bias, EPS, return_rstd=True, return_mean=True)
            ctx.save_for_backward(x, weight, rstd, mean)
            return y

        @staticmethod
        def backward(ctx: Any, *incoming: Any) -> Any:
            x, weight, rstd, mean = ctx.saved_tensors
            return layernorm_bwd(x, weight, incoming[0], rstd, mean, has_bias=True)

    layernorm = LayerNorm.apply if case.backward else partial(layernorm_fwd, eps=EPS)
    return {
        "rms": lambda t: rmsnorm(t["x"], t["weight"], eps=EPS),
        "head": lambda t: rmsnorm(t["x"], t["weight"], eps=EPS),
        "add": lambda t: rmsnorm(t["x"], t["weight"], residual=t["residual"], eps=EPS, prenorm=True),
        "ln": lambda t: layernorm(t["x"], t["weight"], t["bias"]),
    }.get(case.norm)


def flashinfer(case: Case) -> Forward | None:
    from flashinfer import norm

    def add(t: Tensors) -> tuple[Tensor, Tensor]:
        norm.fused_add_rmsnorm(t["x"], t["residual"], t["weight"], EPS)
        return t["x"], t["residual"]

    def fp8(t: Tensors) -> Tensor:
        out = torch.empty_like(t["x"], dtype=FP8)
        norm.rmsnorm_quant(out, t["x"], t["weight"], t["scale"], EPS)
        return out

    return {
        "rms": lambda t: norm.rmsnorm(t["x"], t["weight"], EPS),
        "ln": lambda t: norm.layernorm(t["x"], t["weight"], t["bias"], EPS),
        "add": add,
        "fp8": fp8,
    }.get(case.op)


def liger(case: Case) -> Forward | None:
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction as AddRMSNorm
    from liger_kernel.ops.layer_norm import LigerLayerNormFunction as LayerNorm
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction as RMSNorm

    return {
        "rms": lambda t: RMSNorm.apply(t["x"], t["weight"], EPS, 0.0, "llama", False, None),
        "add": lambda t: AddRMSNorm.apply(t["x"], t["residual"], t["weight"], EPS, 0.0, "llama", False),
        "ln": lambda t: LayerNorm.apply(t["x"], t["weight"], t["bias"], EPS),
    }.get(case.norm)


def liger_cute(case: Case) -> Forward | None:
    from liger_kernel.ops.cutedsl.ops.rms_norm import LigerRMSNormFunction as RMSNorm

    return {"rms": lambda t: RMSNorm.apply(t["x"], t["weight"], EPS, 0.0, "llama", False, None)}.get(case.norm)


def cudnn(case: Case) -> Forward | None:
    from cudnn.ops.norm import layer_norm, rms_norm

    return {
        "rms": lambda t: rms_norm(t["x"], t["weight"], eps=EPS),
        "ln": lambda t: layer_norm(t["x"], (case.width,), t["weight"], t["bias"], EPS),
    }.get(case.norm)


OURS = "cutenorm"
CONTENDERS: dict[str, Callable[[Case], Forward | None]] = {
    OURS: ours, "torch": eager, "compile": compiled, "compile, tuned": partial(quantiser, tuned=True),
    "QuACK": quack, "FlashInfer": flashinfer, "Liger": liger, "Liger CuTe": liger_cute, "cuDNN": cudnn,
}  # fmt: skip
BACKEND = "backend"  # ours too: a block in plain torch, under torch.compile(backend="cutenorm")
NAMES = list(dict.fromkeys([OURS, BACKEND, *BLOCK_CONTENDERS, *CONTENDERS]))
PACKAGES = [
    "torch",
    "nvidia-cutlass-dsl",
    "quack-kernels",
    "flashinfer-python",
    "liger-kernel",
    "nvidia-cudnn-frontend",
    "sglang",
    "transformers",
    "diffusers",
    "timm",
]


def forward_of(name: str, case: Case | Block) -> Forward | None:
    if isinstance(case, Block):
        return BLOCK_CONTENDERS[name](case) if name in BLOCK_CONTENDERS else None
    return CONTENDERS[name](case) if name in CONTENDERS else None


def prepared(name: str, case: Case | Block, forward: Forward, tensors: Tensors) -> Callable[[], Any]:
    """The call to time. For a backward case, the forward runs now, on the current stream."""
    if name in ("torch", "cuDNN") and case.norm == "ln":  # they take no fp32 parameters beside a 16-bit x
        tensors = {key: tensor.to(tensors["x"].dtype) for key, tensor in tensors.items()}
    if not case.backward:
        return partial(forward, tensors)
    inputs = {
        key: each.detach().requires_grad_(key not in TABLES) for key, each in tensors.items() if key not in INCOMING
    }
    leaves, incoming = (
        [each for each in inputs.values() if each.requires_grad],
        [tensors[key] for key in INCOMING if key in tensors],
    )
    return partial(torch.autograd.grad, forward(inputs), leaves, incoming, retain_graph=True)


def call_of(case: Case | Block, device: str) -> Callable[[], Any]:
    forward = forward_of(OURS, case)
    assert forward is not None
    return prepared(OURS, case, forward, case.inputs(device))


def variants_of(case: Case | Block, target: Target) -> list[Variant]:
    """Our kernels for the case: the forward, then those of the backward pass."""
    with recording(target) as recorder:
        call_of(case, "meta")()
    return list(recorder.fastest)


def main_variants(case: Case | Block, target: Target) -> list[Variant]:
    """Those that the case times, without the small ones that merge partial sums."""
    timed = call_of(case, "meta")
    with recording(target) as recorder:
        timed()
    return [variant for variant in recorder.fastest if variant.spec.kernel not in ("finish", "shorten")]
