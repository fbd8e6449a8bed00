"""What a compiled forward saves for our backward kernels, and in which layout."""

import pytest
import torch
import torch.nn.functional as F

from ..helpers import FP32, long_except, randn
from ..tracing.test_wide_formulas import assert_near, rms, with_gradients
from .test_streams import layer_norm

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "exact_convolutions")
IMAGE = 2, 32, 6, 10


def saved_by(function, tensors):
    """Checks the compiled function against eager torch, and returns the tensors that it saves."""
    compiled = torch.compile(function, backend="cutenorm", fullgraph=True, options={"force_layout_optimization": True})
    assert_near(with_gradients(compiled, tensors), with_gradients(function, tensors), 1e-4)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        assert compiled(*tensors).stride() == function(*[each.detach() for each in tensors]).stride()
    return saved


def permuted_image(x, kernel, matrix):
    """ConvNeXt's."""
    rows = layer_norm(F.conv2d(x, kernel).permute(0, 2, 3, 1))
    return F.conv2d((rows @ matrix).permute(0, 3, 1, 2).contiguous(), kernel).flatten()


def heads(x, kernel, matrix):
    """A UNet's attention with a QK-norm."""
    q = (F.conv2d(x, kernel).flatten(2).mT @ matrix).unflatten(-1, (2, -1)).transpose(1, 2)
    return F.conv2d(rms(q).mT.reshape(x.shape), kernel).flatten()


@pytest.mark.parametrize("function", long_except([permuted_image], [permuted_image, heads]))
def test_rows_between_convolutions_are_saved_as_rows(device, function):
    shapes = IMAGE, (32, 32, 1, 1), (32, 32)
    saved = saved_by(function, [randn(*shape, device=device, dtype=FP32, grad=True) for shape in shapes])
    rows = [each for each in saved if each.shape in ((2, 6, 10, 32), (2, 2, 60, 16))]
    assert rows and all(each.stride(-1) == 1 for each in rows)


def scaled_layers(x, kernel, scale):
    """PoolFormer's. The scale's gradient needs each branch, and the first norm the stream's start."""
    x = F.conv2d(x, kernel)
    for _ in range(3):
        x = x + scale * F.conv2d(F.group_norm(x, 1), kernel)
    return x.flatten()


def test_only_the_first_sum_of_a_scaled_stream_is_recomputed(device):
    tensors = [randn(*shape, device=device, dtype=FP32, grad=True) for shape in (IMAGE, (32, 32, 1, 1), (32, 1, 1))]
    images = [each for each in saved_by(scaled_layers, tensors) if each.shape == IMAGE]
    # These are x, the stream's start, each layer's normalised image and branch, and the second sum.
    assert len(images) == 2 + 3 * 2 + 1
