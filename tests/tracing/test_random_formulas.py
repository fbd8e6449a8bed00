"""Seeded random functions through `fuse`, against the same torch code in float64 under autograd."""

import random

import pytest
import torch
import torch.nn.functional as F

import cutenorm

from ..helpers import BF16, FP16, FP32, LAYOUTS, laid_out, long_except, randn

UNARY = [F.silu, torch.sigmoid, torch.tanh, F.gelu, lambda a: F.gelu(a, approximate="tanh"), torch.neg, F.relu]
UNARY += [lambda a: a * 0.37, lambda a: 1 + a, lambda a: 2.5 - a, lambda a: a / 3]
BINARY = [torch.add, torch.sub, torch.mul, lambda a, b: b - a, lambda a, b: a / (b * b + 1)]
NORMS = [
    lambda a: F.rms_norm(a, a.shape[-1:], eps=1e-3),
    lambda a: F.layer_norm(a, a.shape[-1:], eps=1e-3),
    lambda a: F.normalize(a, dim=-1),
    # On the CPU, torch's 16-bit rsqrt rounds once or twice, depending on an element's place in its tensor.
    lambda a: a * (torch.rsqrt if a.is_cuda else lambda b: 1 / b.sqrt())(a.square().mean(-1, keepdim=True) + 1e-3),
    lambda a: (d := a - a.mean(-1, keepdim=True)) / (d.pow(2).mean(-1, keepdim=True) + 1e-3).sqrt(),
]


def random_case(seed, device, dtypes):
    """A function, and its tensors. Any operand may broadcast along any axis."""
    pick = random.Random(seed)
    width = pick.choice([pick.randint(24, 300), 8 * pick.randint(3, 300), pick.randint(300, 5000), 128, 16384 + 8])
    shape = [pick.choice([1, 2, 5, 16] if width < 5000 else [1, 2, 3]) for _ in range(pick.randint(1, 3))] + [width]
    shapes, recipe, norms = [shape], [], pick.randint(1, 2)
    for kind in pick.sample(["norm"] * norms + ["step"] * (count := pick.randint(1, 6)), norms + count):
        if kind == "norm" or pick.random() < 0.35:
            recipe.append((pick.choice(NORMS if kind == "norm" else UNARY), None))
        elif pick.random() < 0.2:
            recipe.append((pick.choice(BINARY[:3:2]), -pick.randint(1, len(recipe) + 1)))  # an earlier value
        else:
            own = [pick.choice([size, 1]) for size in shape[:-1]] + [pick.choice([width, width, width, 1])]
            shapes.append(pick.choice([shape, [width], own, own[pick.randint(0, len(own)) :]]))
            recipe.append((pick.choice(BINARY), len(shapes) - 1))
    returned = sorted({len(recipe), *pick.sample(range(1, len(recipe) + 1), pick.randint(0, 2))})

    def function(*tensors):
        values = [tensors[0]]
        for step, other in recipe:
            values.append(
                step(values[-1], *([] if other is None else [values[other] if other < 0 else tensors[other]]))
            )
        return tuple(values[index] for index in returned)

    tensors = [randn(each, device=device, dtype=pick.choice(dtypes)) for each in shapes]
    tensors = [
        laid_out(each, pick.choice(LAYOUTS)) if each.dim() and pick.random() < 0.25 else each for each in tensors
    ]
    return function, [
        each.detach().requires_grad_(not index or pick.random() < 0.8) for index, each in enumerate(tensors)
    ]


def results(function, tensors, dtype=None):
    tensors = [each.detach().to(dtype or each.dtype).requires_grad_(each.requires_grad) for each in tensors]
    outputs = function(*tensors)
    incoming = [torch.arange(each.numel()).view(each.shape).sin().to(BF16).to(each) for each in outputs]
    return outputs, torch.autograd.grad(outputs, [each for each in tensors if each.requires_grad], incoming)


def assert_as_close_as_eager(ours, eager, exact, floor):
    """Within three times eager torch's own distance from float64, plus `floor` of the size that its terms give it.

    A sum over many elements may be a single number, for which eager's distance is a matter of luck.
    """
    size = max(1.0, *(each.square().mean().sqrt().item() for each in exact))
    for index, (own, theirs, wanted) in enumerate(zip(ours, eager, exact, strict=True)):
        assert (own.shape, own.dtype) == (theirs.shape, theirs.dtype)
        error, allowed = ((each - wanted).square().mean().sqrt().item() for each in (own, theirs))
        assert error <= 3 * allowed + floor * max(size, (exact[0].numel() / wanted.numel()) ** 0.5), f"result {index}"


def fused_eager_and_exact(function, tensors):
    fused = cutenorm.fuse(function)
    return results(fused, tensors), results(function, tensors), results(function, tensors, torch.float64)


@pytest.mark.parametrize("seed", range(60))
def test_fp32_values_and_gradients(device, seed):
    function, tensors = random_case(seed, device, [FP32])
    everything = fused_eager_and_exact(function, tensors)
    for ours, eager, exact in zip(*everything, strict=True):
        assert_as_close_as_eager(ours, eager, exact, 2**-18)


@pytest.mark.parametrize("seed", range(100, 160))
def test_16_bit_values_have_eagers_bits(device, seed):
    function, tensors = random_case(seed, device, [[BF16], [FP16], [BF16, BF16, FP32]][seed % 3])
    everything = fused_eager_and_exact(function, tensors)
    for ours, eager, exact in zip(*everything, strict=True):
        assert_as_close_as_eager(ours, eager, exact, 2**-8)
    for ours, eager in zip(everything[0][0], everything[1][0], strict=True):
        assert ours.dtype == FP32 or (ours == eager).float().mean() >= 0.99


@pytest.mark.parametrize("seed", long_except(range(200, 206), range(200, 230)))
def test_float64_on_the_cpu_is_torchs(seed):
    function, tensors = random_case(seed, "cpu", [torch.float64])
    torch.testing.assert_close(
        results(cutenorm.fuse(function), tensors), results(function, tensors), rtol=1e-9, atol=1e-9
    )
