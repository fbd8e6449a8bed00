"""The paths of older cards (no clusters, dependent launch, pacing or FP8; less shared memory), on this one."""

from dataclasses import replace

import pytest
import torch

import cutenorm
from cutenorm.runtime import device, execution
from cutenorm.spec import Target

from .helpers import FP32, assert_same_bits, check, inputs, laid_out

pytestmark = pytest.mark.gpu


@pytest.fixture
def downgrade(monkeypatch):
    def apply():
        card = device.card(torch.cuda.current_device())
        older = replace(Target.named("sm_86"), arch=card.target.arch)
        monkeypatch.setattr(card, "target", older)
        execution.state.clear()

    yield apply
    execution.state.clear()


@pytest.mark.parametrize("width", [768, 8192, 16384, 32767, 32776, 70001])
@pytest.mark.parametrize("layout", ["dense", "columns"])
def test_norms(downgrade, width, layout):
    downgrade()
    tensors = inputs(150, width, "cuda", names=("x", "weight", "bias", "dy")) | inputs(
        150, width, "cuda", FP32, ("residual", "dsum")
    )
    check(True, tensors | {"x": laid_out(tensors["x"], layout)})


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_in_software_has_the_hardwares_bits(downgrade, dtype):
    every_fp16 = torch.arange(-(2**15), 2**15, dtype=torch.int16, device="cuda").view(torch.float16)

    def codes():
        zeros = torch.zeros_like(every_fp16)
        return cutenorm.rmsnorm_quant(zeros, bias=every_fp16, dtype=dtype, scale=1.0)[0].view(torch.uint8)

    hardware = codes()
    downgrade()
    assert torch.equal(codes(), hardware)


@pytest.mark.parametrize("scale", ["mxfp8", "mxfp4", "nvfp4"])
def test_block_scales_in_software_have_the_hardwares_bits(downgrade, scale):
    x = torch.randn(300, 1024, device="cuda") * 2.0 ** torch.randint(-12, 12, (300, 1), device="cuda")
    hardware = cutenorm.quantise(x, scale=scale, swizzled=True)
    downgrade()
    assert_same_bits(cutenorm.quantise(x, scale=scale, swizzled=True), hardware)
