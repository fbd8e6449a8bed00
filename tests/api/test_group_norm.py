"""group_norm against float64: layouts, shapes, options, hard values and bad arguments."""

import gc
from functools import partial

import pytest
import torch

import cutenorm
from cutenorm.commands.accuracy import Reference, expected_in_groups
from cutenorm.commands.timing import capture_stream
from cutenorm.planning.execution import recording
from cutenorm.specs.target import Target
from perf.blocks import Block
from perf.busy_card import time_beside
from perf.contenders import call_of

from ..helpers import BF16, DTYPES, FP16, FP32, assert_within_contract, kernels_of, laid_out, randn

FORMATS = ["contiguous", "channels last"]


def in_format(x, name):
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if name == "channels last" else x


def tensors_for(shape, device, layout="contiguous", dtype=BF16):
    images = {name: in_format(randn(*shape, device=device, dtype=dtype), layout) for name in ("x", "dy")}
    return images | {name: randn(shape[1], device=device, dtype=dtype) for name in ("weight", "bias")}


def run(tensors, groups, **options):
    leaves = {name: each.detach().requires_grad_() for name, each in tensors.items() if name != "dy"}
    y = cutenorm.group_norm(num_groups=groups, **leaves, **options)
    gradients = torch.autograd.grad(y, list(leaves.values()), tensors["dy"])
    return {"y": y} | {f"d{name}": each for name, each in zip(leaves, gradients, strict=True)}


def check(tensors, groups, **options):
    results, x = run(tensors, groups, **options), tensors["x"]
    assert results["y"].dtype == options.pop("out_dtype", x.dtype)
    assert results["y"].stride() == results["dx"].stride() == torch.empty_like(x).stride()
    expected = expected_in_groups(tensors, groups, Reference(True, 1e-5, **options))
    for name, result in results.items():
        assert_within_contract(result, expected[name], name)
    return results


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((5, 24), 3),
        ((2, 6, 1000), 2),
        ((2, 320, 8, 8), 32),
        ((1, 960, 12, 10), 32),
        ((2, 128, 3, 16, 24), 32),
        ((3, 30, 7, 9), 1),
        ((2, 35, 13, 5), 35),
        ((2, 1, 5, 8), 1),
        ((2, 64, 48, 48), 2),  # a cluster holds a slab
        ((2, 20, 210, 200), 2),  # none does
        ((1, 9, 331, 333), 1),
        ((700, 32, 3, 3), 32),  # a thread holds every pixel of a channel
        ((3, 320, 4, 4), 32),
        ((3, 128, 7, 7), 2),
        ((3, 64, 14, 14), 8),  # vectors divide a sample, but not a channel
        ((2, 24, 15999), 1),
        ((2, 8200, 3, 8), 2),  # a block holds a part of a group's channels
    ],
    ids=str,
)
def test_shapes(device, shape, groups, layout):
    check(tensors_for(shape, device, layout), groups, activation="silu")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize(
    "shape",
    [(2, 1280, 32, 32), (2, 320, 128, 128), (1, 128, 512, 512), (9, 256, 64, 64), (2500, 256, 3, 3), (150, 1024, 7, 7)],
    ids=str,
)
def test_a_models_shapes(shape, layout):
    check(tensors_for(shape, "cuda", layout), 32, activation="silu")


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("pixels", [64, 40000], ids=["on the chip", "spread"])
@pytest.mark.parametrize(("dtype", "other"), list(zip(DTYPES, DTYPES[1:] + DTYPES[:1], strict=True)), ids=str)
@pytest.mark.long
def test_mixed_dtypes_and_parameters_for_each_sample(device, dtype, other, pixels, layout):
    tensors = tensors_for((2, 24, pixels), device, layout, dtype)
    tensors |= {name: randn(2, 24, device=device, dtype=other) for name in ("weight", "pre_bias")}
    check(tensors | {"dy": tensors["dy"].to(other)}, 2, weight_offset=1.0, out_dtype=other)


@pytest.mark.parametrize("activation", [None, "gelu", "gelu_tanh", "relu"])
def test_activations_and_no_affine_parameters(device, activation):
    tensors = tensors_for((2, 32, 9, 8), device, "channels last")
    check({"x": tensors["x"], "dy": tensors["dy"], "pre_bias": tensors["bias"]}, 4, activation=activation)


