"""The named functions' steps around the norm: x_scale, dropout, no residual, and an activation."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import cutenorm
from cutenorm.commands.accuracy import Reference
from cutenorm.formula import philox
from cutenorm.formula.steps import ACTIVATIONS

from ..helpers import BF16, FP32, LAYOUTS, assert_within_contract, inputs, laid_out, long_except, randn
from .test_quantised import assert_quantised

both_norms = pytest.mark.parametrize("center", [False, True], ids=["rms", "layer"])


def mask_of(shape, p, device, seed=7, dtype=BF16, layout="dense"):
    torch.manual_seed(seed)
    ones = laid_out(torch.ones(shape, device=device, dtype=dtype), layout)
    return cutenorm.add_rmsnorm(ones, None, dropout_p=p)[1] != 0


def check_add(center, tensors, p=0.0, **options):
    leaves = {name: each.detach().requires_grad_() for name, each in tensors.items() if name not in ("dy", "dsum")}
    given = {"kept": mask_of(tensors["x"].shape, p, tensors["x"].device).double() / (1 - p)} if p else {}
    torch.manual_seed(7)
    function = cutenorm.add_layernorm if center else cutenorm.add_rmsnorm
    y, total = function(**{"residual": None} | leaves, eps=1e-5, dropout_p=p, **options)
    gradients = torch.autograd.grad([y, total], list(leaves.values()), [tensors["dy"], tensors["dsum"]])
    expected = Reference(center, 1e-5, **options).expected(tensors | given | {"stored": total})
    for name, result in zip(["y", "sum", *(f"d{name}" for name in leaves)], [y, total, *gradients], strict=True):
        assert_within_contract(result, expected[name], name)


@both_norms
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, center, activation):
    tensors = inputs(33, 520, device, names=("x", "residual", "weight", "bias", "dy", "dsum"))
    check_add(center, tensors | inputs(33, 520, device, names=["gate"] * center), activation=activation)
    tensors = inputs(33, 256, device, FP32, ("x", "weight", "bias"))
    tensors["bias"][:4] = torch.tensor([-200, -30, 30, 200])
    y, name = (
        Reference(center, 1e-5, activation=activation).expected(tensors)["y"],
        "layernorm" if center else "rmsnorm",
    )
    assert_within_contract(getattr(torch.ops.cutenorm, name)(**tensors, eps=1e-5, activation=activation), y)
    assert_quantised(*getattr(cutenorm, f"{name}_quant")(**tensors, eps=1e-5, activation=activation), y)


@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize("shape", [(200,), (3, 1, 200), (3, 21, 200), (3, 21, 1), (3, 1, 1), ()], ids=str)
def test_x_scale_broadcasts(device, shape, p):
    tensors = inputs((3, 21), 200, device, names=("x", "residual", "weight", "bias", "dy", "dsum"))
    check_add(True, tensors | {"x_scale": randn(shape, device=device)}, p)


@pytest.mark.parametrize(("width", "dtype"), [(17, BF16), (4097, BF16), (772, FP32), (2**18 + 8, BF16)], ids=str)
def test_dropout_on_every_path(device, width, dtype):
    check_add(False, inputs(3, width, device, dtype, ("x", "residual", "weight", "dy", "dsum")), 0.1)


@both_norms
@pytest.mark.parametrize("scaled", [False, True])
def test_no_residual(device, center, scaled):
    tensors = inputs(9, 256, device, names=("x", "weight", "dy", "dsum"))
    check_add(center, tensors | ({"x_scale": randn(256, device=device)} if scaled else {}))
    y, total = torch.ops.cutenorm.add_rmsnorm(tensors["x"], None, residual_dtype=FP32)
    assert total.dtype == FP32 and torch.equal(total, tensors["x"]) and y.dtype == BF16
    assert cutenorm.add_rmsnorm(tensors["x"], None)[1].data_ptr() != tensors["x"].data_ptr()


def test_another_axis_and_quantised_output(device):
    x, residual, scale = randn(2, 128, 6, device=device), randn(2, 128, 6, device=device), randn(128, device=device)
    torch.manual_seed(1)
    _, total = cutenorm.add_rmsnorm(x, residual, x_scale=scale, dropout_p=0.5, dim=1)
    torch.manual_seed(1)
    *_, rows = cutenorm.add_rmsnorm_quant(x.mT, residual.mT, x_scale=scale, dropout_p=0.5)
    assert torch.equal(total.mT, rows) and 0.4 < (total == residual).float().mean() < 0.6


def test_philox_gives_its_authors_known_answer(monkeypatch):
    monkeypatch.setattr(philox, "ROUNDS", 10)
    words = philox.philox(0, (0, 0), lambda word: word & philox.WORD, int)
    assert words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_dropouts_statistics(device, p):
    """Each figure is in standard deviations of what independent draws would give."""
    dropped = ~mask_of((1024, 1024), p, device)
    scores = (dropped.double() - p) / (p * (1 - p)) ** 0.5
    assert scores.mean().abs() * 1024 < 4.5
    for axis in (0, 1):
        assert 0.8 < (scores.mean(axis) * 32).var() < 1.2
        assert all((scores * scores.roll(shift, axis)).mean().abs() * 1024 < 4.5 for shift in (1, 2, 3, 4, 8, 256))
    again = ((~mask_of((1024, 1024), p, device, seed=8)).double() - p) / (p * (1 - p)) ** 0.5
    assert (scores * again).mean().abs() * 1024 < 4.5


def test_the_ends_of_dropouts_range(device):
    x = randn(4, 64, device=device)
    assert not cutenorm.add_rmsnorm(x, None, dropout_p=1.0)[1].any()
    assert torch.equal(cutenorm.add_rmsnorm(x, None, dropout_p=0)[1], x)
    assert cutenorm.add_rmsnorm(x[:0], None, dropout_p=0.5)[1].shape == (0, 64)


def test_a_mask_depends_on_the_seed_and_not_on_strides_or_dtype(device):
    wanted = mask_of((3, 5, 100), 0.5, device)
    assert all(torch.equal(mask_of((3, 5, 100), 0.5, device, layout=layout), wanted) for layout in LAYOUTS)
    assert torch.equal(mask_of((3, 5, 100), 0.5, device, dtype=FP32), wanted)
    assert not torch.equal(mask_of((3, 5, 100), 0.5, device, seed=8), wanted)


def post_norm(x, residual, weight):
    return cutenorm.add_layernorm(x, residual, weight, dropout_p=0.5)


def test_the_mask_is_not_saved(device):
    tensors, saved = (
        [each.requires_grad_() for each in inputs(8, 64, device, names=("x", "residual", "weight")).values()],
        [],
    )
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        post_norm(*tensors)
    assert saved.count((8, 64)) == 1


@pytest.mark.parametrize("how", long_except(["checkpoint"], ["checkpoint", "compile"]))
def test_the_backward_sees_the_forwards_mask(device, how):
    torch.compiler.reset()
    x, residual, weight = (
        each.requires_grad_() for each in inputs(8, 64, device, FP32, ("x", "residual", "weight")).values()
    )
    wrappers = {
        "checkpoint": lambda *all: checkpoint(post_norm, *all, use_reentrant=False),
        "compile": torch.compile(post_norm, fullgraph=True),
    }
    totals = []
    for _ in range(2):
        y, total = wrappers[how](x, residual, weight)
        dx, dresidual = torch.autograd.grad(y, [x, residual], x.detach())
        torch.testing.assert_close(dx, dresidual * 2 * (total != residual))
        torch.testing.assert_close(y, cutenorm.layernorm(total, weight))
        totals.append(total)
    assert not torch.equal(*totals)


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_anew():
    x, graph, masks = torch.ones(64, 256, device="cuda"), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        total = cutenorm.add_rmsnorm(x, None, dropout_p=0.5)[1]
    for _ in range(2):
        graph.replay()
        masks.append(total != 0)
    assert 0.47 < (masks[0] == masks[1]).float().mean() < 0.53


@pytest.mark.parametrize("name", ["add_rmsnorm", "add_layernorm"])
def test_the_ops_scale_and_drop_as_the_functions_do(name):
    (x, residual), scale, results = torch.randn(2, 16, 64), torch.randn(64), []
    for library in (cutenorm, torch.ops.cutenorm):
        torch.manual_seed(0)
        results.append(getattr(library, name)(x, residual, x_scale=scale, dropout_p=0.5))
    assert all(map(torch.equal, *results))
    kept = results[1][1] != residual
    assert 0.4 < kept.float().mean() < 0.6
    torch.testing.assert_close(results[1][1], residual + 2 * x * scale * kept)
