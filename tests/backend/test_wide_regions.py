"""The pass on norms whose neighbours join, pad, sum a short axis or assign to slices, and on whole tiny models."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from perf.model_blocks import rotate_half
from scripts import sweep_models
from scripts.tiny_models import TINY_MODELS

from ..helpers import FP32, long_except, randn
from ..tracing.test_wide_formulas import SHAPES, assert_near, case, rms, with_gradients
from .test_backend import fusing_backend

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
# The pass gives each of these norms a launch, since the two share no tensor.
LAUNCHES = {"two_widths": 2}


def compiled(function, formulas):
    return torch.compile(function, backend=fusing_backend(formulas), fullgraph=True)


def keeping_graphs(graphs, formulas):
    def backend(module, examples):
        graphs.append(module.graph)
        return fusing_backend(formulas)(module, examples)

    return backend


@pytest.mark.parametrize("name", long_except(["joined_rope", "cached_pad", "experts", "lone_rope"], SHAPES))
def test_each_of_the_races_model_blocks_is_taken(device, name):
    function, tensors = case(name, device, FP32)
    with torch.no_grad():
        actual, wanted = compiled(function, formulas := [])(*tensors), function(*tensors)
    torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-4)
    assert len(formulas) == LAUNCHES.get(name, 1)


@pytest.mark.parametrize("dynamic", long_except([False], [False, True]))
def test_the_streams_of_a_hyper_connection_are_mixed_in_the_kernel(device, dynamic):
    (function, tensors), backend = case("hyper_connection", device, FP32), keeping_graphs(graphs := [], [])
    actual = with_gradients(torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic), tensors)
    assert_near(actual, with_gradients(function, tensors), 1e-5)
    assert not graphs[0].find_nodes(op="call_function", target=operator.matmul)


def test_a_repeated_pads_gradients_are_folded_in_one_op(device):
    function, tensors = case("repeated_pad", device, FP32)
    run = torch.compile(function, backend="cutenorm", fullgraph=True)
    actual, (_, backward) = run_and_get_code(with_gradients, run, tensors)
    assert_near(actual, with_gradients(function, tensors), 1e-4)
    assert "cutenorm._fold" in backward


@pytest.mark.parametrize("is_transposed", [True, False])
def test_a_cat_that_transposes_its_patches_leaves_its_norm_to_inductor(device, is_transposed):
    def function(patches, token, positions, matrix):
        x = torch.cat([token.expand(len(patches), -1, -1), patches], 1) + positions
        return x + F.layer_norm(x, (64,)) @ matrix

    shapes = (2, 64, 16), (1, 1, 64), (1, 17, 64), (64, 64)
    patches, *others = (randn(*shape, device=device, dtype=FP32) for shape in shapes)
    tensors = [patches.mT if is_transposed else patches.mT.contiguous(), *others]
    torch.testing.assert_close(compiled(function, formulas := [])(*tensors), function(*tensors), rtol=1e-4, atol=1e-4)
    assert len(formulas) == (not is_transposed)


def filled(x, cos, sin):
    n = rms(x)
    first, second = n.unflatten(-1, (-1, 2)).unbind(-1)
    out = torch.empty_like(n)
    out[..., 0::2] = first * cos[..., 0::2] - second * sin[..., 1::2]
    out[..., 1::2] = first * sin[..., 1::2] + second * cos[..., 0::2]
    return out.type_as(n)


def later_rows_replaced(x, cos, sin):
    n = F.layer_norm(x, x.shape[-1:])
    n[:, 3:] = n[:, 3:] * cos[3:] + rotate_half(n[:, 3:]) * sin[3:]
    return n


@pytest.mark.parametrize("function", [filled, later_rows_replaced])
def test_a_rotation_by_assignments_is_one_launch_with_one_result(device, function):
    x = randn(2, 9, 4, 32, device=device, dtype=FP32, grad=True)
    tensors = [x, *randn(2, 9, 1, 32, device=device, dtype=FP32)]
    actual = with_gradients(compiled(function, formulas := []), tensors)
    assert_near(actual, with_gradients(function, tensors), 1e-5)
    assert [formula.result_count for formula in formulas] == [1]


def test_an_assignment_that_a_view_can_see_stays_in_place():
    def function(x, cos, sin):
        n = rms(x)
        seen = n[:, 2:5]
        n[:, 3:] = n[:, 3:] * cos[3:] + rotate_half(n[:, 3:]) * sin[3:]
        return n * 2, seen * 2

    tensors = [randn(2, 9, 4, 32, device="cpu", dtype=FP32), *randn(2, 9, 1, 32, device="cpu", dtype=FP32)]
    torch.testing.assert_close(compiled(function, [])(*tensors), function(*tensors))


def test_all_layers_share_the_views_of_a_complex_table():
    def layers(x, weight, table):
        for _ in range(3):
            pairs = torch.view_as_complex(rms(x @ weight).unflatten(-1, (-1, 2)))
            x = torch.view_as_real(pairs * table.unsqueeze(1)).flatten(-2)
        return x

    backend = keeping_graphs(graphs := [], formulas := [])
    tensors = torch.randn(9, 4, 32), torch.randn(32, 32), torch.randn(9, 16, dtype=torch.complex64)
    assert_near([torch.compile(layers, backend=backend)(*tensors)], [layers(*tensors)], 1e-5)
    assert len(formulas) == 3 and sum("view_as_real" in str(node.target) for node in graphs[0].nodes) == 1


@pytest.mark.long
@pytest.mark.parametrize("mode", sweep_models.MODES)
def test_a_tiny_model_in_each_mode_of_the_sweep(device, mode):
    trial = sweep_models.run_trial("qwen3", mode, device, "aot_eager")
    assert not trial.problem and sum(bool(each.ops) for each in trial.counted) >= 0.8 * len(trial.counted) > 0


def test_the_sweep_notices_a_wrong_result(monkeypatch):
    def with_a_fault(module, devices):
        module.graph.find_nodes(op="call_function", target=torch.rsqrt)[-1].target = torch.sqrt
        module.recompile()
        return []

    monkeypatch.setattr(sweep_models, "fuse_module", with_a_fault)
    assert len(TINY_MODELS) >= 40
    assert "output is off" in sweep_models.run_trial("llama", "inference", "cpu", "eager").problem


def test_a_slice_of_a_dynamic_shape_is_no_barrier(device):
    tensors = randn(2, 3, 5, 32, device=device, dtype=FP32).unbind()

    def function(x, residual):
        return rms(total := x + residual), total

    actual = torch.compile(function, backend=fusing_backend(formulas := []), dynamic=True)(*tensors)
    assert_near(actual, function(*tensors), 1e-5)
    assert [formula.result_count for formula in formulas] == [2]


def test_the_views_of_a_dropout_that_is_off_stay_views(device):
    def function(x, text, matrix):
        part = F.dropout(torch.cat([text, x], 1) @ matrix, 0.1, training=False)[:, text.size(1) :]
        return rms(total := x + part) @ matrix, total

    tensors = [randn(*shape, device=device, dtype=FP32, grad=True) for shape in ((2, 5, 64), (2, 3, 64), (64, 64))]
    run = torch.compile(function, backend=fusing_backend(formulas := []), fullgraph=True, dynamic=True)
    assert_near(with_gradients(run, tensors), with_gradients(function, tensors), 1e-4)
    assert len(formulas) == 1


@pytest.mark.parametrize("sizes", [(3, 5), (3, 5, 4)])
def test_the_parts_of_a_split_share_a_gradient_only_if_the_kernel_reads_them_all(device, sizes):
    def function(joint, text, x):
        first, second, *rest = joint.split(sizes, 1)
        return torch.cat([rms(text + first), rms(x + second)], 1), *(each.cumsum(1) for each in rest)

    tensors = [randn(2, tokens, 64, device=device, dtype=FP32, grad=True) for tokens in (sum(sizes), 3, 5)]
    run = torch.compile(function, backend=keeping_graphs(graphs := [], formulas := []), fullgraph=True)
    assert_near(with_gradients(run, tensors), with_gradients(function, tensors), 1e-4)
    assert len(formulas) == 1 and len(graphs[0].find_nodes(op="call_method", target="split")) == len(sizes) - 2


def test_two_sizes_that_a_guard_makes_equal_are_one_size(device):
    def function(x, table):
        return rms(x[:, ::2] + table[::3])

    run = torch.compile(function, backend=fusing_backend(formulas := []), fullgraph=True, dynamic=True)
    for tokens in (5, 7):
        tensors = [
            randn(*shape, device=device, dtype=FP32, grad=True) for shape in ((2, 2 * tokens, 64), (3 * tokens, 64))
        ]
        assert_near(with_gradients(run, tensors), with_gradients(function, tensors), 1e-4)
    assert len(formulas) == 1
