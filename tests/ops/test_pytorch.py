"""The ops and modules with the rest of PyTorch."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import cutenorm
from cutenorm.commands.accuracy import Reference

from ..helpers import BF16, FP32, ROOT, assert_within_contract, call, inputs, kernels_of, laid_out, randn

ops = torch.ops.cutenorm
OP_CALLS = {
    "rmsnorm": lambda new: ((new(3, 5, 64), new(64), 1e-6), {}),
    "rmsnorm gated": lambda new: ((new(3, 5, 64), new(5, 64)), {"gate": new(3, 5, 64), "bias": new(64)}),
    "rmsnorm dim": lambda new: ((new(3, 16, 6), new(16)), {"dim": 1, "round_to": BF16}),
    "layernorm": lambda new: ((new(3, 5, 64), new(3, 1, 64), new(3, 1, 64)), {"weight_offset": 1.0}),
    "add_rmsnorm": lambda new: ((new(5, 64), new(5, 64), new(64)), {"residual_dtype": FP32}),
    "add_layernorm": lambda new: ((new(5, 64), new(5, 64), new(64), new(64)), {"gate": new(5, 64), "gate_first": True}),
    "native_layer_norm": lambda new: ((new(5, 4, 16), [4, 16], new(4, 16), new(4, 16), 1e-5), {}),
}


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.mark.parametrize("name", OP_CALLS)
def test_opcheck(device, name):
    arguments, keywords = OP_CALLS[name](lambda *shape: randn(*shape, device=device, grad=True))
    assert set(torch.library.opcheck(getattr(ops, name.split()[0]).default, arguments, keywords).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize("name", OP_CALLS)
def test_an_op_is_its_function(device, name):
    arguments, keywords = OP_CALLS[name](lambda *shape: randn(*shape, device=device))
    results = [getattr(module, name.split()[0])(*arguments, **keywords) for module in (ops, cutenorm)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize(
    "arguments", [{"normalized_shape": 16}, {"normalized_shape": (4, 16), "elementwise_affine": False}], ids=str
)
@pytest.mark.parametrize("layout", ["dense", "swapped", "channels last"])
def test_modules_are_torchs(device, name, arguments, layout):
    theirs = getattr(torch.nn, name)(**arguments, device=device, dtype=BF16)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = getattr(cutenorm.nn, name)(**arguments, device="meta", dtype=BF16)
    assert isinstance(ours, type(theirs))
    assert ours(torch.empty(2, 4, 16, device="meta")).shape == (2, 4, 16)
    ours.load_state_dict(theirs.state_dict(), assign=True)
    x = 1e-3 * randn(2, 3, 4, 16, device=device)  # small enough for the default eps to matter
    x = x.contiguous(memory_format=torch.channels_last) if layout == "channels last" else laid_out(x, layout)
    torch.testing.assert_close(ours(x), theirs(x), check_stride=True)


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast(device, name):
    x, weight = randn(8, 64, device=device), randn(64, device=device, dtype=FP32, grad=True)
    with torch.autocast(device, BF16):
        assert getattr(cutenorm, name.replace("_", ""))(x, weight).dtype == BF16
        ours = getattr(cutenorm.nn.functional, name)
        torch.testing.assert_close(ours(x, (64,), weight), getattr(F, name)(x, (64,), weight))
        assert device == "cpu" or len(kernels_of(lambda: ours(x, (64,), weight))) == 1


def block(x, residual, weight, bias):
    y, total = cutenorm.add_layernorm(x, residual, weight, bias)
    return cutenorm.rmsnorm(y, weight, gate=total), ops.rmsnorm(x, weight, 1e-6)


def block_inputs(rows, device, layout="dense"):
    tensors = inputs((2, rows), 64, device, FP32, ("x", "residual", "weight", "bias"))
    return [laid_out(tensor, layout if name == "x" else "dense").requires_grad_() for name, tensor in tensors.items()]


def outputs_and_gradients(function, tensors):
    outputs = function(*tensors)
    return *outputs, *torch.autograd.grad(outputs, tensors, [output.detach().sin() for output in outputs])


@pytest.mark.parametrize("layout", ["dense", "swapped"])
@pytest.mark.long
def test_compile_with_changing_row_counts(device, layout):
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for index, rows in enumerate((5, 17, 300)):
        tensors = block_inputs(rows, device, layout)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            actual, wanted = outputs_and_gradients(compiled, tensors), outputs_and_gradients(block, tensors)
        torch.testing.assert_close(actual[:2], wanted[:2], rtol=0, atol=0, check_stride=True)
        torch.testing.assert_close(actual, wanted)


def test_compile_modules_quantised_outputs_and_inference_mode(device):
    module = cutenorm.nn.RMSNorm(256, device=device)

    def function(x):
        q, scale = cutenorm.rmsnorm_quant(module(x), scale="block")
        return q.float(), scale, cutenorm.layernorm_quant(x, scale=0.1)[1]

    with torch.inference_mode():
        x = randn(2, 3, 256, device=device)
        torch.testing.assert_close(
            torch.compile(function, fullgraph=True)(x), function(x), rtol=0, atol=0, check_stride=True
        )


@pytest.mark.gpu
def test_reduce_overhead():
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        tensors = block_inputs(8, "cuda")
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(outputs_and_gradients(compiled, tensors), outputs_and_gradients(block, tensors))


class Exported(torch.nn.Module):
    def forward(self, x, residual, weight, bias):
        return block(x, residual, weight, bias)


@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(device, strict):
    rows, file = {1: torch.export.Dim("rows")}, io.BytesIO()
    program = torch.export.export(
        Exported(), tuple(block_inputs(5, device)), dynamic_shapes=(rows, rows, None, None), strict=strict
    )
    torch.export.save(program, file)
    tensors = block_inputs(9, device)
    torch.testing.assert_close(
        outputs_and_gradients(torch.export.load(file).module(), tensors), outputs_and_gradients(block, tensors)
    )


def test_a_program_saved_by_the_first_release_still_runs():
    """It is `Exported`, with a dynamic row count. Never save it again: users' files look like this."""
    module, tensors = torch.export.load(ROOT / "tests/data/exported_0.1.pt2").module(), block_inputs(9, "cpu")
    torch.testing.assert_close(outputs_and_gradients(module, tensors), outputs_and_gradients(block, tensors))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    tensors = block_inputs(5, device)
    outputs = checkpoint(block, *tensors, use_reentrant=reentrant)
    torch.autograd.backward(outputs, [output.detach().sin() for output in outputs])
    torch.testing.assert_close([*outputs, *(tensor.grad for tensor in tensors)], outputs_and_gradients(block, tensors))


