"""GroupNorm with the rest of PyTorch, as a drop-in, and through `fuse`."""

import io
import json

import pytest
import torch
import torch.nn.functional as F

import cutenorm
from cutenorm import FusionError, fuse
from cutenorm.tracing import cache

from ..api.test_group_norm import FORMATS, in_format
from ..helpers import BF16, DTYPES, FP32, kernels_of, python, randn
from ..tracing.test_fuse import assert_like_eager, gradients
from .test_pytorch import outputs_and_gradients

# In another process, because importing torch's test suite changes its global settings.
OPINFO_SAMPLES = """
    import inspect, json, torch
    from torch.testing._internal.common_methods_invocations import op_db
    (info,) = [each for each in op_db if each.name == "nn.functional.group_norm"]
    found = []
    for sample in info.sample_inputs("cpu", torch.float32):
        bound = inspect.signature(torch.nn.functional.group_norm).bind(sample.input, *sample.args, **sample.kwargs)
        bound.apply_defaults()
        x, groups, weight, bias, eps = bound.args
        found.append([x.shape, groups, [weight is not None, bias is not None], eps])
    print(json.dumps(found))
"""


def tensors_for(device, dtype=FP32, samples=3, side=6, layout="contiguous"):
    x = in_format(randn(samples, 24, side, 8, device=device, dtype=dtype), layout)
    others = [randn(*shape, device=device, dtype=dtype) for shape in ((24,), (24,), (samples, 24))]
    return [each.requires_grad_() for each in (x, *others)]


def ours(x, weight, bias, embedding):
    return (cutenorm.group_norm(x, 4, weight, bias, activation="silu", pre_bias=embedding),)


def theirs(x, weight, bias, embedding):
    return (F.silu(F.group_norm(x + embedding[:, :, None, None], 4, weight, bias)),)


def test_the_op(device):
    x, weight, bias, embedding = tensors_for(device, BF16, layout="channels last")
    op, keywords = torch.ops.cutenorm.group_norm.default, {"activation": "silu", "pre_bias": embedding}
    assert set(torch.library.opcheck(op, (x, 4, weight, bias), keywords).values()) == {"SUCCESS"}
    assert torch.equal(op(x, 4, weight, bias, **keywords), ours(x, weight, bias, embedding)[0])


@pytest.mark.parametrize("affine", [True, False])
def test_the_module_is_torchs_under_autocast_too(device, affine):
    modules = [library.GroupNorm(4, 24, affine=affine, device=device) for library in (cutenorm.nn, torch.nn)]
    for parameter in modules[1].parameters():
        torch.nn.init.normal_(parameter)
    modules[0].load_state_dict(modules[1].state_dict())
    x = tensors_for(device)[0]
    torch.testing.assert_close(*(module(x) for module in modules), check_stride=True)
    with torch.autocast(device, BF16):
        torch.testing.assert_close(*(module(x.bfloat16()) for module in modules))
    with pytest.raises(RuntimeError, match=r"num_groups.*input"):
        modules[0](x[:, :23])


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.long
def test_torchs_own_samples(device, dtype):
    samples = json.loads(python(OPINFO_SAMPLES).splitlines()[-1])
    assert len(samples) > 10
    for shape, groups, has_parameters, eps in samples:
        x = randn(*shape, device=device, dtype=dtype, grad=True)
        given = [
            x,
            *(randn(shape[1], device=device, dtype=dtype, grad=True) if has else None for has in has_parameters),
        ]
        exact = [None if each is None else each.detach().double().requires_grad_() for each in given]
        y = cutenorm.nn.functional.group_norm(x, groups, *given[1:], eps)
        wanted, dy = F.group_norm(exact[0], groups, *exact[1:], eps), torch.randn_like(y)
        torch.testing.assert_close(y, wanted.to(dtype), equal_nan=True)
        if wanted.isfinite().all() and x.numel():
            y.backward(dy), wanted.backward(dy.double())
            pairs = [
                (own.grad, other.grad.to(dtype)) for own, other in zip(given, exact, strict=True) if own is not None
            ]
            torch.testing.assert_close(*zip(*pairs, strict=True))


@pytest.mark.parametrize("layout", FORMATS)
def test_compile_with_changing_sizes(device, layout):
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True)
    for index, (samples, side) in enumerate([(3, 6), (5, 7), (2, 300)]):
        tensors = tensors_for(device, FP32, samples, side, layout)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            results = [outputs_and_gradients(each, tensors) for each in (compiled, ours)]
        torch.testing.assert_close(*results, check_stride=True)


def test_export(device):
    class Block(torch.nn.Module):
        forward = staticmethod(ours)

    batch, file = {0: torch.export.Dim("batch")}, io.BytesIO()
    example = tuple(tensors_for(device))
    torch.export.save(torch.export.export(Block(), example, dynamic_shapes=(batch, None, None, batch)), file)
    tensors = tensors_for(device, samples=5)
    torch.testing.assert_close(
        *(outputs_and_gradients(each, tensors) for each in (torch.export.load(file).module(), ours))
    )


@pytest.mark.parametrize("axes", [(0, None, None, None), (1, 0, None, 0), (None, None, 0, None)], ids=str)
def test_vmap_and_per_sample_gradients(device, axes):
    tensors = [
        each if axis is None else torch.stack([each, each.sin()], axis)
        for each, axis in zip(tensors_for(device), axes, strict=True)
    ]

    def results(norm):
        gradient = torch.func.grad(lambda *all: norm(*all)[0].sin().sum(), argnums=(0, 1, 2, 3))
        return torch.vmap(norm, axes)(*tensors), torch.vmap(gradient, axes)(*tensors)

    torch.testing.assert_close(results(ours), results(theirs), rtol=1e-4, atol=1e-4)


