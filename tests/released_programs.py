"""What is behind the programs and pickles in tests/data. Never save those again: users' files look like them."""

import json
from types import ModuleType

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


class NewerOps(torch.nn.Module):
    """The ops and arguments that 0.2 added."""

    def forward(self, x, other, weight, bias):
        heads, table = x.unflatten(-1, (4, 32)), other[0, :, :16]
        q, k = heads.clone(), heads[:, :, :2].clone()
        ops.qk_norm_rope_(q, k, weight[:32], None, table, table, interleaved=True, center=True)
        normed, residual = x.clone(), other.clone()
        flashinfer.fused_add_rmsnorm(normed, residual, weight)
        ops._norm_into(None, normed, None, weight, bias, None, None, None, 1, 1e-5, 0.0, None, 1.0, None)
        return (
            ops.group_norm(x.mT, 4, weight, bias, activation="silu", pre_bias=other[:, 0]),
            *ops.qk_norm_rope(heads, heads[:, :, :2], weight[:32], bias[:32], table, table),
            *ops.add_layernorm(x, other, weight, bias, activation="gelu", x_scale=bias),
            *ops._call([x, weight], -1, formula_text([["rms", "x", 0.5], ["multiply", "%0", "weight"]]), []),
            *cutenorm.quantise(x, scale="mxfp8", swizzled=True),
            *ops._norm(
                x, other, weight, bias, None, None, 1, 1e-5, 0.0, None, None, None, "silu", False, None, True, None, 1.0
            )[:4],
            *(q, k, normed, residual),
        )


def formula_text(steps, operands=(("x", "element", "float32"), ("weight", "column", "float32"))):
    output = {"name": "y", "node": f"%{len(steps) - 1}", "dtype": "float32", "extent": "element"}
    parts = {"version": 1, "operands": operands, "numbers": [], "steps": steps, "outputs": [output], "gradient": False}
    return json.dumps(parts)


PAIRING = [32.0, 0.0, 16.0, 0.0]
# The inputs of each step of 0.2's table. %0 is positive, %1 a row of a table, and %2 a power of two.
STEP_INPUTS = {
    **dict.fromkeys(["negate", "detach", "exp", "erf", "sigmoid", "tanh", "silu", "relu", "gelu", "gelu_tanh"], ["x"]),
    **dict.fromkeys(["sum", "squares", "centre", "deviations", "mean", "length", "peak", "e4m3_scale"], ["x"]),
    **dict.fromkeys(["block_peak", "block_peak_16", "block_peak_32", "block_peak_64"], ["x"]),
    **dict.fromkeys(["add", "subtract", "multiply", "if_positive", "at_least"], ["x", "weight"]),
    **dict.fromkeys(["divide", "quantise", "quantise_exactly"], ["x", "%0"]),
    **dict.fromkeys(["rms", "layer", "rms_rstd", "layer_rstd"], ["x", 0.5]),
    **dict.fromkeys(["sqrt", "rsqrt"], ["%0"]),
    "fma": ["x", "weight", "%0"],
    "round": ["x", "bfloat16"],
    "per_column": [],
    "dropout": ["x", "key", "key", 20000.0],
    "rotate": ["x", *PAIRING],
    "if_rotated": ["x", "weight", *PAIRING],
    "angles": ["%1", 128.0, 16.0, *PAIRING],
    "quantise_by_power_of_two": ["x", "%2"],
}


class EveryStep(torch.nn.Module):
    def forward(self, x, other, weight, bias):
        key = (other[..., :1].abs() * 2**20).floor() / 2**24
        index = (other[..., :1] * 3).long()
        kinds = [("x", "element"), ("weight", "column"), ("key", "row"), ("table", "table")]
        operands = [*((*each, "float32") for each in kinds), ("index", "index", "int64")]
        shared = [["fma", "weight", "weight", 1.0], ["look_up", "table", "index"], ["power_of_two_scale", "%0", 6.0]]
        texts = [
            formula_text([*shared, [step, *inputs], ["add", "%3", "x"]], operands)
            for step, inputs in STEP_INPUTS.items()
        ]
        return [ops._evaluate([x, weight, key, bias.view(8, 16), index], -1, text, [])[0][0, :2] for text in texts]


def public_objects(module=cutenorm):
    """Every public function and class, by its public name."""
    found = {}
    for name in module.__all__:
        value = getattr(module, name)
        found |= public_objects(value) if isinstance(value, ModuleType) else {f"{module.__name__}.{name}": value}
    return found


def model_to_pickle():
    """Patched modules and drop-ins, which also hold every public object and a report."""
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.LayerNorm(8), nn.RMSNorm(8, 1e-6), cutenorm.nn.LayerNorm(8), cutenorm.nn.RMSNorm(8, 1e-6))
    model.report, model.held = cutenorm.patch(model), public_objects()
    if hasattr(cutenorm.nn, "GroupNorm"):
        model.extend([nn.GroupNorm(2, 4), cutenorm.nn.GroupNorm(2, 4)])
        cutenorm.patch(model[4], keep_16_bit=True)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    model.x = torch.randn(3, 4, 8)
    model.y = model(model.x).detach()
    return model