@pytest.mark.parametrize("shape", [(37, 48), (5, 48, 1), (1, 48, 1, 1), (300, 1024, 1, 1)], ids=str)
def test_one_pixel(device, shape):
    tensors = tensors_for(shape, device) | {"pre_bias": randn(*shape[:2], device=device)}
    for groups in (1, 4):
        check(tensors, groups, activation="silu")


@pytest.mark.parametrize("height", [2, 9], ids=["few pixels", "slabs"])
@pytest.mark.parametrize("layout", ["offset", "slice", "every other", "swapped", "columns"])
def test_other_strides(device, layout, height):
    tensors = tensors_for((2, 16, height, 8), device)
    check({name: laid_out(each, layout) for name, each in tensors.items()}, 4)


@pytest.mark.parametrize("pixels", [9, 67], ids=["few", "with edges"])
def test_where_a_sample_starts_changes_no_bit(device, pixels):
    tensors = tensors_for((3, 16, pixels), device)
    aligned, moved = run(tensors, 4), run({name: laid_out(each, "offset") for name, each in tensors.items()}, 4)
    assert torch.equal(aligned["y"], moved["y"]) and torch.equal(aligned["dx"], moved["dx"])


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("shape", [(2, 16, 2, 8), (2, 16, 9, 8), (2, 16, 9, 9)], ids=str)
def test_a_gradient_in_another_layout(device, layout, shape):
    tensors = tensors_for(shape, device, layout)
    for dy in (
        *(in_format(tensors["dy"].contiguous(), each) for each in FORMATS),
        tensors["dy"][0, 0, 0, 0].expand(shape),
    ):
        check(tensors | {"dy": dy}, 4)


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("pixels", [9, 67, 500, 30000], ids=["few", "with edges", "on the chip", "spread"])
def test_hard_values(device, layout, pixels):
    tensors = tensors_for((5, 16, pixels), device, layout, FP32)
    x = tensors["x"]
    x[0].mul_(0.01).add_(100)
    x[1, :, 0], x[2], x[3] = 1000, 7.3, 0
    y = check(tensors, 2)["y"]
    assert torch.equal(y[2:4], tensors["bias"][:, None].expand(2, -1, pixels))
    x[4, 7, -1] = torch.nan
    spoilt = run(tensors, 2)["y"]
    assert spoilt[4, :8].isnan().all() and torch.equal(spoilt[4, 8:], y[4, 8:]) and torch.equal(spoilt[:4], y[:4])


def test_fp16_squares_do_not_overflow(device):
    x = torch.tensor([60000, -60000], dtype=FP16, device=device).repeat(2, 8, 32)
    assert torch.equal(cutenorm.group_norm(x, 2), x.sign())


@pytest.mark.parametrize("layout", FORMATS)
@pytest.mark.parametrize("pixels", [9, 67, 900, 30000], ids=["few", "with edges", "on the chip", "spread"])
def test_a_samples_bits_depend_on_no_other_and_repeat(device, layout, pixels):
    tensors = tensors_for((5, 20, pixels), device, layout, FP32)
    whole, again = run(tensors, 2), run(tensors, 2)
    assert all(torch.equal(whole[name], again[name]) for name in whole)
    for part in (slice(3, 4), slice(1, 3)):
        some = run(tensors | {name: tensors[name][part] for name in ("x", "dy")}, 2)
        assert torch.equal(some["y"], whole["y"][part]) and torch.equal(some["dx"], whole["dx"][part])


@pytest.mark.parametrize("shape", [(0, 8, 4), (2, 8, 0), (2, 0, 4)], ids=str)
def test_empty(device, shape):
    results = run(tensors_for(shape, device), 4)
    assert results["y"].shape == results["dx"].shape == shape and not results["dweight"].any()


