"""The module behind tests/data/every_op_0.1*.pt2. Never save those again: users' files look like them."""

import torch

import cutenorm
from cutenorm import flashinfer

ops = torch.ops.cutenorm
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


class EveryOp(torch.nn.Module):
    def forward(self, x, other, weight, bias):
        outputs = [
            ops.rmsnorm(x, weight, 1e-6, weight_offset=1.0, round_to=BF16),
            ops.layernorm(x, weight, bias, gate=other, gate_activation="sigmoid"),
            ops.layernorm(x.mT, weight, bias, dim=1),
            *ops.add_rmsnorm(x, other, weight, residual_dtype=BF16, gate=other, gate_first=True),
            *ops.add_layernorm(x, other, weight, bias, out_dtype=BF16),
            *ops.native_layer_norm(x, [128], weight, bias, 1e-5),
            ops.transpose(x),
            cutenorm.transpose(other),
            cutenorm.nn.functional.layer_norm(x.transpose(0, 1), (128,), weight, bias),
            *cutenorm.rmsnorm_quant(x, weight, scale="block"),
            *cutenorm.layernorm_quant(x, weight, bias, scale=0.05, dtype=torch.int8),
            *cutenorm.add_rmsnorm_quant(x, other, weight),
            cutenorm.rmsnorm_quant(x, scale=bias[0].abs())[0],
        ]
        normed, residual = x.clone(), other.clone()
        flashinfer.gemma_fused_add_rmsnorm(normed, residual, weight, enable_pdl=False)
        codes = torch.empty_like(x, dtype=E4M3)
        flashinfer.layernorm_quant(codes, x, weight, bias, 0.05)
        # What a compiled backward calls.
        _, _, mean, rstd, _ = ops._norm_forward(
            x, None, weight, bias, other, None, 1, 1e-5, 0.0, None, None, None, "silu", False, None, True, None, 1.0
        )
        dx, dresidual, dweight, dbias, dgate = ops._norm_backward(
            x, other, x, weight, bias, other, mean, rstd, 0, 0.0, None, "silu", False, x.dtype, BF16, *[x.dtype] * 3
        )
        frozen = ops._norm_backward(
            x, other, None, weight, None, None, None, rstd, 2, 1.0, BF16, "silu", False, x.dtype, None, None, BF16, None
        )
        return *outputs, normed, residual, codes, dx, dresidual, dweight, dbias, dgate, frozen[0], frozen[3]


def example_inputs(rows, device="cpu"):
    generator = torch.Generator().manual_seed(rows)
    shapes = [(2, rows, 128), (2, rows, 128), (128,), (128,)]
    return tuple((torch.randint(-999, 999, shape, generator=generator) / 512).to(device) for shape in shapes)
