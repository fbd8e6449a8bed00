"""The plans of other cards (no clusters, dependent launch, pacing or FP8; less shared memory), on this one."""

from dataclasses import replace

import pytest
import torch

import cutenorm
from cutenorm.planning import device, execution
from cutenorm.specs.target import Target
from scripts import fuzz, kernel_paths
from scripts.seeded_calls import SeededCall

from ..helpers import FP32, assert_same_bits, assert_same_results, check, inputs, laid_out
from ..random_calls import RandomCall, assert_as_accurate_as_torch

pytestmark = pytest.mark.gpu


@pytest.fixture
def downgrade(monkeypatch):
    def apply(arch="sm_86"):
        card = device.card(torch.cuda.current_device())
        older = replace(Target.named(arch), arch=card.target.arch)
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


OTHERS = ["sm_80", "sm_89", "sm_100", "sm_120"]


@pytest.mark.parametrize(("index", "name"), list(enumerate(kernel_paths.paths("meta"))))
def test_every_path(downgrade, index, name):
    downgrade(OTHERS[index % len(OTHERS)])
    assert_same_results(
        [each.cpu() for each in as_list(kernel_paths.paths("cuda")[name]())], kernel_paths.paths("cpu")[name]()
    )


def as_list(results):
    return [results] if isinstance(results, torch.Tensor) else results


@pytest.mark.parametrize(
    ("arch", "shape", "groups", "channels_last"),
    [
        ("sm_89", [8, 128, 56, 56], 1, False),
        ("sm_120", [2, 2048, 56, 56], 2048, True),
        ("sm_80", [2, 4096, 56, 56], 4096, True),
        ("sm_86", [2, 320, 64, 64], 32, True),
        ("sm_100", [2, 1280, 32, 32], 32, False),
        ("sm_89", [1, 96], 96, False),
    ],
)
def test_group_norms(downgrade, arch, shape, groups, channels_last):
    downgrade(arch)
    tensors = {"x": [shape, "float32", "dense"], **dict.fromkeys(("weight", "bias"), [shape[1:2], "float32", "dense"])}
    for seed in range(3):  # It picks the tensors that need gradients.
        options = {"num_groups": groups, "channels_last": channels_last}
        fuzz.check_groups(SeededCall(seed, "group_norm", tensors, options), "cuda")


@pytest.mark.parametrize("seed", range(48))
def test_random_calls_and_their_second_derivatives(downgrade, seed):
    downgrade([*OTHERS, "sm_89", "sm_90"][seed % 6])
    assert_as_accurate_as_torch(RandomCall(seed, "cuda", 2**20, [FP32]).run(), seed, 2**20)