def test_derivatives_against_finite_differences():
    tensors = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 8, 2, 1), (8,), (8,), (2, 8))
    ]
    assert torch.autograd.gradcheck(ours, tensors, check_batched_grad=True) and torch.autograd.gradgradcheck(
        ours, tensors
    )


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("side", [6, 5000], ids=["on the chip", "spread"])
def test_double_backward(device, layout, side):
    def penalty_gradients(norm, tensors):
        (dx,) = torch.autograd.grad(norm(*tensors)[0].sin().sum(), tensors[0], create_graph=True)
        return torch.autograd.grad(dx.square().sum(), tensors)

    tensors = tensors_for(device, FP32, 1, side, layout)
    exact = penalty_gradients(theirs, [each.double().contiguous() for each in tensors])
    for own, wanted in zip(penalty_gradients(ours, tensors), exact, strict=True):
        assert (own - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("side", [6, 5000], ids=["on the chip", "spread"])
def test_cuda_graphs(side):
    tensors = tensors_for("cuda", side=side, layout="channels last")
    graphed = torch.cuda.make_graphed_callables(ours, tuple(tensors_for("cuda", side=side, layout="channels last")))
    torch.testing.assert_close(*(outputs_and_gradients(each, tensors) for each in (graphed, ours)), rtol=0, atol=0)


def modulated(x, weight, bias, embedding):
    scale, shift = embedding[:, :, None, None], bias[:, None, None]
    return F.silu(F.group_norm(x, 6, 1 + weight) * (1 + scale) + shift)


BLOCKS = {
    "a UNet's": lambda *tensors: theirs(*tensors)[0],
    "modulated": modulated,
    "instance norm": lambda x, weight, bias, embedding: F.relu(F.instance_norm(x, weight=weight, bias=bias)) + x,
    "with its input": lambda x, w, b, e: (F.group_norm(h := x * e[:, :1, None, None], 2, w, b), h),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", BLOCKS)
def test_fuse_has_eagers_bits(device, name, dtype):
    tensors = tensors_for(device, dtype, samples=8)
    assert_like_eager(fuse(BLOCKS[name])(*tensors), BLOCKS[name](*tensors))


@pytest.mark.parametrize("name", BLOCKS)
def test_fuses_gradients_and_layout(device, name):
    tensors = tensors_for(device, layout="channels last")
    wanted = gradients(BLOCKS[name], tensors)
    for own, other in zip(gradients(fuse(BLOCKS[name]), tensors), wanted, strict=True):
        assert own is other is None or (own - other).norm() < 1e-5 * max(other.norm(), 100)
    results = fuse(BLOCKS[name])(*tensors)
    assert (results[0] if isinstance(results, tuple) else results).stride() == tensors[0].stride()


def test_fuse_traces_no_new_image_size(device, monkeypatch):
    traces, function, real = [], fuse(BLOCKS["a UNet's"]), cache.attempt
    monkeypatch.setattr(cache, "attempt", lambda *arguments: traces.append(arguments) or real(*arguments))
    counts = [function(*tensors_for(device, samples=size, side=size + 1)) is None or len(traces) for size in (2, 3, 5)]
    assert counts[0] == counts[-1]
    assert device == "cpu" or len(kernels_of(lambda tensors=tensors_for(device): function(*tensors))) == 1  # noqa: B008


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("one value for all of its pixels", lambda x, w: F.group_norm(x, 4) * w[:8]),
        ("after a norm over groups", lambda x, w: F.rms_norm(F.group_norm(x, 4), (8,))),
        ("after a reduction over other elements", lambda x, w: F.group_norm(F.group_norm(x, 4), 2)),
        ("running statistics", lambda x, w: F.instance_norm(x, w, w)),
        ("no dropout beside", lambda x, w: F.dropout(F.group_norm(x, 4))),
    ],
)
def test_what_fuse_cannot_take_is_named(message, function):
    with pytest.raises(FusionError, match=message):
        fuse(function)(*tensors_for("cpu")[:2])


@pytest.mark.parametrize(
    ("shape", "weight", "name"), [((1, 6, 1, 1), (6,), "input"), ((1, 6), (6,), "input"), ((2, 6, 3), (2, 6), "weight")]
)
def test_the_drop_in_refuses_what_torch_does(device, shape, weight, name):
    x, weight = randn(*shape, device=device), randn(*weight, device=device)
    cutenorm.nn.functional.group_norm(randn(2, *shape[1:], device=device), 6, weight.flatten()[:6])
    with pytest.raises((ValueError, RuntimeError)) as refusal:
        F.group_norm(x, 6, weight)
    with pytest.raises(refusal.type, match=name):
        cutenorm.nn.functional.group_norm(x, 6, weight)


def test_a_group_norm_after_frozen_layers(device):
    theirs, x = torch.nn.GroupNorm(2, 4, device=device), randn(3, 4, 5, 6, device=device, dtype=FP32)
    gradients = [
        torch.autograd.grad(norm(x), list(norm.parameters()), x.sin())
        for norm in (cutenorm.nn.GroupNorm(2, 4, device=device), theirs)
    ]
    torch.testing.assert_close(*gradients)
