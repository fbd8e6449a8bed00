"""Inputs in awkward layouts, and checks of a call against the contract."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import cutenorm
from cutenorm.commands.accuracy import Reference
from scripts.canaries import require_contract
from scripts.seeded_calls import LAYOUTS as LAYOUTS
from scripts.seeded_calls import laid_out as laid_out

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = [BF16, FP16, FP32]
ROOT = Path(__file__).parent.parent


def long_except(quick, values):
    """Returns `values` as a test's parameters, of which those outside `quick` run only with --long."""
    return [pytest.param(each, marks=() if each in quick else pytest.mark.long) for each in values]


def randn(*shape, device, dtype=BF16, grad=False):
    return torch.randn(*shape, device=device).to(dtype).requires_grad_(grad)


def assert_within_contract(actual, expected, name="result"):
    require_contract(name, actual, expected)


def assert_same_bits(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        assert (own.dtype, own.shape) == (other.dtype, other.shape)
        own, other = (each.view(torch.uint8) if each.element_size() == 1 else each for each in (own, other))
        assert torch.equal(own.cpu(), other.cpu())


def assert_same_results(ours, theirs):
    """Compares two implementations of one formula, element by element.

    They sum in other orders, so a rounding inside the formula now and then goes the other way.
    """
    ours, theirs = ([each] if isinstance(each, torch.Tensor) else each for each in (ours, theirs))
    for index, (own, other) in enumerate(zip(ours, theirs, strict=True)):
        assert (own.dtype, own.shape) == (other.dtype, other.shape)
        if own.element_size() == 1:
            assert (own.view(torch.uint8) != other.view(torch.uint8)).float().mean() < 2e-3, f"result {index}"
            continue
        own, other = own.detach().double(), other.detach().double()
        error, size = (own - other).abs(), other.square().mean().sqrt()
        assert error.norm() <= 2**-10 * other.norm(), f"result {index}"
        assert (error <= 2**-6 * (other.abs() + size)).all(), f"result {index}"


def call(center, tensors, eps=1e-5, **options):
    """The public function that takes these tensors. Returns y and sum by name."""
    named = {name: tensors[name] for name in ("weight", "bias", "gate") if name in tensors}
    if "residual" in tensors:
        function = cutenorm.add_layernorm if center else cutenorm.add_rmsnorm
        y, total = function(tensors["x"], tensors["residual"], eps=eps, **named, **options)
        return {"y": y, "sum": total}
    return {"y": (cutenorm.layernorm if center else cutenorm.rmsnorm)(tensors["x"], eps=eps, **named, **options)}


def run(center, tensors, eps=1e-5, **options):
    """The outputs, and with a dy among the tensors, the gradients of the others."""
    incoming = {name: tensors[f"d{name}"] for name in ("y", "sum") if f"d{name}" in tensors}
    leaves = {
        name: t.detach().requires_grad_(bool(incoming)) for name, t in tensors.items() if name not in ("dy", "dsum")
    }
    results = call(center, leaves, eps, **options)
    if incoming:
        gradients = torch.autograd.grad(
            [results[name] for name in incoming], list(leaves.values()), list(incoming.values())
        )
        results |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return results


def check(center, tensors, eps=1e-5, **options):
    results = run(center, tensors, eps, **options)
    assert results["y"].dtype == (options.pop("out_dtype", None) or tensors["x"].dtype)
    expected = Reference(center, eps, **options).expected(tensors)
    for name, result in results.items():
        assert_within_contract(result, expected[name], name)
    return results


def inputs(rows, width, device, dtype=BF16, names=("x", "weight")):
    leading = rows if isinstance(rows, tuple) else (rows,)
    shapes = {name: (width,) if name in ("weight", "bias") else (*leading, width) for name in names}
    return {name: randn(*shape, device=device, dtype=dtype) for name, shape in shapes.items()}


def kernels_of(function):
    """The names of the kernels that a call launches, once it is warm."""
    function()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def start_python(code, *arguments, **environment):
    command = [sys.executable, *(["-c", textwrap.dedent(code)] if code else []), *map(str, arguments)]
    variables = {**os.environ, **{name: str(value) for name, value in environment.items()}}
    return subprocess.Popen(
        command, env=variables, cwd=ROOT, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def finish(process, status=0):
    output = process.communicate(timeout=900)[0]
    assert process.returncode == status, output
    return output


def python(code, *arguments, status=0, **environment):
    return finish(start_python(code, *arguments, **environment), status)
