"""Every plan fits the card that it is for."""

import pytest
import torch
import torch.nn.functional as F

import cutenorm
from cutenorm.cubins import sources
from cutenorm.cubins.resources import registers_and_spills
from cutenorm.planning.device import Recorder
from cutenorm.planning.execution import recording
from cutenorm.specs.groups import FewPixelsSpec
from cutenorm.specs.rows import NormSpec
from cutenorm.specs.target import SHARED_MEMORY_KIB, Target
from cutenorm.specs.tiling import PairSpec, few_pixels_bytes, shared_memory_bound

from ..everyday_blocks import EVERYDAY
from ..helpers import BF16, long_except
from ..random_calls import RandomCall

TARGETS = [Target.named(f"sm_{capability}") for capability in SHARED_MEMORY_KIB]
FAMILIES = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"]  # Each of the others has the limits of one of these.
MULTIPROCESSORS = 132


class Card(Recorder):
    def __init__(self, target):
        super().__init__(target)
        self.multiprocessors = MULTIPROCESSORS

    def resident_clusters(self, variant, shared_memory=0):
        return 2 * MULTIPROCESSORS // variant.cluster


class CardWithoutCompiler(Card):
    """It gets a bundle's general kernels."""

    def pick(self, candidates):
        return candidates[-1]


def calls_of(function):
    with recording(TARGETS[0]) as recorder:
        function()
    return recorder.calls


def launches_of(function, target):
    return [
        each for operation, tensors in calls_of(function) for each in operation.schedule(tensors, Card(target)).launches
    ]


def shared_bytes(launch):
    """Returns the most that a block may need, found without compiling."""
    variant = launch.variant
    parts = variant.spec.parts if isinstance(variant.spec, PairSpec) else [variant]
    bounds = [shared_memory_bound(each.spec, each.tiling) for each in parts if isinstance(each.spec, NormSpec)]
    bounds += [few_pixels_bytes(each.spec, each.tiling) for each in parts if isinstance(each.spec, FewPixelsSpec)]
    return max([launch.shared_memory, *bounds])


def assert_fits(launch, target):
    (width, height), variant = launch.grid, launch.variant
    assert shared_bytes(launch) <= target.shared_memory
    assert 0 < variant.threads <= 1024 and variant.threads % 32 == 0
    assert 0 < width < 2**31 and 0 < height < 2**16 and width % variant.cluster == 0
    assert variant.cluster <= (8 if target.clusters else 1)


def assert_fits_everywhere(function):
    assert (calls := calls_of(function))
    for operation, tensors in calls:
        for card in (kind(target) for target in TARGETS for kind in (Card, CardWithoutCompiler)):
            for launch in operation.schedule(tensors, card).launches:
                assert_fits(launch, card.target)


@pytest.mark.parametrize("first", long_except(range(0, 50, 25), range(0, 1000, 25)))
def test_random_calls_fit_every_card(first):
    for seed in range(first, first + 25):
        assert_fits_everywhere(RandomCall(seed).run)


@pytest.mark.parametrize("seed", long_except(range(2), range(30)))
def test_a_sample_compiles_within_the_planned_shared_memory(seed):
    target = Target.named(FAMILIES[seed % len(FAMILIES)])
    for launch in launches_of(RandomCall(seed).run, target):
        assert sources.compiled(launch.variant).shared_memory <= (shared_bytes(launch) or target.shared_memory)


def two_gradients(norm, x, *parameters):
    leaves = [each.requires_grad_() for each in (x, *parameters)]
    gradients = torch.autograd.grad(y := norm(*leaves), leaves, y, create_graph=True)
    torch.autograd.grad(gradients[0], x, gradients[0])


@pytest.mark.parametrize("channels", [128, 2048, 4096, 8192])
@pytest.mark.parametrize("channels_last", [False, True])
def test_group_norms_that_need_much_shared_memory(channels, channels_last):
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.empty(8, channels, 56, 56, dtype=BF16, device="meta", memory_format=layout)
    norms = [
        lambda x, weight, bias: cutenorm.group_norm(x, 1, weight, bias, out_dtype=torch.float32),
        cutenorm.fuse(lambda x, weight, bias: F.instance_norm(x, weight=weight, bias=bias)),
    ]
    for norm in norms:
        assert_fits_everywhere(lambda: two_gradients(norm, x, *torch.empty(2, channels, device="meta")))  # noqa: B023


@pytest.mark.parametrize("arch", long_except(["sm_89"], FAMILIES))
def test_a_group_norm_of_few_pixels_compiles_within_the_planned_shared_memory(arch):
    def run():
        x, weight = (torch.empty(shape, dtype=BF16, device="meta") for shape in ((8, 160, 3, 3), (160,)))
        two_gradients(lambda x, weight: cutenorm.group_norm(x, 8, weight), x, weight)

    own = [each for each in launches_of(run, Target.named(arch)) if isinstance(each.variant.spec, FewPixelsSpec)]
    assert own and all(sources.compiled(each.variant).shared_memory <= shared_bytes(each) for each in own)


QUICK_SPILLS = {("sm_120", "Qwen3's RoPE"), ("sm_80", "add_bwd 4096x16384")}


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        pytest.param(arch, name, marks=() if (arch, name) in QUICK_SPILLS else pytest.mark.long)
        for arch in FAMILIES
        for name in EVERYDAY
    ],
)
def test_everyday_blocks_spill_on_no_architecture(arch, name):
    variants = [each for each in EVERYDAY[name](Target.named(arch)) if each.spec.kernel not in ("finish", "shorten")]
    assert {registers_and_spills(sources.compiled(each).image)[1] for each in variants} == {0}
