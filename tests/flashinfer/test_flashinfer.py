"""FlashInfer's plain norms: against float64, against FlashInfer itself, and under torch.compile and CUDA graphs."""

import inspect

import pytest
import torch

from cutenorm import flashinfer
from cutenorm.commands.accuracy import Expected, Reference, step

from ..api.test_quantised import E4M3, assert_quantised, assert_scale_fits_the_peaks
from ..helpers import FP32, assert_within_contract, inputs, randn

ROWS, WIDTH, SCALE = 10, 1024, 0.02
# Each takes the module and the tensors, and leaves its result in the tensor named beside it, or returns it.
CALLS = {
    "rmsnorm": (lambda f, t: f(t["x"], t["weight"]), None),
    "gemma_rmsnorm": (lambda f, t: f(t["x"], t["weight"], out=t["y"], enable_pdl=False), "y"),
    "fused_add_rmsnorm": (lambda f, t: f(t["x"], t["residual"], t["weight"]), "x"),
    "gemma_fused_add_rmsnorm": (lambda f, t: f(t["x"], t["residual"], t["weight"]), "x"),
    "layernorm": (lambda f, t: f(t["x"], gemma=t["gamma"], beta=t["beta"]), None),
    "rmsnorm_quant": (lambda f, t: f(t["q"], t["x"], t["weight"], SCALE), "q"),
    "fused_add_rmsnorm_quant": (lambda f, t: f(t["q"], t["x"], t["residual"], t["weight"], t["scale"]), "q"),
    "layernorm_quant": (lambda f, t: f(t["q"], t["x"], t["gamma"], t["beta"], t["scale"]), "q"),
    "fused_add_rmsnorm_fp8_block_quant": (
        lambda f, t: f(t["q"], t["blocks"], t["y"], t["x"], t["residual"], t["weight"]),
        "y",
    ),
}
every_function = pytest.mark.parametrize("name", CALLS)


