"""The pass on norms for which our kernels would be slow."""

import pytest

import cutenorm
from perf.model_blocks import modulated

from ..helpers import BF16, randn
from .test_streams import layer_norm

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def with_positions(x, positions, scale, shift):
    return modulated(x + positions, scale, shift)


SLOW = {
    "narrow rows": (layer_norm, [(2**15, 20)], "an element at a time"),
    "a few long rows": (layer_norm, [(2, 2**20)], "too long for a cluster"),
    "a sum for each row": (with_positions, [(4, 2048, 128), (1, 2048, 128), *[(4, 1, 128)] * 2], "a partial sum"),
}


@pytest.mark.parametrize("name", SLOW)
def test_the_pass_takes_no_kernel_that_is_slower_than_inductors(name):
    function, shapes, reason = SLOW[name]
    tensors = [randn(*shape, device="cpu", dtype=BF16, grad=True) for shape in shapes]
    (entry,) = cutenorm.explain(function, *tensors).entries
    assert reason in entry.reason


def test_a_few_narrow_rows_are_taken():
    assert cutenorm.explain(layer_norm, randn(64, 20, device="cpu", dtype=BF16)).fused
