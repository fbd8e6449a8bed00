"""The kernels' own PTX, run on the CPU by the interpreter."""

import itertools

import pytest
import torch

import cutenorm
from cutenorm.specs.rows import Access, NormSpec, Role
from cutenorm.specs.target import Target
from cutenorm.tuning import groups as group_tuning
from scripts import fuzz, kernel_paths
from scripts.seeded_calls import draw

from ..api import test_group_norm
from ..helpers import FP32, assert_same_results, check, inputs, long_except, randn
from ..interpreter import interpreted
from ..planning.test_plans import launches_of
from ..random_calls import RandomCall, assert_as_accurate_as_torch

PATHS = list(kernel_paths.paths("meta"))
# These take long, and the others have their kinds of kernel and copy.
COSTLY = {"layer 3", "layer 1152", "layer 18432", "layer 65537", "layer 131072", "layer 262153", "rms, few rows of 128"}
COSTLY |= {"add, in several waves", "add, scaled, with GELU", "two wide norms", "parameters for each row"}
COSTLY |= {"channels, odd", "channels, float32", "rope in a thread", "rope in a block", "groups of odd size"}
# The other architectures differ in their shared memory, clusters, dependent launch, and conversions.
QUICK = {
    "sm_80": ["rms, few rows of 4096", "quantised, block", "nvfp4, swizzled", "groups in two passes"],
    "sm_89": ["layer 16384", "quantised, token, float8_e5m2", "groups in a cluster"],
    "sm_90": [name for name in PATHS if name not in COSTLY],
    "sm_100": [],
    "sm_120": ["layer 3", "nvfp4, swizzled", "mxfp4"],
}


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        pytest.param(arch, name, marks=() if name in QUICK[arch] else pytest.mark.long)
        for arch in QUICK
        for name in PATHS
    ],
)
def test_every_path_gives_the_cpu_implementations_results(arch, name):
    with interpreted(arch) as launched:
        actual = kernel_paths.paths("cpu")[name]()
    assert launched and {variant.target.arch for variant in launched} == {arch}
    assert_same_results(actual, kernel_paths.paths("cpu")[name]())


def test_the_quick_paths_have_every_kind_of_kernel_and_copy():
    assert all(name in PATHS for names in QUICK.values() for name in names)
    calls = kernel_paths.paths("meta")
    variants = [each.variant for name in QUICK["sm_90"] for each in launches_of(calls[name], Target.named("sm_90"))]
    kinds = {"forward", "backward", "finish", "pair", "groups", "few_pixels", "shorten", "transpose"}
    assert {each.spec.kernel for each in variants} == kinds
    assert {each.spec.kernel for each in variants if each.cluster > 1} == {"forward", "backward", "groups"}
    variants += [part for each in variants if each.spec.kernel == "pair" for part in each.spec.parts]
    operands = [operand for each in variants if isinstance(each.spec, NormSpec) for operand in each.spec.operands]
    assert {each.access for each in operands} == set(Access) and {each.role for each in operands} == set(Role)


@pytest.mark.parametrize("center", [False, True])
def test_a_persistent_block_takes_many_tiles_within_the_contract(center):
    names = ("x", "residual", "weight", "dy", "dsum") if center else ("x", "weight", "dy")
    with interpreted("sm_90") as launched:
        check(center, inputs(61 if center else 131, 2048 if center else 4096, "cpu", names=names))
    assert [variant.spec.kernel for variant in launched] == ["forward", "backward", "finish"]


def test_a_spread_group_norm_goes_round_its_ring(monkeypatch):
    monkeypatch.setattr(group_tuning, "SMS", 2)
    with interpreted("sm_90") as launched:
        actual = kernel_paths.paths("cpu")["groups in two passes"]()
    assert [variant.spec.passes for variant in launched[:4]] == [(0,), (1,)] * 2
    assert_same_results(actual, kernel_paths.paths("cpu")["groups in two passes"]())