def test_it_saves_x_the_parameters_and_the_statistics(device):
    x, _, weight, bias = (each.requires_grad_() for each in tensors_for((3, 16, 40), device).values())
    y = cutenorm.group_norm(x, 4, weight, bias, activation="silu")
    saved = y.grad_fn.saved_tensors
    assert sorted(tuple(each.shape) for each in saved) == [(3, 4), (3, 4), (3, 16, 40), (16,), (16,)]
    assert saved[0].data_ptr() == x.data_ptr()


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda t: {"num_groups": 3}, "num_groups"),
        (lambda t: {"num_groups": 0}, "num_groups"),
        (lambda t: {"num_groups": 2.0}, "num_groups"),
        (lambda t: {"x": t["x"][0, 0]}, "x must be"),
        (lambda t: {"x": t["x"].int()}, "x's dtype"),
        (lambda t: {"x": None}, "x"),
        (lambda t: {"x": t["x"][:1, :1].expand(1, 2**24 + 2, 8)}, "the limit is"),
        (lambda t: {"weight": t["weight"][:4]}, "weight"),
        (lambda t: {"weight": t["weight"].to("meta")}, "weight"),
        (lambda t: {"bias": t["x"]}, "bias"),
        (lambda t: {"pre_bias": t["weight"].expand(3, -1)}, "pre_bias"),
        (lambda t: {"eps": -1.0}, "eps"),
        (lambda t: {"activation": "swish"}, "activation"),
        (lambda t: {"out_dtype": torch.int8}, "out_dtype"),
        (lambda t: {"weight": None, "weight_offset": 1.0}, "weight_offset"),
    ],
)
def test_bad_arguments_are_named(device, change, name):
    given = {key: each for key, each in tensors_for((2, 8, 8), device).items() if key != "dy"} | {"num_groups": 2}
    cutenorm.group_norm(**given)
    with pytest.raises((TypeError, ValueError), match=name):
        cutenorm.group_norm(**given | change(given))


def variants_for(shape, layout, arch="sm_90"):
    with recording(Target.named(arch)) as recorder:
        run(tensors_for(shape, "meta", layout), 32, activation="silu")
    return list(recorder.fastest)


@pytest.mark.parametrize("layout", FORMATS)
def test_a_larger_image_or_batch_needs_no_other_kernel(layout):
    assert variants_for((1, 128, 512, 512), layout) == variants_for((7, 128, 1024, 1536), layout)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", FORMATS)
def test_launches_and_workspace(layout):
    def memory_beside_results(side):
        tensors = tensors_for((1, 128, side, 1024), "cuda", layout)
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        results = run(tensors, 32)
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() + 0 * len(results)

    assert memory_beside_results(2560) <= memory_beside_results(256) < 2**21
    small, large = (tensors_for(shape, "cuda", layout)["x"] for shape in ((2, 1280, 32, 32), (1, 128, 512, 512)))
    launches = [len(kernels_of(partial(cutenorm.group_norm, x, 32))) for x in (small, large)]
    assert launches == [1, 2 if layout == "contiguous" else 3]  # the third merges the many blocks' states


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.parametrize(
    ("shape", "layout"), [((2**17 + 1, 32, 1024), "channels last"), ((1, 2, 2**31 + 2**20), "contiguous")], ids=str
)
def test_more_than_2_to_the_32_elements(shape, layout):
    """A pattern that repeats has the statistics of one period."""
    small = tensors_for((1, shape[1], 1024), "cuda", layout)
    repeats = (shape[0], 1, shape[2] // 1024)
    results = run(small | {name: in_format(small[name].repeat(repeats), layout) for name in ("x", "dy")}, 2)
    expected = expected_in_groups(small, 2, Reference(True, 1e-5))
    for name in ("y", "dx"):
        for part in (results[name][:1, :, :1024], results[name][-1:, :, -1024:]):
            assert_within_contract(part, expected[name], name)
    wanted = expected["dweight"].value * repeats[0] * repeats[2]
    torch.testing.assert_close(results["dweight"].double(), wanted, rtol=2**-8, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 256, 64, 64), (2, 320, 128, 128)], ids=["in clusters", "spread"])
def test_it_ends_while_another_stream_holds_half_of_the_sms(shape):
    """The holder lets go after four seconds, so a block that waited for it would show in the time."""
    held = torch.cuda.get_device_properties().multi_processor_count // 2
    with torch.cuda.stream(capture_stream()):
        calls = [call_of(Block(op, shape), "cuda") for op in ("group_norm_last", "group_norm_last_bwd")]
        assert max(time_beside(calls, held)) < 1e6


@pytest.mark.gpu
@pytest.mark.parametrize("layout", FORMATS)
def test_images_that_grow_from_call_to_call(layout):
    """They share a kernel, and each needs more shared memory than the one before."""
    for side in (16, 18, 31, 50, 16):
        check(tensors_for((2, 32, side, 8), "cuda", layout), 4)