def fresh_tensors(device):
    torch.manual_seed(1)
    tensors = inputs(ROWS, WIDTH, device, names=("x", "residual", "weight", "y"))
    tensors |= {name: randn(WIDTH, device=device, dtype=FP32) for name in ("gamma", "beta")}
    tensors |= {"q": torch.zeros(ROWS, WIDTH, device=device).to(E4M3), "scale": torch.tensor([SCALE], device=device)}
    return tensors | {"blocks": torch.zeros(WIDTH // 128, 12, device=device)}


def outcome(name, function, device):
    tensors = fresh_tensors(device)
    returned = CALLS[name][0](function, tensors)
    return tensors | {"result": tensors[CALLS[name][1]] if CALLS[name][1] else returned}


def expected(name, device):
    tensors, layer = fresh_tensors(device), name.startswith("layernorm")
    used = {"weight": tensors["gamma"], "bias": tensors["beta"]} if layer else {"weight": tensors["weight"]}
    used |= {key: tensors[key] for key in (("x", "residual") if "add" in name else ("x",))}
    return Reference(layer, 1e-6, weight_offset=float("gemma" in name), round_sum=False).expected(used)


@every_function
def test_against_float64(device, name):
    ours, exact = outcome(name, getattr(flashinfer, name), device), expected(name, device)
    if ours["result"].dtype == E4M3:
        assert_quantised(ours["q"], ours["scale"], exact["y"])
    else:
        assert_within_contract(ours["result"], exact["y"])
    if "add" in name:
        assert_within_contract(ours["residual"], exact["sum"])
    if "block" in name:
        normed = Expected(ours["y"].double(), ours["y"].double().abs() * 2**-22)
        assert_quantised(ours["q"], ours["blocks"].t()[:ROWS], normed)
        assert_scale_fits_the_peaks(ours["blocks"].t()[:ROWS], normed, E4M3)
        assert not ours["blocks"][:, ROWS:].any()


@pytest.mark.gpu
@every_function
def test_against_flashinfer(name):
    theirs = getattr(pytest.importorskip("flashinfer.norm"), name)
    described = [
        {key: parameter.default for key, parameter in inspect.signature(function).parameters.items()}
        for function in (getattr(flashinfer, name), theirs)
    ]
    assert "layernorm" in name or list(described[0].items()) == list(described[1].items())
    try:
        peer = outcome(name, theirs, "cuda")
    except Exception as error:
        pytest.skip(f"FlashInfer's {name} does not run here: {error!r:.200}")
    ours, margin = outcome(name, getattr(flashinfer, name), "cuda"), expected(name, "cuda")["y"].margin
    result = peer["result"].double()
    margin = margin / SCALE if ours["result"].dtype == E4M3 else margin
    assert ((ours["result"].double() - result).abs() <= step(result, ours["result"].dtype) + 2 * margin).all()
    assert torch.equal(ours["residual"], peer["residual"])


@every_function
def test_compiled(device, name):
    function = getattr(flashinfer, name)
    eager, compiled = outcome(name, function, device), outcome(name, torch.compile(function, fullgraph=True), device)
    assert all(torch.equal(eager[key].float(), compiled[key].float()) for key in eager)


@pytest.mark.gpu
@every_function
def test_in_a_cuda_graph(name):
    tensors, graph = fresh_tensors("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        returned = CALLS[name][0](getattr(flashinfer, name), tensors)
    graph.replay()
    result = tensors[CALLS[name][1]] if CALLS[name][1] else returned
    assert torch.equal(result.float(), outcome(name, getattr(flashinfer, name), "cuda")["result"].float())


def test_three_axes_in_place_and_the_backend_argument(device):
    q, weight = randn(5, 3, 4, 128, device=device)[:, 0], randn(128, device=device)
    wanted = Reference(False, 1e-6).expected({"x": q, "weight": weight})["y"]
    assert flashinfer.rmsnorm(q, weight, out=q, backend="anything") is q
    assert_within_contract(q, wanted)


@pytest.mark.parametrize("width", [111, 4097, 2**16, 2**19 + 1])
def test_in_place_on_every_path(device, width):
    tensors = inputs(5, width, device, names=("x", "residual", "weight"))
    wanted = Reference(False, 1e-6, round_sum=False).expected(tensors)
    flashinfer.fused_add_rmsnorm(*tensors.values())
    assert_within_contract(tensors["x"], wanted["y"])
    assert_within_contract(tensors["residual"], wanted["sum"])


def test_autograd_sees_an_in_place_write(device):
    x, residual, weight = inputs(2, 64, device, names=("x", "residual", "weight")).values()
    loss = (residual * randn(64, device=device, grad=True)).sum()
    flashinfer.fused_add_rmsnorm(x, residual, weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_mutating_op_passes_opcheck(device):
    x, residual, weight = inputs(2, 64, device, names=("x", "residual", "weight")).values()
    arguments = (None, x, residual, weight, None, None, None, None, 0, 1e-6, 0.0, None, 1.0, True)
    assert set(torch.library.opcheck(torch.ops.cutenorm._norm_into.default, arguments).values()) == {"SUCCESS"}


def test_in_place_under_inference_mode(device):
    with torch.inference_mode():
        ours = outcome("fused_add_rmsnorm", flashinfer.fused_add_rmsnorm, device)
    assert_within_contract(ours["result"], expected("fused_add_rmsnorm", device)["y"])


@pytest.mark.parametrize("where", ["cpu", "beside the input"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, FP32], ids=str)
@pytest.mark.parametrize("shape", [(), (1,), (1, 1, 1)], ids=str)
def test_every_static_scale_that_flashinfer_takes(device, where, dtype, shape):
    x, weight = inputs(ROWS, WIDTH, device).values()
    q, scale = torch.empty_like(x, dtype=E4M3), torch.full(shape, 2**-5, dtype=dtype)
    flashinfer.rmsnorm_quant(q, x, weight, scale if where == "cpu" else scale.to(device))
    assert_quantised(q, torch.tensor(2**-5), Reference(False, 1e-6).expected({"x": x, "weight": weight})["y"])


def test_the_norms_are_also_in_flashinfer_norm():
    from cutenorm.flashinfer.norm import rmsnorm

    assert flashinfer.norm.rmsnorm is rmsnorm is flashinfer.rmsnorm
