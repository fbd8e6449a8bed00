"""FP8 and int8 outputs."""

import pytest
import torch

import cutenorm
from cutenorm.commands.accuracy import Expected, Reference

from ..helpers import BF16, FP32, assert_within_contract, inputs, laid_out, randn

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RANGES = {E4M3: (-448, 448), E5M2: (-57344, 57344), torch.int8: (-128, 127)}


def assert_quantised(q, scale, y):
    """Each value is within half a step of the float64 output over the scale that was returned."""
    rows, width = y.value.numel() // y.value.shape[-1], y.value.shape[-1]
    spread = (
        scale.double().repeat_interleave(width // scale.shape[1], 1).view(q.shape)
        if scale.dim() == 2
        else scale.double()
    )
    assert scale.dim() < 2 or scale.shape[0] == rows
    assert_within_contract(q, Expected((y.value / spread).clamp(*RANGES[q.dtype]), y.margin / spread), "q")


def assert_scale_fits_the_peaks(scale, y, dtype):
    value, margin = (
        tensor.abs().reshape(*scale.shape, -1).amax(-1) / RANGES[dtype][1] for tensor in (y.value, y.margin)
    )
    assert_within_contract(scale, Expected(value, margin), "scale")


@pytest.mark.parametrize("center", [False, True], ids=["rms", "layer"])
@pytest.mark.parametrize("add", [False, True], ids=["plain", "add"])
@pytest.mark.parametrize("dtype", list(RANGES), ids=str)
@pytest.mark.parametrize("scaling", [0.02, "tensor", "token", "block"])
def test_values_and_scales(device, center, add, dtype, scaling):
    tensors = inputs(
        (3, 7), 1152, device, names=("x", "residual", "weight", "bias") if add else ("x", "weight", "bias")
    )
    function = getattr(cutenorm, f"{'add_' * add}{'layernorm' if center else 'rmsnorm'}_quant")
    wanted = torch.tensor([0.02], device=device) if scaling == "tensor" else scaling
    q, scale, *total = function(**tensors, eps=1e-5, dtype=dtype, scale=wanted)
    y = Reference(center, 1e-5).expected(tensors)["y"]
    assert (q.dtype, scale.dtype) == (dtype, FP32)
    assert_quantised(q, scale, y)
    if scaling in ("token", "block"):
        assert (scale.shape, scale.stride()) == (((21, 1), (1, 1)) if scaling == "token" else ((21, 9), (1, 21)))
        assert_scale_fits_the_peaks(scale, y, dtype)
    else:
        assert scale.item() == pytest.approx(0.02)
    assert not add or torch.equal(total[0], tensors["x"] + tensors["residual"])


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(
    ("scaling", "rows", "width", "layout"),
    [
        ("token", 9, 17, "dense"),
        ("token", 9, 4097, "dense"),
        ("token", 70, 96, "columns"),
        ("token", 3, 2**16, "dense"),
        ("token", 2, 2**19 + 3, "dense"),
        ("block", 9, 128, "dense"),
        ("block", 20000, 256, "dense"),
        ("block", 9, 384, "offset"),
        ("block", 10, 7168, "columns"),
        ("block", 2, 2**19 + 128, "dense"),
    ],
)
def test_dynamic_scales_on_every_path(device, dtype, scaling, rows, width, layout):
    tensors = inputs(rows, width, device, dtype, ("x", "weight", "bias"))
    q, scale = cutenorm.layernorm_quant(**tensors | {"x": laid_out(tensors["x"], layout)}, scale=scaling)
    y = Reference(True, 1e-5).expected(tensors)["y"]
    assert_quantised(q, scale, y)
    assert_scale_fits_the_peaks(scale, y, E4M3)


@pytest.mark.parametrize(("dtype", "largest"), [(E4M3, 448), (E5M2, 1024), (torch.int8, 127)], ids=str)
def test_saturation(device, dtype, largest):
    ones = torch.ones(2, 128, dtype=BF16, device=device)
    assert (cutenorm.rmsnorm_quant(ones, 1024 * ones[0], dtype=dtype, scale=1.0)[0].float() == largest).all()


@pytest.mark.parametrize("scaling", ["token", "block"])
def test_a_zero_row_has_a_finite_scale(device, scaling):
    q, scale = cutenorm.rmsnorm_quant(torch.zeros(2, 128, device=device), scale=scaling)
    assert not q.float().any() and (1 / scale).isfinite().all() and scale.isfinite().all()


def test_no_rows(device):
    x = torch.zeros(0, 256, device=device)
    assert [cutenorm.rmsnorm_quant(x, scale=scale)[1].shape for scale in ("token", "block")] == [(0, 1), (0, 2)]
    assert cutenorm.rmsnorm_quant(x, scale=0.5)[1].item() == 0.5


def test_only_the_sum_has_a_gradient(device):
    x, weight = randn(4, 128, device=device, grad=True), randn(128, device=device, grad=True)
    q, scale, total = cutenorm.add_rmsnorm_quant(x, x.detach(), weight)
    total.sum().backward()
    assert not q.requires_grad and not scale.requires_grad and (x.grad == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", [0.05, "token", "block"])
def test_fp8_goes_straight_into_scaled_mm(scaling):
    if scaling == "block" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("torch takes fp32 block scales on Hopper only")
    x, weight = inputs(128, 512, "cuda").values()
    q, scale = cutenorm.rmsnorm_quant(x, weight, scale=scaling)
    matrix = randn(256, 512, device="cuda").to(E4M3).t()
    ones = {0.05: torch.ones(()), "token": torch.ones(1, 256), "block": torch.ones(2, 4).t()}[scaling].cuda()
    product = torch._scaled_mm(q, matrix, scale, ones, out_dtype=BF16)
    exact = cutenorm.rmsnorm(x, weight, out_dtype=FP32) @ matrix.float()
    assert (product - exact).norm() / exact.norm() < 2**-4  # e4m3's largest relative error


@pytest.mark.gpu
def test_int8_goes_straight_into_int_mm():
    tensors = inputs(64, 512, "cuda")
    q, scale = cutenorm.rmsnorm_quant(**tensors, dtype=torch.int8)
    matrix = torch.randint(-100, 100, (64, 512), dtype=torch.int8, device="cuda").t()
    exact = Reference(False, 1e-6).expected(tensors)["y"].value @ matrix.double()
    # Rounding to nearest leaves an error of 1 / sqrt(12) of a step in each code, and flooring twice that.
    typical = scale * matrix.double().norm(dim=0) / 12**0.5
    assert ((torch._int_mm(q, matrix) * scale - exact) / typical).square().mean().sqrt() < 1.1


@pytest.mark.gpu
def test_a_tensor_scale_needs_no_host_sync():
    x, scale = randn(4, 128, device="cuda"), torch.tensor(0.5, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert cutenorm.rmsnorm_quant(x, scale=scale)[1] is scale
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("scaling", [0.02, "token", "block"])
def test_the_documented_way_to_dequantise_three_axes(device, scaling):
    x = randn(3, 1, 256, device=device)
    q, scale = cutenorm.rmsnorm_quant(x, scale=scaling)
    y = (q.float().view(*scale.shape, -1) * scale[..., None]).view(q.shape)
    torch.testing.assert_close(y, cutenorm.rmsnorm(x, out_dtype=FP32), rtol=2**-4, atol=1e-4)
