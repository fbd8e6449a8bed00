"""Inductor pads the same buffers beside our ops as beside its own norms."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from ..helpers import BF16, randn
from ..tracing.test_wide_formulas import assert_near
from .test_streams import layer_norm

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
TOKENS, WIDTH = 37, 64  # No alignment divides the scores' outer stride, so Inductor would pad it.
OPTIONS = {"disable_padding_cpu": False, "pattern_matcher": False}


def layers(x, matrix, kernel):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    x = x + ((heads @ heads.mT / WIDTH).softmax(-1) @ heads).transpose(1, 2).flatten(2)
    for _ in range(2):
        x = x + layer_norm(x) @ matrix
    return layer_norm(x) @ matrix if kernel is None else F.conv1d((layer_norm(x) @ matrix).mT, kernel)


@pytest.mark.parametrize("has_convolution", [True, False])
def test_a_softmax_is_padded_only_where_inductor_alone_pads_it(device, has_convolution):
    x, matrix, kernel = (
        randn(*shape, device=device, dtype=BF16) for shape in ((2, TOKENS, WIDTH), (WIDTH, WIDTH), (8, WIDTH, 1))
    )
    tensors = x, matrix, kernel if has_convolution else None
    for backend in ("inductor", "cutenorm"):
        torch.compiler.reset()
        actual, (code,) = run_and_get_code(torch.compile(layers, backend=backend, options=OPTIONS), *tensors)
        assert_near([actual], [layers(*tensors)], 3e-2)
        assert ("cutenorm_calls" in code) == (backend == "cutenorm")
        strides = re.findall(rf", {TOKENS}, {TOKENS}\), \([\d, ]*?(\d+), {TOKENS}, 1\), torch.bfloat16", code)
        assert (max(map(int, strides)) == TOKENS**2) == has_convolution