@pytest.mark.parametrize("function", [cutenorm.layernorm, ops.layernorm], ids=["function", "op"])
@pytest.mark.parametrize("axes", [(0, None, None), (1, 0, None), (None, 0, 0)], ids=str)
def test_vmap_and_per_sample_gradients(device, function, axes):
    shapes = [[5, 32], [32], [32]]
    tensors = [
        randn(*(shape if axis is None else [*shape[:axis], 3, *shape[axis:]]), device=device, dtype=FP32)
        for shape, axis in zip(shapes, axes, strict=True)
    ]

    def results(norm):
        gradients = torch.func.grad(lambda *all: norm(*all).sin().sum(), argnums=(0, 1, 2))
        return torch.vmap(norm, axes)(*tensors), torch.vmap(gradients, axes)(*tensors)

    torch.testing.assert_close(
        results(function), results(lambda x, weight, bias: F.layer_norm(x, (32,)) * weight + bias)
    )


def test_func_grad(device):
    tensors = inputs(6, 96, device, names=("x", "weight", "dy"))
    dx = torch.func.grad(lambda x: (ops.rmsnorm(x, tensors["weight"], 1e-6) * tensors["dy"]).sum())(tensors["x"])
    assert_within_contract(dx, Reference(False, 1e-6).expected(tensors)["dx"])


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("first", [False, True])
def test_first_and_second_derivatives_against_finite_differences(center, first):
    tensors = inputs((2, 2), 5, "cpu", torch.float64, ("x", "residual", "weight", "bias", "gate"))
    leaves = [tensor.requires_grad_() for tensor in tensors.values()]

    def function(*leaves):
        return tuple(call(center, dict(zip(tensors, leaves, strict=True)), gate_first=first).values())

    assert torch.autograd.gradcheck(function, leaves) and torch.autograd.gradgradcheck(function, leaves)