@pytest.mark.parametrize("shape", long_except([(5, 48, 1)], [(37, 48), (5, 48, 1), (1, 48, 1, 1)]), ids=str)
def test_a_group_norm_of_one_pixel_runs_the_row_kernels_where_its_groups_are_wide(shape):
    with interpreted("sm_90") as launched:
        test_group_norm.test_one_pixel("cpu", shape)
    kernels = [variant.spec.kernel for variant in launched if variant.spec.kernel != "finish"]
    assert kernels == ["forward", "backward", "few_pixels", "few_pixels"]


@pytest.mark.parametrize("layout", long_except(["contiguous"], test_group_norm.FORMATS))
@pytest.mark.parametrize("pixels", [9, 67])
def test_group_norms_of_awkward_images(layout, pixels):
    with interpreted("sm_90"):
        test_group_norm.test_hard_values("cpu", layout, pixels)
        test_group_norm.test_a_samples_bits_depend_on_no_other_and_repeat("cpu", layout, pixels)


def test_gelu_and_its_derivative_are_within_the_last_bits_of_fp32():
    x = torch.cat([torch.linspace(-9, 9, 1020), torch.tensor([-3e38, -1e9, 1e9, 3e38])]).view(4, 256)

    def results(gelu, x):
        return (y := gelu(x := x.clone().requires_grad_())), *torch.autograd.grad(y, x, torch.ones_like(y))

    with interpreted("sm_90") as launched:
        ours = results(cutenorm.fuse(lambda x: torch.nn.functional.gelu(x)), x)
    wanted = results(torch.nn.functional.gelu, x.double())
    assert launched and (ours[0] - wanted[0]).abs().le(2**-23 * x.abs()).all()
    assert (ours[1] - wanted[1]).abs().max() <= 2**-22


@pytest.mark.parametrize("joins", [False, True])
def test_a_launch_that_only_reduces_walks_backwards_at_any_row_count(joins):
    def statistics(x, scale, weight):
        means = [(each * scale * weight).square().mean(-1, keepdim=True) for each in x.chunk(1 + joins, 1)]
        return sum(means[1:], means[0])

    for samples in (3, 5):
        tensors = [randn(*shape, device="cpu", dtype=FP32) for shape in ((samples, 6, 64), (samples, 1, 64), (64,))]
        with interpreted("sm_90") as launched:
            actual = [
                cutenorm.fuse(statistics)(tensors[0][:count], tensors[1][:count], tensors[2]) for count in (2, None)
            ]
        assert len(launched) == 2
        torch.testing.assert_close(actual, [statistics(*tensors)[:2], statistics(*tensors)])


SUBSETS = [each for size in range(1, 5) for each in itertools.combinations(("x", "weight", "bias", "pre_bias"), size)]


@pytest.mark.parametrize("side", long_except([8], [4, 8]))
@pytest.mark.parametrize("trained", long_except([("weight", "bias"), ("bias",), ("pre_bias",)], SUBSETS), ids="+".join)
def test_any_subset_of_group_norms_gradients(trained, side):
    shapes = {"x": (2, 4, side, side), "weight": (4,), "bias": (4,), "pre_bias": (2, 4)}
    tensors = {name: randn(*shape, device="cpu", dtype=FP32, grad=name in trained) for name, shape in shapes.items()}

    def gradients():
        y = cutenorm.group_norm(num_groups=2, **tensors)
        return torch.autograd.grad(y, [tensors[name] for name in trained], tensors["x"].detach().sin())

    with interpreted("sm_90") as launched:
        actual = gradients()
    assert len(launched) > 1
    torch.testing.assert_close(actual, gradients())


@pytest.mark.long
@pytest.mark.parametrize("seed", range(32))
def test_the_fuzzers_calls_meet_the_contract(seed):
    with interpreted(["sm_80", "sm_89", "sm_90", "sm_120"][seed // 8]) as launched:
        fuzz.check(draw(seed), "cpu") if seed % 3 else fuzz.check_groups(fuzz.draw_groups(seed), "cpu")
    assert launched


@pytest.mark.long
@pytest.mark.parametrize("seed", range(100, 124))
def test_random_calls_and_their_second_derivatives(seed):
    with interpreted(["sm_80", "sm_89", "sm_90", "sm_120"][seed % 4]) as launched:
        actual = RandomCall(seed, "cpu", 2**15, [FP32]).run()
    assert launched
    assert_as_accurate_as_torch(actual, seed, 2**15)
