"""`patch(min_elements=)`: small training calls stay with torch, where torch has one kernel for them."""

import copy
import pickle

import pytest
import torch
from torch import nn

import cutenorm

from ..helpers import FP32, kernels_of, randn
from .test_patch import WIDTH, Written, llama, runs_ours

pytestmark = [pytest.mark.default_min_elements, pytest.mark.filterwarnings("error:cutenorm leaves")]


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def patched(module, **options):
    assert cutenorm.patch(module := copy.deepcopy(module), **options).replaced
    return module


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_a_small_training_call_gives_torchs_bits(device, kind):
    theirs, x = kind(WIDTH, device=device), randn(4, WIDTH, device=device, dtype=FP32)
    for y in (patched(theirs)(x), patched(theirs).requires_grad_(False)(x.clone().requires_grad_())):
        assert not runs_ours(y) and torch.equal(y, theirs(x))


def test_the_limit_counts_the_inputs_elements():
    norm = patched(nn.LayerNorm(WIDTH), min_elements=4 * WIDTH)
    assert [runs_ours(norm(torch.randn(rows, WIDTH))) for rows in (3, 4, 3)] == [False, True, False]
    assert not runs_ours(norm(input=torch.randn(3, WIDTH)))
    assert runs_ours(patched(nn.LayerNorm(WIDTH), min_elements=0)(torch.randn(1, WIDTH)))


def test_views_round_torchs_kernel_do_not_count():
    assert not runs_ours(patched(ChannelNorm(WIDTH))(torch.randn(2, 3, WIDTH).transpose(1, 2)))


@pytest.mark.parametrize("make", [lambda: Written(llama), lambda: nn.GroupNorm(2, 4)], ids=["written", "groups"])
def test_a_module_of_several_kernels_is_always_replaced(make):
    assert runs_ours(patched(make())(torch.randn(2, 4, WIDTH)))


@pytest.mark.gpu
def test_inference_is_always_replaced():
    norm, x = patched(nn.LayerNorm(WIDTH, device="cuda")), torch.randn(4, WIDTH, device="cuda")
    with torch.no_grad():
        assert any("cutenorm" in name for name in kernels_of(lambda: norm(x)))
    assert any("cutenorm" in name for name in kernels_of(lambda: norm.requires_grad_(False)(x)))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_copies_keep_the_limit_and_a_later_patch_changes_it(copied):
    norm, x = copied(patched(nn.LayerNorm(WIDTH), min_elements=4 * WIDTH)), torch.randn(4, WIDTH)
    assert runs_ours(norm(x)) and not runs_ours(norm(x[:3]))
    cutenorm.patch(norm, min_elements=0)
    assert runs_ours(copied(norm)(x[:3]))


@pytest.mark.parametrize(("value", "error"), [(-1, ValueError), (1.5, TypeError), ("1", TypeError), (None, TypeError)])
def test_a_bad_limit_patches_nothing(value, error):
    with pytest.raises(error, match="min_elements"):
        cutenorm.patch(norm := nn.LayerNorm(WIDTH), min_elements=value)
    assert type(norm) is nn.LayerNorm