def test_double_backward(device):
    def penalty_gradients(norm, dtype):
        torch.manual_seed(0)
        x, weight = (tensor.to(dtype).requires_grad_() for tensor in inputs(6, 64, device, FP32).values())
        (dx,) = torch.autograd.grad(norm(x, (64,), weight).sin().sum(), x, create_graph=True)
        return [gradient.float() for gradient in torch.autograd.grad(dx.square().sum(), [x, weight])]

    exact = penalty_gradients(F.layer_norm, torch.float64)
    torch.testing.assert_close(penalty_gradients(cutenorm.nn.functional.layer_norm, FP32), exact, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "function", [cutenorm.rmsnorm, ops.rmsnorm, cutenorm.transpose], ids=["function", "op", "transpose"]
)
def test_forward_mode_raises(device, function):
    x = randn(4, 8, device=device, dtype=FP32)
    with pytest.raises((NotImplementedError, RuntimeError), match="jvp"):
        torch.func.jvp(function, (x,), (x,))
    with forward_ad.dual_level(), pytest.raises((NotImplementedError, RuntimeError), match="jvp"):
        function(forward_ad.make_dual(x, x))


def test_a_transformer_follows_torchs_loss_curve(device):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True, norm_first=True)
    theirs = torch.nn.Sequential(
        torch.nn.Embedding(16, 32), layer, copy.deepcopy(layer), torch.nn.RMSNorm(32), torch.nn.Linear(32, 16)
    )
    ours = copy.deepcopy(theirs)
    for module in ours.modules():
        if isinstance(module, torch.nn.LayerNorm | torch.nn.RMSNorm):
            module.__class__ = getattr(cutenorm.nn, type(module).__name__)
    tokens = torch.randint(16, (200, 8, 12), device=device)

    def losses(model):
        optimiser, curve = torch.optim.AdamW(model.to(device).parameters(), 1e-3), []
        for batch in tokens:
            loss = F.cross_entropy(model(batch).mT, (batch + batch.amax(1, keepdim=True)) % 16)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            curve.append(loss.detach())
        return torch.stack(curve)

    curve = losses(ours)
    assert curve[-20:].mean() < 0.75 * curve[0]
    torch.testing.assert_close(curve, losses(theirs), rtol=5e-3, atol=0)


@pytest.mark.parametrize("lazily_negated", [False, True])
def test_the_op_that_compiled_graphs_call_skips_no_dispatch_key(device, lazily_negated):
    x = randn(4, 64, device=device)
    given = torch._neg_view(-x) if lazily_negated else x
    options = (0, 1e-6, 0.0, None, None, None, "silu", False, None, False, None, 1.0)
    assert torch.equal(torch.ops.cutenorm._norm_forward(given, *[None] * 5, *options)[0], cutenorm.rmsnorm(x))


fused_relu = cutenorm.fuse(lambda x, w: F.rms_norm(x, (8,), w).relu())
ON_PICKED_ROWS = {
    "rmsnorm": cutenorm.rmsnorm,
    "a scale for each row": lambda x, w: cutenorm.add_layernorm(x, x, w, w, x_scale=x[:, :1])[0],
    "parameters for each row": lambda x, w: cutenorm.layernorm(x, x, w),
    "dim": lambda x, w: cutenorm.rmsnorm(x.t(), w, dim=0),
    "drop-in": lambda x, w: cutenorm.nn.functional.group_norm(x, 2, w),
    "group_norm": lambda x, w: cutenorm.group_norm(x[:, :, None], 2, x, w),
    "rope": lambda x, w: cutenorm.qk_norm_rope(x[:, None], x[:, None], w, w, x.detach(), x.detach())[0],
    "fuse": fused_relu,
}


@pytest.mark.parametrize("name", ON_PICKED_ROWS)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_sizes_that_depend_on_data(device, name):
    def function(x, w):
        return (ON_PICKED_ROWS[name](x[x[:, 0] > 0], w),)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    for picked in (5, 1, 0):
        x, w = inputs(9, 8, device, FP32).values()
        x[:, 0] = torch.arange(9) < picked
        tensors = [x.requires_grad_(), w.requires_grad_()]
        torch.testing.assert_close(outputs_and_gradients(compiled, tensors), outputs_and_gradients(function, tensors))


@pytest.mark.parametrize(
    "option", ["fx_wrapper", "epilogue-fusion", pytest.param("cpp_wrapper", marks=[pytest.mark.long, pytest.mark.slow])]
)
@pytest.mark.parametrize("backend", ["inductor", "cutenorm"])
def test_inductors_other_modes(device, backend, option):
    def function(x, w):
        y = cutenorm.rmsnorm(x, w) if backend == "inductor" else F.rms_norm(x, (64,), w)
        return y, *cutenorm.add_layernorm(y, x), cutenorm.transpose(y)

    tensors = inputs(9, 64, device, FP32).values()
    compiled = torch.compile(function, fullgraph=True, backend=backend, options={option: True})
    torch.testing.assert_close(compiled(*tensors), function(*tensors), check_stride=True)
