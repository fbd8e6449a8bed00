"""Outputs and gradients against float64, over options, dtypes, widths and layouts."""

import itertools
import random

import pytest
import torch

import cutenorm
from cutenorm.commands.accuracy import Expected, Reference, error_over_bound

from ..helpers import BF16, DTYPES, FP16, FP32, LAYOUTS, assert_within_contract, check, inputs, laid_out, randn, run

both_norms = pytest.mark.parametrize("center", [False, True], ids=["rms", "layer"])
TRAINING = ("x", "weight", "bias", "dy")


def test_the_bound_is_half_a_step_and_notices_nan():
    expected = Expected(torch.tensor([1 + 2**-8], dtype=torch.float64), torch.zeros(1))
    assert error_over_bound(torch.tensor([1 + 2**-7], dtype=BF16), expected) == 1
    assert error_over_bound(torch.tensor([1 + 2**-6], dtype=BF16), expected) == 3
    assert error_over_bound(torch.tensor([torch.nan]), expected) > 1


def test_truncated_bf16_and_floored_int8_fail_the_bound():
    y = Reference(False, 1e-6).expected(inputs(4, 256, "cpu"))["y"]
    truncated = (y.value.float().view(torch.int32) & -(2**16)).view(FP32).to(BF16)
    assert error_over_bound(y.value.to(BF16), y) <= 1 < 1.9 < error_over_bound(truncated, y)
    codes = Expected((10 * y.value).clamp(-128, 127), 10 * y.margin)
    rounded, floored = (values.to(torch.int8) for values in (codes.value.round(), codes.value.floor()))
    assert error_over_bound(rounded, codes) <= 1 < 1.9 < error_over_bound(floored, codes)


@both_norms
@pytest.mark.parametrize("width", [1, 2, 3, 17, 64, 111, 128, 384, 768, 769, 1152, 2304, 3584, 4096, 4097, 5120, 8192])
def test_widths(device, center, width):
    check(center, inputs(37, width, device, names=TRAINING))


