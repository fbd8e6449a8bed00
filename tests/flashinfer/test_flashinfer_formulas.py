"""FlashInfer's gated, FP4, diffusion and video norms, against their formulas in float64."""

import importlib
import inspect
import itertools
import json
import math

import pytest
import torch
import torch.nn.functional as F

from cutenorm import flashinfer
from cutenorm.commands.accuracy import Expected, step

from ..block_formats import E4M3, E8M0, FP4, assert_block_scaled, unswizzled
from ..helpers import BF16, FP32, ROOT, assert_same_bits, assert_within_contract, randn

SIGNATURES = json.loads((ROOT / "tests/data/flashinfer_0.7.8.json").read_text())


def rms(x, eps=1e-6):
    return F.rms_norm(x.double(), x.shape[-1:], eps=eps)


def margin(value):
    """A few roundings of fp32, on the largest term of a row."""
    return 2**-20 * value.abs().amax(-1, keepdim=True).expand_as(value)


def assert_rounded(actual, value, extra=0.0):
    assert_within_contract(actual, Expected(value, margin(value) + extra))


def test_every_norm_of_flashinfer_is_there():
    assert sorted(flashinfer.__all__) == sorted(SIGNATURES) == sorted(flashinfer.norm.__all__)


@pytest.mark.parametrize("name", [name for name in SIGNATURES if not name.startswith("layernorm")])  # see `gemma`
def test_signature(name):
    parameters = inspect.signature(getattr(flashinfer, name)).parameters.values()
    plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(plain) == SIGNATURES[name]


@pytest.mark.parametrize("shape", [(9, 4, 64), (5, 111)], ids=str)
def test_sigmoid_gate(device, shape):
    x, gate = randn(2, *shape, device=device).movedim(0, 1).contiguous().unbind(1)
    wanted = rms(x, 1e-5) * gate.double().sigmoid()
    assert flashinfer.rmsnorm_sigmoid_gate(x, gate) is None
    assert_rounded(x, wanted)


def gated_tensors(width, device):
    branch, weight, next_weight = randn(5, width, device=device), *randn(2, width, device=device)
    residual, alpha, beta = randn(5, width, device=device, dtype=FP32), *randn(2, width, device=device, dtype=FP32)
    return branch, residual, weight, alpha, beta, next_weight


@pytest.mark.parametrize(("width", "weighted"), [(8192, True), (1001, False)])
def test_gated_residual(device, width, weighted):
    branch, residual, weight, alpha, beta, _ = gated_tensors(width, device)
    weight = weight if weighted else None
    wanted = alpha.double() * residual + beta * rms(branch * (weight.double() + 1) if weighted else branch, 1e-2)
    result = flashinfer.gated_residual_rmsnorm(branch, residual, weight, alpha, beta, 1e-2, 1.0)
    assert result.dtype == FP32
    assert_rounded(result, wanted)
    assert flashinfer.gated_residual_rmsnorm(branch, residual, weight, alpha, beta, 1e-2, 1.0, residual) is residual
    assert torch.equal(residual, result)


@pytest.mark.parametrize(("width", "weighted"), [(8192, True), (1001, False)])
def test_gated_residual_and_the_next_norm(device, width, weighted):
    branch, residual, weight, alpha, beta, next_weight = gated_tensors(width, device)
    alpha, options = (alpha, {"post_weight": weight, "post_gain_center": 0.5}) if weighted else (0.75, {})
    total = alpha * residual.double() + beta * rms(branch * (weight.double() + 0.5) if weighted else branch, 1e-2)
    arguments = (branch, residual, next_weight, alpha, beta, 1e-2, 1e-1, 1.0)
    results = flashinfer.gated_residual_next_rmsnorm(*arguments, **options)
    assert [each.dtype for each in results] == [FP32, BF16]
    assert_rounded(results[0], total)
    assert_rounded(results[1], rms(total, 1e-1) * (next_weight.double() + 1))
    in_place = flashinfer.gated_residual_next_rmsnorm(*arguments, residual_out=residual, **options)
    assert in_place[0] is residual
    assert_same_bits(in_place, results)


