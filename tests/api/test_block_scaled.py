"""MXFP8, MXFP4 and NVFP4; other block sizes; bounded scales; and `quantise` inside `fuse`."""

import pytest
import torch
import torch.nn.functional as F

import cutenorm
from cutenorm import FusionError, fuse, quantise
from cutenorm.commands.accuracy import Expected, Reference
from cutenorm.cubins.compiler import compile_variant
from cutenorm.planning.execution import recording
from cutenorm.specs.target import Target

from ..block_formats import E4M3, E5M2, E8M0, FORMATS, FP4, TABLES, assert_block_scaled, decoded, unswizzled
from ..helpers import BF16, FP32, assert_same_bits, assert_within_contract, inputs, laid_out, randn
from .test_quantised import assert_quantised, assert_scale_fits_the_peaks

every_format = pytest.mark.parametrize("scale", FORMATS)


@every_format
@pytest.mark.parametrize("name", ["rmsnorm", "layernorm", "add_rmsnorm", "add_layernorm"])
def test_each_function(device, scale, name):
    tensors = inputs((3, 7), 1152, device, names=("x", *["residual"] * ("add" in name), "weight", "bias"))
    q, scales, *total = getattr(cutenorm, f"{name}_quant")(**tensors, eps=1e-5, scale=scale)
    codes, scale_dtype, block = FORMATS[scale]
    assert (q.dtype, q.shape) == (codes, (3, 7, 576 if codes == FP4 else 1152))
    assert (scales.dtype, scales.shape, scales.is_contiguous()) == (scale_dtype, (21, 1152 // block), True)
    y = Reference("layer" in name, 1e-5).expected(tensors)["y"]
    assert_block_scaled(q, scales, y.value, y.margin)
    assert all(torch.equal(each, tensors["x"] + tensors["residual"]) for each in total)


PATHS = [
    ((), 32, "dense"),
    ((1,), 4096, "dense"),
    ((128,), 96, "dense"),
    ((131,), 160, "offset"),
    ((3, 50), 224, "swapped"),
    ((70,), 96, "columns"),
    ((600,), 1056, "dense"),
    ((131,), 5120, "dense"),
    ((3,), 2**15 + 32, "dense"),
    ((2,), 2**18 + 32, "dense"),
]


@pytest.mark.parametrize(("scale", "dtype"), [("nvfp4", BF16), ("mxfp4", FP32), ("mxfp8", BF16)], ids=str)
@pytest.mark.parametrize(("rows", "width", "layout"), PATHS, ids=str)
def test_plain_and_swizzled_on_every_path(device, scale, dtype, rows, width, layout):
    tensors = inputs(rows, width, device, dtype)
    x, y = laid_out(tensors["x"], layout), Reference(False, 1e-6).expected(tensors)["y"]
    q, scales = cutenorm.rmsnorm_quant(x, tensors["weight"], scale=scale)
    assert_block_scaled(q, scales, y.value, y.margin)
    same, tiled = cutenorm.rmsnorm_quant(x, tensors["weight"], scale=scale, swizzled=True)
    assert_same_bits([same, unswizzled(tiled, *scales.shape)], [q, scales])


def ties_and_neighbours(dtype, exact):
    table = TABLES[dtype]
    ties = ((table[1:] + table[:-1]) / 2).float()
    near = [] if exact else [ties.nextafter(torch.tensor(side)) for side in (0.0, torch.inf)]
    values = torch.cat([table.float(), ties, *near])
    return torch.cat([values, -values])


def blocks_with_peak(values, peak, block):
    rows = F.pad(values, (0, -len(values) % (block - 1))).view(-1, block - 1)
    return F.pad(rows, (0, 1), value=peak)


@pytest.mark.parametrize(("scale", "dtype"), [("mxfp8", E4M3), ("mxfp8", E5M2), ("mxfp4", FP4)], ids=str)
def test_every_tie_and_its_neighbours_under_a_power_of_two(device, scale, dtype):
    blocks = blocks_with_peak(ties_and_neighbours(dtype, False), TABLES[dtype][-1].item(), 32)
    x = torch.stack([blocks * 2.0**exponent for exponent in (-100, -1, 0, 7, 100)]).to(device)
    assert_block_scaled(*quantise(x, scale=scale, dtype=dtype), x)


@pytest.mark.parametrize("global_scale", [None, 4.0, 2.0**116, "tensor"])
def test_every_tie_under_every_e4m3_scale(device, global_scale):
    factor = {None: 1.0, "tensor": 4.0}.get(global_scale, global_scale)
    x = TABLES[E4M3][1:, None, None].float() * blocks_with_peak(ties_and_neighbours(FP4, True), 6.0, 16) / factor
    global_scale = torch.tensor([4.0], device=device) if global_scale == "tensor" else global_scale
    assert_block_scaled(*quantise(x.to(device), scale="nvfp4", global_scale=global_scale), x, global_scale=factor)


def test_an_e4m3_scale_ties_to_even_and_saturates(device):
    peaks = torch.cat([6 * ties_and_neighbours(E4M3, True), torch.tensor([2700.0, 3000.0, -1e30])])
    x = peaks[:, None] * torch.tensor([1, 0.5, -0.25, 0.0625] * 4)
    q, scales = quantise(x.to(device), scale="nvfp4")
    assert_block_scaled(q, scales, x)
    assert decoded(scales)[-1] == 448 and decoded(q)[-1, :4].tolist() == [-6, -6, 6, -6]


@pytest.mark.parametrize("scale", ["mxfp8", "mxfp4"])
def test_a_power_of_two_is_rounded_up_and_no_further(device, scale):
    exact = TABLES[FORMATS[scale][0]][-1].float() * torch.arange(-125.0, 119).exp2()
    extremes = torch.tensor([1e-45, 1e-39, torch.finfo(FP32).max])
    peaks = torch.cat([exact, extremes, *(exact.nextafter(torch.tensor(side)) for side in (0.0, torch.inf))])
    x = F.pad(peaks[:, None], (0, 31))
    assert_block_scaled(*quantise(x.to(device), scale=scale), x)


@every_format
def test_zeros_infinities_and_nans(device, scale):
    x = torch.ones(3, 64, device=device)
    x[0, :32], x[1, 0], x[2, 0] = 0.0, -torch.inf, torch.nan
    q, scales = quantise(x, scale=scale)
    assert not q.view(torch.uint8)[0, : q.shape[1] // 2].any() and scales.view(torch.uint8)[0, 0] == 0
    assert decoded(q[1])[0] == -TABLES[q.dtype][-1] and scales[1].float().isfinite().all()
    assert scales[2, 0].float().isnan() and scales[2, 1:].float().isfinite().all()


def test_a_global_scale_as_models_set_it(device):
    tensors = inputs(40, 512, device)
    y = Reference(False, 1e-6).expected(tensors)["y"]
    global_scale = (448 * 6 / y.value.abs().max()).float()
    q, scales = cutenorm.rmsnorm_quant(**tensors, scale="nvfp4", global_scale=global_scale)
    assert_block_scaled(q, scales, y.value, y.margin, global_scale.item())


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("width", [64, 192, 320, 7168])
def test_fp32_scales_for_blocks_of_64(device, dtype, width):
    tensors = inputs(9, width, device, dtype)
    q, scales = cutenorm.rmsnorm_quant(**tensors, scale="block", block_size=64)
    y = Reference(False, 1e-6).expected(tensors)["y"]
    assert (scales.shape, scales.stride(0)) == ((9, width // 64), 1)
    assert_quantised(q, scales, y)
    assert_scale_fits_the_peaks(scales, y, E4M3)


@pytest.mark.parametrize("scale", ["token", "block"])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_scale_ub_caps_the_peak(device, scale, as_tensor):
    x = (randn(8, 256, device=device) * torch.logspace(-2, 1, 8, device=device)[:, None]).to(BF16)
    q, scales = quantise(x, scale=scale, scale_ub=torch.tensor([1.5], device=device) if as_tensor else 1.5)
    peaks = x.double().view(*scales.shape, -1).abs().amax(-1).clamp(max=1.5)
    assert peaks.min() < peaks.max() == 1.5
    assert_within_contract(scales, Expected(peaks / 448, peaks / 448 * 2**-23))
    assert_quantised(q, scales, Expected(x.double(), x.double().abs() * 2**-22))


@every_format
@pytest.mark.parametrize("swizzled", [False, True])
def test_no_rows(device, scale, swizzled):
    q, scales = quantise(torch.zeros(0, 64, device=device), scale=scale, swizzled=swizzled)
    assert len(q) == scales.numel() == 0


def modulated(x, residual, shift):
    total = x + residual
    return F.layer_norm(total, x.shape[-1:]) + shift, total


OPTIONS = [{"scale": scale} for scale in (1.0, "token", "block", "mxfp8", "mxfp4")]
OPTIONS += [{"scale": "nvfp4", "swizzled": True, "global_scale": 8.0}]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: str(options["scale"]))
def test_quantise_ends_any_fused_function(device, options):
    @fuse
    def block(*tensors):
        y, total = modulated(*tensors)
        return *quantise(y, **options), y, total

    for rows in (5, 131):
        x, residual, shift = (randn(2, count, 256, device=device, grad=True) for count in (rows, rows, 1))
        q, scales, y, total = block(x, residual, shift)
        assert_same_bits([q, scales], quantise(y.detach(), **options))
        torch.testing.assert_close((y, total), modulated(x, residual, shift), rtol=2**-6, atol=2**-5)
        assert not q.requires_grad and (torch.autograd.grad(total.sum(), x)[0] == 1).all()
    with recording(Target.named("sm_90")) as recorder:
        block(*(each.detach().to("meta") for each in (x, residual, shift)))
    assert len(recorder.fastest) == 1


def test_fuse_takes_a_quant_function_and_two_parts(device):
    def both(q, k, global_scale):
        options = {"scale": "nvfp4", "swizzled": True, "global_scale": global_scale}
        return *cutenorm.rmsnorm_quant(q * 2, **options), *cutenorm.rmsnorm_quant(k, **options)

    tensors = randn(5, 4, 64, device=device), randn(5, 2, 64, device=device), torch.tensor(3.0, device=device)
    assert_same_bits(fuse(both)(*tensors), both(*tensors))


def test_fuse_computes_nothing_from_codes(device):
    x = randn(4, 128, device=device)
    with pytest.raises(FusionError, match="on codes or scales"):
        fuse(lambda x: quantise(x)[1] * 2)(x)
    with pytest.raises(FusionError, match="plain torch"):
        fuse(lambda x: cutenorm.rmsnorm(x))(x)


@every_format
@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.long
def test_compile_export_and_vmap(device, scale, swizzled):
    class Norm(torch.nn.Module):
        def forward(self, x):
            return cutenorm.rmsnorm_quant(x * 2, scale=scale, swizzled=swizzled)

    torch.compiler.reset()
    norm, batch = Norm(), randn(3, 130, 96, device=device)
    compiled = torch.compile(norm, fullgraph=True, dynamic=True)
    for x in (batch[0], batch[1, :7]):
        assert_same_bits(compiled(x), norm(x))
    assert_same_bits(torch.export.export(norm, (batch[0],)).module()(batch[1]), norm(batch[1]))
    assert_same_bits([each[2] for each in torch.vmap(norm)(batch)], norm(batch[2]))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "sm_103", "sm_120"])
def test_only_blackwell_converts_fp4_itself(arch):
    with recording(Target.named(arch)) as recorder:
        cutenorm.rmsnorm_quant(torch.empty(2, 256, device="meta"), scale="nvfp4", swizzled=True)
    (variant,) = recorder.fastest
    ptx, is_blackwell = compile_variant(variant).ptx, arch not in ("sm_80", "sm_90")
    assert ("e2m1x2" in ptx) == (f".target {arch}a" in ptx) == is_blackwell


def test_the_tables_of_the_reference_are_torchs():
    for dtype in (E4M3, E5M2, E8M0):
        assert torch.equal(TABLES[dtype], torch.arange(len(TABLES[dtype]), dtype=torch.uint8).view(dtype).double())
    assert TABLES[FP4].tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6]