@pytest.mark.gpu
@both_norms
@pytest.mark.parametrize("width", [8, 128, 768, 777, 1152, 2304, 4096, 4097, 5001, 8192, 11111, 16384, 18432, 32768])
def test_row_counts_that_take_the_large_tilings(center, width):
    check(center, inputs(2**23 // width + 3, width, "cuda", names=TRAINING))


@pytest.mark.gpu
@both_norms
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(
    "width",
    [limit + extra for limit in (2**13, 2**14, 2**15, 2**16, 2**17, 2**18) for extra in (0, 8)]
    + [2**18 + 1, 2**19 + 8],
)
def test_both_sides_of_each_on_chip_limit(center, dtype, width):
    check(center, inputs(41 if width < 2**17 else 19, width, "cuda", dtype, (*TRAINING, "residual", "dsum")))


@both_norms
def test_two_rows_of_sixteen_million(device, center):
    check(center, inputs(2, 2**24 if device == "cuda" else 2**19, device, names=TRAINING))


@pytest.mark.parametrize(("x", "weight", "bias"), list(itertools.product(DTYPES, repeat=3)), ids=str)
def test_every_dtype_mix(device, x, weight, bias):
    tensors = inputs(9, 520, device, x, ("x", "dy"))
    check(
        True,
        tensors | {"weight": randn(520, device=device, dtype=weight), "bias": randn(520, device=device, dtype=bias)},
    )


@both_norms
@pytest.mark.parametrize("round_to", [BF16, FP16])
def test_round_to_is_part_of_the_result(device, center, round_to):
    tensors = inputs(64, 1024, device, names=TRAINING)
    rounded = check(center, tensors, round_to=round_to, weight_offset=1.0)["y"]
    assert not torch.equal(rounded, run(center, tensors, weight_offset=1.0)["y"])


@both_norms
@pytest.mark.parametrize(
    ("residual", "stored"), [(BF16, None), (FP32, None), (BF16, FP32), (FP32, BF16), (FP16, None)], ids=str
)
def test_a_fused_add_changes_no_bit(device, center, residual, stored):
    tensors = inputs(33, 2048, device, names=("x", "weight")) | {
        "residual": randn(33, 2048, device=device, dtype=residual)
    }
    fused = check(center, tensors, residual_dtype=stored, out_dtype=FP32)
    total = (tensors["x"].float() + tensors["residual"].float()).to(stored or torch.promote_types(BF16, residual))
    assert fused["sum"].dtype == total.dtype
    assert torch.equal(fused["sum"], total)
    assert torch.equal(fused["y"], run(center, {"x": total, "weight": tensors["weight"]}, out_dtype=FP32)["y"])


@both_norms
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("width", [128, 4096])
def test_gates(device, center, first, activation, width):
    tensors = inputs(70, width, device, names=(*TRAINING, "gate"))
    tensors["gate"][0, :4] = torch.tensor([-200, -30, 30, 200])
    check(center, tensors, gate_activation=activation, gate_first=first)


@pytest.mark.parametrize(
    ("weight", "bias"),
    [
        ((5, 128), None),
        ((3, 1, 1, 128), (3, 1, 1, 128)),
        ((5, 128), (3, 1, 1, 128)),
        ((128,), (70, 1, 128)),
        ((3, 70, 5, 128), (128,)),
    ],
    ids=str,
)
def test_parameters_that_broadcast(device, weight, bias):
    tensors = inputs((3, 70, 5), 128, device, names=("x", "dy")) | {"weight": randn(*weight, device=device)}
    check(True, tensors | ({"bias": randn(*bias, device=device)} if bias else {}))


def test_adaptive_layernorm_from_chunks_of_one_projection(device):
    shift, scale = randn(4, 1, 6 * 1152, device=device).chunk(6, -1)[:2]
    check(True, inputs((4, 300), 1152, device, names=("x", "dy")) | {"weight": scale, "bias": shift}, weight_offset=1.0)


@pytest.mark.parametrize("seed", range(120))
def test_random_shapes_layouts_dtypes_and_options(device, seed):
    pick = random.Random(seed)
    width = pick.choice([pick.randint(1, 40), pick.randint(41, 700), 8 * pick.randint(1, 160), pick.randint(700, 9000)])
    leading = [pick.choice([1, 2, 3, 6, 13]) for _ in range(pick.randint(0, 3))]
    tensors, options = {}, {}
    for name in ("x", "dy", "residual", "weight", "bias", "gate"):
        if name in ("x", "dy") or pick.random() < (0.8 if name == "weight" else 0.35):
            shape = leading
            if name in ("weight", "bias"):
                shape = [pick.choice([1, size]) for size in leading] if pick.random() < 0.3 else []
            values = randn(*shape, width, device=device, dtype=pick.choice(DTYPES))
            tensors[name] = laid_out(values, pick.choice(["dense", *LAYOUTS]))
    options["out_dtype"], options["round_to"] = tensors["dy"].dtype, pick.choice([None, None, BF16, FP16])
    if "residual" in tensors:
        options["residual_dtype"] = pick.choice(DTYPES)
        tensors["dsum"] = laid_out(
            randn(*leading, width, device=device, dtype=options["residual_dtype"]), pick.choice(LAYOUTS)
        )
    if "weight" in tensors:
        options["weight_offset"] = pick.choice([0.0, 1.0])
    if "gate" in tensors:
        options |= {"gate_activation": pick.choice(["silu", "sigmoid"]), "gate_first": pick.random() < 0.5}
    results = check(pick.random() < 0.5, tensors, **options)
    assert results["y"].stride() == torch.empty_like(tensors["x"]).stride()


@both_norms
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((3, 96, 14, 14), 1), ((2, 768, 7, 7), 1), ((2, 1027, 10), -2), ((4096, 70), 0), ((40000, 6), 0)],
    ids=str,
)
def test_other_axes(device, center, dtype, shape, dim):
    x, dy = (randn(*shape, device=device, dtype=dtype) for _ in range(2))
    weight, bias = (randn(shape[dim], device=device, grad=True) for _ in range(2))
    y = (cutenorm.layernorm if center else cutenorm.rmsnorm)(x.requires_grad_(), weight, bias=bias, eps=1e-5, dim=dim)
    dx, dweight, dbias = torch.autograd.grad(y, [x, weight, bias], dy)
    assert y.is_contiguous()
    tensors = {"x": x.movedim(dim, -1), "dy": dy.movedim(dim, -1), "weight": weight, "bias": bias}
    expected = Reference(center, 1e-5).expected(tensors)
    for name, result in {
        "y": y.movedim(dim, -1),
        "dx": dx.movedim(dim, -1),
        "dweight": dweight,
        "dbias": dbias,
    }.items():
        assert_within_contract(result, expected[name], name)


def test_a_weight_with_axes_lines_up_with_x_when_dim_is_given(device):
    x, weight = randn(2, 16, 4, 6, device=device), randn(16, device=device)
    assert torch.equal(cutenorm.rmsnorm(x, weight[:, None, None], dim=1), cutenorm.rmsnorm(x, weight, dim=1))


@pytest.mark.parametrize("shape", [(40,), (6, 40)], ids=str)
def test_native_layer_norm(device, shape):
    x, weight, bias = randn(5, 6, 40, device=device), randn(*shape, device=device), randn(*shape, device=device)
    results = torch.ops.cutenorm.native_layer_norm(x, shape, weight, bias, 1e-5)
    theirs = torch.native_layer_norm(x, shape, weight, bias, 1e-5)
    assert [ours.shape for ours in results] == [tensor.shape for tensor in theirs]
    flat = {name: tensor.flatten(-len(shape)) for name, tensor in {"x": x, "weight": weight, "bias": bias}.items()}
    expected = Reference(True, 1e-5).expected(flat)
    for name, result in zip(("y", "mean", "rstd"), results, strict=True):
        assert_within_contract(result.flatten(-len(shape)), expected[name], name)