def test_the_questions_about_support(device):
    branch, residual, weight, alpha, beta, _ = gated_tensors(100, device)
    assert flashinfer.supports_rmsnorm_sigmoid_gate(BF16, 96, device)
    assert not flashinfer.supports_rmsnorm_sigmoid_gate(torch.int8, 64, device)
    for supports in (flashinfer.supports_gated_residual_rmsnorm, flashinfer.supports_gated_residual_next_rmsnorm):
        assert supports(branch, residual, weight, alpha, beta)
        assert not supports(branch, residual[:2], weight, alpha, beta)
        assert not supports(branch, residual, weight, "1", beta)
        assert not supports(branch, residual, weight.to("meta"), alpha, beta)


@pytest.mark.parametrize("width", [160, 1024])
def test_silu(device, width):
    x, weight = randn(70, width, device=device), randn(width, device=device)
    wanted = F.silu(rms(x) * weight)
    assert_rounded(flashinfer.fused_rmsnorm_silu(x, weight), wanted)
    assert_rounded(flashinfer.fused_rmsnorm_silu(x, weight, out=torch.empty_like(x, dtype=E4M3)), wanted)
    out = x.new_empty((70, width // 2), dtype=FP4)
    codes, scales = flashinfer.fused_rmsnorm_silu(x, weight, out=out)
    assert codes is out and (scales.shape, scales.dtype) == ((70, width // 16), E4M3)
    assert_block_scaled(codes, scales, wanted, margin(wanted))


@pytest.mark.parametrize(("block", "scale_format"), [(16, None), (32, None), (32, "e4m3")])
def test_fp4(device, block, scale_format):
    x, weight, global_scale = randn(2, 67, 96, device=device), randn(96, device=device), torch.tensor([37.0]).to(device)
    options = {"global_scale": global_scale, "block_size": block, "scale_format": scale_format}
    codes, scales = flashinfer.rmsnorm_fp4quant(x, weight, **options)
    is_mx, wanted = block == 32 and not scale_format, rms(x) * weight
    assert (codes.shape, codes.dtype) == ((2, 67, 48), FP4)
    assert (scales.shape, scales.dtype) == ((2, 67, 96 // block), torch.uint8 if is_mx else E4M3)
    assert_block_scaled(codes, scales.view(E8M0 if is_mx else E4M3), wanted, margin(wanted), 1.0 if is_mx else 37.0)

    given = x.new_empty((134, 48), dtype=torch.uint8), x.new_ones((256, 8 * 16 // block), dtype=torch.uint8)
    returned = flashinfer.rmsnorm_fp4quant(x, weight, *given, is_sf_swizzled_layout=True, **options)
    assert all(own is other for own, other in zip(given, returned, strict=True))
    tiled = unswizzled(given[1].view(-1), 134, 96 // block)
    assert_same_bits([given[0].view(FP4), tiled.view(scales.dtype)], [codes.flatten(0, 1), scales.flatten(0, 1)])


def test_add_and_fp4_in_both_layouts(device):
    x, residual, y = randn(3, 9, 4096, device=device)
    weight, total, other = randn(4096, device=device), x.double() + residual, residual.clone()
    codes, tiled, scales = flashinfer.add_rmsnorm_fp4quant(x, residual, weight, output_both_sf_layouts=True, y_out=y)
    wanted = rms(total) * weight
    assert_rounded(residual, total)
    assert_rounded(y, wanted)
    assert_block_scaled(codes, scales, wanted, margin(wanted))
    assert_same_bits([unswizzled(tiled, 9, 256)], [scales])
    assert_same_bits([*flashinfer.add_rmsnorm_fp4quant(x, other, weight), other], [codes, scales, residual])


def dit_call(kind, width, device):
    """The function, its arguments, and h and y."""
    x, residual = randn(2, 2, 5, width, device=device)
    gate, scale, shift = randn(2, 5, 6, width, device=device).unbind(2)[:3]
    first, second, third = randn(3, width, device=device, dtype=FP32)
    if kind == "gamma_beta":
        total = residual + x * (gate.double() + first) * 0.5
        given = {"gate": gate.flatten(0, 1), "gate_bias": first[None], "gamma": second, "beta": third}
        given |= {"residual": residual, "input_global_scaling_factor": torch.tensor([0.5], device=device)}
        weight, bias = second, third
    elif kind == "scale_shift":
        total, weight, bias = residual + x * gate.double(), 1 + scale.double() + second, shift.double() + third
        given = {"residual": residual, "gate": gate, "scale": scale, "shift": shift}
        given |= {"scale_bias": second, "shift_bias": third}
    else:
        total, weight, bias = x.double() + residual * (kind == "residual"), 1 + scale.double(), shift
        given = {"residual": residual if kind == "residual" else None, "scale": scale, "shift": shift}
    name = f"gate_residual_layernorm_{kind}" if "gate" in given else "residual_layernorm_scale_shift"
    y = F.layer_norm(total, (width,), eps=1e-6) * weight + bias
    return getattr(flashinfer, f"fused_dit_{name}"), {"input": x, **given}, total, y


@pytest.mark.parametrize("kind", ["gamma_beta", "scale_shift", "residual", "no residual"])
@pytest.mark.parametrize("width", [3072, 100])
def test_dit(device, kind, width):
    function, arguments, total, y = dit_call(kind, width, device)
    results = function(**arguments)
    assert_rounded(results[0], total)
    assert_rounded(results[1], y)
    assert_same_bits(function(**arguments, norm_out=arguments["input"]), results)


@pytest.mark.parametrize("kind", ["gamma_beta", "scale_shift", "residual"])
@pytest.mark.parametrize(("flag", "block", "width"), [("use_nvfp4", 16, 3072), ("use_mxfp8", 32, 160)])
def test_dit_codes(device, kind, flag, block, width):
    function, arguments, total, y = dit_call(kind, width, device)
    arguments |= {flag: True, "global_scaling_factor": torch.tensor([8.0], device=device)}
    tiled = torch.ones(2, 1, math.ceil(width / block / 4), 32, 4, 4, dtype=torch.uint8, device=device)
    stored, words = function(**arguments, sf_out=tiled)
    codes, scale_dtype, global_scale = (FP4, E4M3, 8.0) if block == 16 else (E4M3, E8M0, 1.0)
    assert (words.dtype, words.shape) == (torch.int32, (2, 5, width * block // 128))
    assert_rounded(stored, total)
    low, high = ((y + side * margin(y)).to(BF16).double() for side in (-1, 1))
    scales = unswizzled(tiled.flatten(1), 5, width // block).view(scale_dtype)
    assert_block_scaled(words.view(codes), scales, (low + high) / 2, (high - low) / 2, global_scale)
    assert torch.equal(function(**arguments)[1], words)
    assert torch.equal(function(**arguments, norm_out=torch.empty_like(words), sf_out=tiled)[1], words)


GRID = {"ppf": 2, "pph": 3, "ppw": 4, "num_heads_q": 4, "num_heads_k": 2, "num_heads_v": 3, "head_dim": 128}
GRID |= {"num_frame_channels": 44, "num_height_channels": 42, "num_width_channels": 42}


def turns(yarn):
    """A complex number for each token and pair."""

    def frequency(pair, channels):
        ramp = min(max((pair - 3) / (12 - 3), 0), 1) if yarn else 0
        return 10000 ** (-2 * pair / channels) * (ramp / 4 + 1 - ramp)

    angles = [
        [
            at * frequency(pair, count)
            for at, count in zip(place, (44, 42, 42), strict=True)
            for pair in range(count // 2)
        ]
        for place in itertools.product(range(2), range(3), range(4))
    ]
    return (torch.tensor(angles, dtype=torch.float64)[:, None] * 1j).exp() * (1.25 if yarn else 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"interleave": False, "factor": 4.0, "low": 3.0, "high": 12.0, "attention_factor": 1.25},
        {"is_qk_norm": False},
        {"output_fp8": True, "output_quant_scale": 3.0, "v_quant_scale": 0.5},
    ],
    ids=["plain", "halves and YaRN", "no norm", "fp8"],
)
def test_grid_rope(device, options):
    qkv, weights = randn(2, 24, 9 * 128, device=device), [randn(heads * 128, device=device) for heads in (4, 2)]
    results, rows = flashinfer.fused_qk_rmsnorm_rope(qkv, *weights, **GRID, **options), qkv.split([512, 256, 384], -1)
    for result, x, weight in zip(results, rows, weights, strict=False):
        n = (rms(x) * weight if options.get("is_qk_norm", True) else x.double()).unflatten(-1, (-1, 128))
        n, doubt = (n, 0 * n) if "output_fp8" in options else rounded_with_doubt(n)
        axis, shape = (-1, (64, 2)) if options.get("interleave", True) else (-2, (2, 64))
        y = torch.complex(*n.unflatten(-1, shape).unbind(axis)) * turns("factor" in options).to(device)
        wanted = torch.stack([y.real, y.imag], axis).flatten(-2) * options.get("output_quant_scale", 1)
        doubt = doubt.unflatten(-1, shape).sum(axis, keepdim=True).expand(*n.shape[:-1], *shape).flatten(-2)
        assert result.dtype == (E4M3 if "output_fp8" in options else BF16)
        assert_rounded(result, wanted, 1.25 * doubt)
    assert_same_bits(results[2:], [(rows[2] * options.get("v_quant_scale", 1)).to(result.dtype).view(2, 24, 3, 128)])
    k_out = results[1].new_empty((48, 2, 128))
    flat = flashinfer.fused_qk_rmsnorm_rope(qkv.flatten(0, 1), *weights, **GRID, **options, k_out=k_out)
    assert flat[1] is k_out
    assert_same_bits(flat, [each.flatten(0, 1) for each in results])


def rounded_with_doubt(n):
    """In bf16, and a step more for each value that fp32 may have put on the other side of a tie."""
    low, high = ((n * (1 + side * 2**-21)).to(BF16) for side in (-1, 1))
    return n.to(BF16).double(), (low != high) * step(n, BF16)


def calls(device):
    """Each makes its own tensors, and gives all that it wrote."""

    def new(*shape, dtype=BF16):
        return randn(*shape, device=device, dtype=dtype)

    x, residual, weight, one = new(2, 24, 128), new(2, 24, 128), new(128), torch.ones(1, device=device)
    raw, qkv = torch.zeros(2, 1024, dtype=torch.uint8, device=device), new(2, 24, 9 * 128)
    return {
        "rmsnorm_sigmoid_gate": ((x, residual), {}),
        "gated_residual_rmsnorm": ((x, residual, None, weight, weight), {}),
        "gated_residual_next_rmsnorm": ((x, residual, weight, 0.5, weight), {"residual_out": residual}),
        "fused_rmsnorm_silu": ((x, weight), {"out": x.new_empty((2, 24, 64), dtype=FP4)}),
        "rmsnorm_fp4quant": ((x, weight), {"block_size": 32}),
        "add_rmsnorm_fp4quant": ((x, residual, weight), {"block_scale": raw[0], "output_both_sf_layouts": True}),
        "fused_dit_gate_residual_layernorm_gamma_beta": ((x, residual, x, weight, weight), {}),
        "fused_dit_gate_residual_layernorm_scale_shift": (
            (x, residual, x, x, x),
            {"use_nvfp4": True, "global_scaling_factor": one, "sf_out": raw.view(2, 1, 2, 32, 4, 4)},
        ),
        "fused_dit_residual_layernorm_scale_shift": ((x, x, x), {"use_mxfp8": True}),
        "fused_qk_rmsnorm_rope": ((qkv, new(512), new(256)), GRID),
    }


def outcome(name, device, launch):
    torch.manual_seed(1)
    arguments, keywords = calls(device)[name]
    returned = launch(getattr(flashinfer, name), arguments, keywords)
    tensors = (*(returned if isinstance(returned, tuple) else [returned]), *arguments, *keywords.values())
    return [each for each in tensors if isinstance(each, torch.Tensor)]


def eagerly(function, arguments, keywords):
    return function(*arguments, **keywords)


@pytest.mark.parametrize("name", calls("meta"))
@pytest.mark.long
def test_compiled(device, name):
    torch.compiler.reset()
    compiled = outcome(name, device, lambda function, *rest: eagerly(torch.compile(function, fullgraph=True), *rest))
    assert_same_bits(compiled, outcome(name, device, eagerly))


@pytest.mark.gpu
@pytest.mark.parametrize("name", calls("meta"))
def test_in_a_cuda_graph(name):
    def replayed(*call):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            returned = eagerly(*call)
        graph.replay()
        torch.cuda.synchronize()
        return returned

    assert_same_bits(outcome(name, "cuda", replayed), outcome(name, "cuda", eagerly))


BAD_ARGUMENTS = [
    ("rmsnorm_fp4quant", {"block_size": 64}, "block_size must be one of"),
    ("rmsnorm_fp4quant", {"scale_format": "e5m2"}, "scale_format must be one of"),
    ("rmsnorm_fp4quant", {"y_fp4": torch.zeros(48, 64)}, "y_fp4's dtype"),
    ("add_rmsnorm_fp4quant", {"block_scale": torch.zeros(512, dtype=torch.uint8)}, "block_scale has shape"),
    ("add_rmsnorm_fp4quant", {"global_scale": 2.0}, "global_scale must be a tensor"),
    ("gated_residual_rmsnorm", {"out": torch.zeros(2, 24, 128)}, "out's dtype"),
    ("gated_residual_next_rmsnorm", {"next_eps": -1.0}, "next_eps must be finite"),
    ("fused_dit_gate_residual_layernorm_scale_shift", {"use_mxfp8": True}, "cannot both be set"),
    ("fused_dit_gate_residual_layernorm_scale_shift", {"global_scaling_factor": None}, "global_scaling_factor must"),
    ("fused_dit_residual_layernorm_scale_shift", {"scale_bias": torch.zeros(64)}, "scale_bias has shape"),
    ("fused_qk_rmsnorm_rope", {"ppf": 3}, "qkv has shape"),
    ("fused_qk_rmsnorm_rope", {"num_width_channels": 40}, "add up to head_dim"),
    ("fused_qk_rmsnorm_rope", {"v_out": torch.zeros(2, 24, 2, 128, dtype=BF16)}, "v_out has shape"),
]


@pytest.mark.parametrize(("name", "changed", "message"), BAD_ARGUMENTS, ids=[each[2] for each in BAD_ARGUMENTS])
def test_a_bad_argument_is_named_before_anything_is_written(name, changed, message):
    arguments, keywords = calls("cpu")[name]
    before = [each.clone() for each in arguments[:2]]
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(flashinfer, name)(*arguments, **keywords | changed)
    assert_same_bits(arguments[:2], before)


@pytest.mark.parametrize(("path", "count"), [("diffusion_ops", 4), ("cute_dsl", 2)])
def test_flashinfers_other_import_paths(path, count):
    module = importlib.import_module(f"cutenorm.flashinfer.{path}")
    assert module is getattr(flashinfer, path) and len(module.__all__) == count
    assert all(getattr(module, name) is getattr(flashinfer.norm, name) for name in module.__all__)
