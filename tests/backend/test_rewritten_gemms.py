"""`enable(rewrite_gemms=True)`."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import cutenorm
from cutenorm.backend import fusing, inductor_pass
from perf.blocks import llama_norm

from ..helpers import BF16, FP32, randn
from .test_backend import assert_near

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
WIDTH, INNER, OPS = 64, 1024, torch.ops.cutenorm


@pytest.fixture(autouse=True)
def wide_products_on_the_cpu():
    """torch has the product with fp32 results only for CUDA."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("bmm.dtype", lambda first, second, dtype: first.to(dtype) @ second.to(dtype), "CPU")
    yield
    library._destroy()


def layers(x, up, down, weight, bias=None):
    stream = x * 2
    for _ in range(3):
        stream = stream + F.linear(F.linear(llama_norm(stream, weight), up).relu(), down, bias)
    return llama_norm(stream, weight)


def tensors_for(rows, device, dtype=BF16):
    shapes = {(1, rows, WIDTH): 1, (INNER, WIDTH): WIDTH**-0.5, (WIDTH, INNER): INNER**-0.5, (WIDTH,): 1}
    return [randn(*shape, device=device, dtype=dtype) * scale for shape, scale in shapes.items()]


def rewrites(function, *tensors, **options):
    """Returns the counts of products that are split, and that are added in place."""

    def backend(module, examples):
        fusing.fuse_norms(module.graph, fusing.ALL_DEVICES, rewrite_gemms=True)
        module.recompile()
        targets.extend(node.target for node in module.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(module, examples)

    targets, before = [], [each.clone() for each in tensors]
    torch.compiler.reset()
    actual, wanted = torch.compile(function, backend=backend, fullgraph=True, **options)(*tensors), function(*tensors)
    assert_near(*([each] if isinstance(each, torch.Tensor) else each for each in (actual, wanted)), 2**-6)
    assert all(map(torch.equal, tensors, before))
    return targets.count(OPS._product_in_halves.default), targets.count(OPS._add_product.default)


@pytest.mark.parametrize(("rows", "counts"), [(1, (3, 0)), (16, (3, 0)), (200, (0, 0)), (2048, (0, 3))])
def test_the_rewrite_follows_the_row_count(device, rows, counts):
    assert rewrites(layers, *tensors_for(rows, device)) == counts


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_need_not_be_frozen(device, mode):
    for rows, counts in ((4, (3, 0)), (2048, (0, 3))):
        x, *weights = tensors_for(rows, device)
        weights = [*map(torch.nn.Parameter, weights)]
        with mode():
            assert rewrites(layers, x.clone(), *weights) == counts
        assert rewrites(layers, x, *weights) == (0, 0)


def test_a_product_does_not_move_out_of_no_grad():
    def function(x, up, down, weight):
        with torch.no_grad():
            stream, product = x * 2, F.linear(F.linear(x, up), down)
        return llama_norm(stream + product, weight)

    x, up, down, weight = tensors_for(2048, "cpu")
    assert rewrites(function, x, up, down.requires_grad_(), weight) == (0, 0)


@pytest.mark.parametrize(("rows", "width", "count"), [(16, 4096, 1), (32, 4096, 0), (1, 8192, 0)])
def test_a_wide_layer_is_not_split(rows, width, count):
    x, matrix = randn(rows, INNER, device="cpu"), randn(width, INNER, device="cpu")
    assert rewrites(lambda x, matrix: F.rms_norm(F.linear(x, matrix), (width,)), x, matrix) == (count, 0)


def test_a_bias_joins_the_parts_and_stops_the_add():
    bias = randn(WIDTH, device="cpu")
    assert [rewrites(layers, *tensors_for(rows, "cpu"), bias) for rows in (4, 2048)] == [(3, 0), (0, 0)]


def test_training_fp32_and_changing_row_counts_are_left_alone():
    x, *weights = tensors_for(4, "cpu")
    assert rewrites(layers, x.clone().requires_grad_(), *weights) == (0, 0)
    assert rewrites(layers, *tensors_for(4, "cpu", FP32)) == (0, 0)
    torch._dynamo.mark_dynamic(x, 1)
    assert rewrites(layers, x, *weights) == (0, 0)


def test_a_stream_that_is_still_needed_is_not_added_to():
    def read_later(x, up, down, weight):
        stream = x * 2
        return llama_norm(stream + F.linear(F.linear(x, up), down), weight), stream

    def an_argument(x, up, down, weight):
        return llama_norm(x + F.linear(F.linear(x, up), down), weight)

    assert [rewrites(each, *tensors_for(2048, "cpu")) for each in (read_later, an_argument)] == [(0, 0)] * 2


@pytest.mark.long
def test_inductor_adds_in_place_and_only_when_asked(device, monkeypatch):
    monkeypatch.setattr(inductor_pass, "ENABLED_DEVICES", (device,))
    tensors = tensors_for(2048, device)
    for is_asked in (True, False):
        torch.compiler.reset()
        with cutenorm.enable(rewrite_gemms=is_asked):
            actual, (code,) = run_and_get_code(torch.compile(layers), *tensors)
        assert_near([actual], [layers(*tensors)], 2**-6)
        calls = [line for line in code.splitlines() if line.strip().startswith("torch.ops.cutenorm._add_product_")]
        assert len(calls) == 3 * is_asked and len({each.split("(")[1].split(",")[0] for each in calls}) == is_asked


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16])
def test_a_captured_step_sums_the_parts_in_the_norm(rows):
    tensors = tensors_for(rows, "cuda")
    with cutenorm.enable(rewrite_gemms=True):
        compiled = torch.compile(layers, mode="reduce-overhead")
        _, (code,) = run_and_get_code(compiled, *tensors)
    for _ in range(3):
        assert_near([compiled(*tensors)], [layers(*tensors)], 2**-6)
    assert code.count("= torch.ops.cutenorm._product_in_halves.default(") == 3 and "cutenorm_calls" in code


@pytest.mark.gpu
def test_a_single_row_is_not_copied_for_its_product():
    x, weight = randn(INNER, device="cuda").as_strided((1, 1, INNER), (0, 0, 1)), randn(WIDTH, INNER, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        parts = OPS._product_in_halves(x, weight)
    assert not any(each.name == "aten::copy_" for each in profile.events())
    assert_near([parts.sum(0).to(BF16)], [F.linear(x, weight)], 2**-6)


def test_the_option_is_a_flag():
    with pytest.raises(TypeError, match="rewrite_gemms"):
        cutenorm.enable(rewrite_gemms="yes")
