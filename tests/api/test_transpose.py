import pytest
import torch

import cutenorm

from ..helpers import LAYOUTS, laid_out, randn


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32], ids=str)
@pytest.mark.parametrize(
    "shape",
    [(1, 1), (1, 300), (300, 1), (128, 256), (144, 400), (67, 131), (3, 2, 48, 272), (70000, 2, 3), (0, 4)],
    ids=str,
)
def test_shapes_and_element_sizes(device, dtype, shape):
    x = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype, device=device)
    y = cutenorm.transpose(x)
    assert y.is_contiguous() and torch.equal(y, x.mT)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32], ids=str)
def test_every_misalignment_of_rows_and_columns(device, dtype):
    values = torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, (400 * 400,), dtype=dtype, device=device)
    for extra in range(33):
        height, width = 250 + extra, 289 - 3 * extra
        x = values[extra:][: 2 * height * width].view(2, height, width)
        assert torch.equal(cutenorm.transpose(x), x.mT), extra


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(80, 144), (261, 141)], ids=str)
def test_views(device, layout, shape):
    x = laid_out(randn(3, 2, *shape, device=device), layout)
    assert torch.equal(cutenorm.transpose(x), x.mT)


def test_derivatives_and_transforms(device):
    x, dy = randn(2, 24, 40, device=device, grad=True), randn(2, 40, 24, device=device)
    assert torch.equal(torch.autograd.grad(torch.ops.cutenorm.transpose(x), x, dy)[0], dy.mT)
    assert torch.equal(torch.vmap(cutenorm.transpose, in_dims=1)(x), x.permute(1, 2, 0))
    assert torch.equal(torch.func.grad(lambda x: (cutenorm.transpose(x) * dy).sum())(x), dy.mT)
    assert torch.equal(torch.compile(cutenorm.transpose, fullgraph=True, backend="aot_eager")(x), x.mT)
    assert set(torch.library.opcheck(torch.ops.cutenorm.transpose.default, (x,)).values()) == {"SUCCESS"}
