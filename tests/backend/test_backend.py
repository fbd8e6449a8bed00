"""torch.compile(backend="cutenorm")."""

import logging
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import cutenorm
from cutenorm.backend import fusing
from cutenorm.backend.report import log_entries
from cutenorm.formula.text import from_text
from cutenorm.specs.target import Target
from perf.blocks import BLOCKS, GROUP_NORMS, Block

from ..helpers import BF16, FP32, inputs, kernels_of, long_except, python, randn


def moment(x):
    return x.pow(2).mean(-1, keepdim=True)


def llama(x, r, w, b):
    h = x.to(torch.float32)
    return w * (h * torch.rsqrt(moment(h) + 1e-6)).to(x.dtype)


def residual(x, r, w, b):
    total = x + r
    return llama(total, r, w, b) * 2 + total


def sum_used_first(x, r, w, b):
    total = x + r
    return total.sin() + llama(total, r, w, b)


def centred(x, r, w, b):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / torch.sqrt(moment(x - mean) + 1e-5) * w + b


def statistic_used_elsewhere(x, r, w, b):
    rstd = torch.rsqrt(moment(x) + 1e-6)
    return x * rstd * w + rstd


def row_used_elsewhere(x, r, w, b):
    n = x * torch.rsqrt(moment(x) + 1e-6)
    return n * w + n.sin()


def view_written_between(x, r, w, b):
    h = x.detach().clone()
    first = h[0]
    rstd = torch.rsqrt(moment(h) + 1e-6)
    first.mul_(2)
    return h * rstd * w


def written_later(x, r, w, b):
    total = x + r
    y = F.layer_norm(total * 2, (64,)) @ w
    return y, total.add_(y[..., None])


def adds_in_place(x, r, w, b):
    h = F.linear(x, w[:, None] * b)
    h += r
    return F.silu(F.layer_norm(h, (64,), w, b), inplace=True)


def gate_needs_the_sum(x, r, w, b):
    total = x + r
    return llama(total, r, w, b) * F.linear(total, w[:, None] * b)


# Each function, and how many operands each of our calls must have.
FUNCTIONS = {
    "llama": (llama, [2]),
    "power operator": (lambda x, r, w, b: x * ((x**2).mean(dim=-1, keepdim=True) + 1e-6).rsqrt() * w, [2]),
    "product": (lambda x, r, w, b: w * (x / torch.sqrt(1e-6 + torch.mean(x * x, -1, True))), [2]),
    "square": (lambda x, r, w, b: x * torch.pow(x.square().mean([2], keepdim=True) + 1e-6, -0.5), [1]),
    "t5": (lambda x, r, w, b: w * (x * torch.rsqrt(moment(x.float()) + 1e-6)).to(w.dtype), [2]),
    "gemma": (lambda x, r, w, b: (x.float() * torch.rsqrt(moment(x.float()) + 1e-6) * (1 + w.float())).type_as(x), [2]),
    "channels": (lambda x, r, w, b: (h := x.mT) / (h.pow(2).mean(1, True) + 1e-6).sqrt() * w[:, None], [2]),
    "residual": (residual, [3]),
    "centred": (centred, [3]),
    "variance": (
        lambda x, r, w, b: (x - x.mean(-1, True)) * (x.var(-1, keepdim=True, unbiased=False) + 1e-5).rsqrt(),
        [1],
    ),
    "eps outside the root": (lambda x, r, w, b: x / (moment(x).sqrt() + 1e-6) * w, [2]),
    "another tensor's moment": (lambda x, r, w, b: x * torch.rsqrt(moment(r) + 1e-6) * w, [3]),
    "only the moment is centred": (lambda x, r, w, b: x * torch.rsqrt(moment(x - x.mean(-1, True)) + 1e-6), [1]),
    "unbiased variance": (lambda x, r, w, b: (x - x.mean(-1, True)) * (x.var(-1, keepdim=True) + 1e-5).rsqrt(), [1]),
    "functional": (lambda x, r, w, b: F.layer_norm(x, (64,), w, b), [3]),
    "two norms": (lambda x, r, w, b: llama(r + llama(x, r, w, b), r, b, w), [4]),
    "statistic used elsewhere": (statistic_used_elsewhere, [2]),
    "in place": (adds_in_place, [4]),
    "checkpointed": (lambda *tensors: checkpoint(residual, *tensors, use_reentrant=False), [3]),
    "all but a class token": (lambda x, r, w, b: F.layer_norm(x + r, (64,), w, b)[:, 1:] @ w, [4]),
    # Inductor has these in one kernel, and we would need two.
    "a step that we lack, before": (lambda x, r, w, b: llama(x.sin(), r, w, b), []),
    "a step that we lack, after": (row_used_elsewhere, []),
    "a step that we lack, beside": (sum_used_first, []),
    "a class token": (lambda x, r, w, b: F.layer_norm(x + r, (64,), w, b)[:, 0] @ w, []),
    "another power": (lambda x, r, w, b: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6) * w, []),
    "no norm": (lambda x, r, w, b: (x - x.mean(-1, True)).pow(2), []),
    "view written between": (view_written_between, []),
    "written later": (written_later, []),
    "a gate that needs the sum": (gate_needs_the_sum, [3]),
}


def fusing_backend(formulas, inner="aot_eager"):
    """It lists the formulas that it has put in."""

    def compile_graph(module, examples):
        log_entries(fusing.fuse_module(module, fusing.ALL_DEVICES))
        for graph in (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)):
            calls = graph.find_nodes(op="call_function", target=torch.ops.cutenorm._call.default)
            formulas.extend(from_text(node.args[2]) for node in calls)
        return torch._dynamo.lookup_backend(inner)(module, examples)

    return compile_graph


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def tensors_for(device, dtype, rows=(3, 5)):
    given = inputs(rows, 64, device, dtype, ("x", "residual", "weight", "bias"))
    return [tensor.requires_grad_() for tensor in given.values()]


def with_gradients(results, leaves):
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    incoming = [torch.arange(each.numel()).view(each.shape).sin().to(each) for each in results]
    return [*results, *torch.autograd.grad(results, leaves, incoming, materialize_grads=True)]


def assert_near(actual, wanted, tolerance):
    for ours, theirs in zip(actual, wanted, strict=True):
        assert ours.dtype == theirs.dtype and (ours - theirs).float().norm() <= tolerance * theirs.float().norm()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_is_fused(name):
    (function, wanted), tensors = FUNCTIONS[name], tensors_for("cpu", FP32)
    inner = AotEagerAndRecordGraphs()
    actual = torch.compile(function, fullgraph=True, backend=fusing_backend(formulas := [], inner))(*tensors)
    assert [len(formula.operands) for formula in formulas] == wanted
    steps = [str(node.target) for node in inner.graphs[0].graph.nodes]
    assert not wanted or not [step for step in steps if "sqrt" in step or "mean" in step]
    torch.testing.assert_close(actual, function(*tensors))
    if wanted:
        assert_near(with_gradients(actual, tensors), with_gradients(function(*tensors), tensors), 1e-5)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.eps = 1e-6

    def forward(self, x, r, w, b):
        total = x + r
        h = total.float()
        y = w * (h * torch.rsqrt(moment(h) + self.eps)).to(x.dtype)
        return y.view(h.shape[0] * h.shape[1], -1) * b, total


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_through_inductor_with_the_originals_rounding(device, options):
    compiled = torch.compile(Layer(), backend="cutenorm", fullgraph=True, **options)
    for index, rows in enumerate([(3, 5), (7, 9) if "dynamic" in options else (3, 5), (3, 5)]):
        tensors = tensors_for(device, BF16, rows)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            actual, wanted = (with_gradients(each(*tensors), tensors) for each in (compiled, Layer()))
        assert torch.equal(actual[1], wanted[1]) and (actual[0] == wanted[0]).float().mean() > 0.99
        assert_near(actual, wanted, 2**-7)


def smaller(block):
    kept = 1 if block.norm.startswith(("group", "channel")) else len(block.shape) - 1
    return Block(block.norm, tuple(size if axis == kept else min(size, 8) for axis, size in enumerate(block.shape)))


def graphs_know_group_norms_strides(x):
    """On the CPU, torch 2.14's graphs do not say that the result stays channels-last. The pass leaves it alone."""
    with FakeTensorMode() as mode, enable_python_dispatcher():
        in_graph = F.group_norm(mode.from_tensor(x), 1)
    return x.is_cuda or in_graph.stride() == F.group_norm(x, 1).stride()


@pytest.mark.parametrize("block", list({each.norm: smaller(each) for each in BLOCKS + GROUP_NORMS}.values()), ids=str)
def test_each_of_the_races_blocks_is_one_call(device, block):
    tensors = list(block.inputs(device).values())
    actual = torch.compile(block.function, backend=fusing_backend(formulas := []), fullgraph=True)(*tensors)
    assert len(formulas) == ("group" not in block.norm or graphs_know_group_norms_strides(tensors[0]))
    if block.norm != "post_norm":
        wanted = block.function(*tensors)
        assert_near(*([each] if isinstance(each, torch.Tensor) else each for each in (actual, wanted)), 2**-7)


SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 100, "head_dim": 32}


@pytest.mark.parametrize("patched", long_except([False], [False, True]))
@pytest.mark.parametrize("kind", long_except(["Gemma3TextConfig"], ["Qwen3Config", "Gemma3TextConfig"]))
def test_a_layer_takes_three_launches(device, kind, patched):
    config = getattr(transformers, kind)(**SIZES, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    model, tokens = transformers.AutoModel.from_config(config).to(device), torch.randint(100, (2, 9), device=device)
    wanted = with_gradients(model(tokens)[0], leaves := list(model.parameters()))
    assert not patched or cutenorm.patch(model).replaced
    compiled = torch.compile(model, backend=fusing_backend(formulas := []), fullgraph=True)
    assert_near(with_gradients(compiled(tokens)[0], leaves), wanted, 1e-4)
    assert [len(formula.parts) for formula in formulas] == [2, 1, 1] * 2  # the very first norm joins the embedding


@pytest.mark.long
def test_all_layers_read_one_copy_of_the_rotary_tables(device):
    config = transformers.Qwen3Config(**SIZES, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    model, tokens = transformers.AutoModel.from_config(config).to(device), torch.randint(100, (2, 9), device=device)
    with torch.no_grad():
        actual, (code,) = run_and_get_code(torch.compile(model, backend="cutenorm", fullgraph=True), tokens)
        assert_near([actual[0]], [model(tokens)[0]], 1e-4)
    calls = [re.findall(r"(?:buf|arg)\d+", each) for each in re.findall(r" cutenorm_\w+\(\((.*)", code)]
    tables = [(*names[2:4], *names[6:8]) for names in calls if len(names) == 10]  # Q's, then K's, then two results
    assert len(tables) == 2 and len(set(tables[0] + tables[1])) == 2


@pytest.mark.parametrize(("rows", "is_held"), [(2**16, False), pytest.param(64, True, marks=pytest.mark.long)])
def test_inductor_holds_no_dead_buffer_across_a_large_norm(device, rows, is_held):
    def layers(x, up, down):
        for _ in range(2):
            x = F.layer_norm(F.gelu(x @ up) @ down, (64,))
        return x

    tensors = [randn(*shape, device=device, dtype=FP32) for shape in ((rows, 64), (64, 256), (256, 64))]
    actual, (code,) = run_and_get_code(torch.compile(layers, backend="cutenorm"), *tensors)
    assert_near([actual], [layers(*tensors)], 1e-4)
    assert len(re.findall(rf"empty_strided_\w+\(\({rows}, 256\)", code)) == (1 if is_held else 2)


class Residual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (torch.nn.Conv2d(32, 32, 3, padding=1) for _ in range(3))
        self.norms = torch.nn.ModuleList([torch.nn.GroupNorm(4, 32), torch.nn.GroupNorm(4, 32), torch.nn.LayerNorm(32)])

    def forward(self, x, embedding):
        x = self.first(x)
        x = x + self.second(F.silu(self.norms[0](x + embedding[:, :, None, None])))
        y = self.third(self.norms[1](x)).permute(0, 2, 3, 1)
        return self.norms[2](y), self.norms[1](x).view(len(x), 32, -1)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.long
def test_group_norms_between_convolutions(device, channels_last, exact_convolutions):
    model = Residual().to(device, memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    given = [randn(*shape, device=device, dtype=FP32, grad=True) for shape in ((2, 32, 12, 10), (2, 32))]
    compiled = torch.compile(model, backend="cutenorm", fullgraph=True, options={"force_layout_optimization": True})
    leaves = [*given, *model.parameters()]
    actual, (forward, _) = run_and_get_code(lambda: with_gradients(compiled(*given), leaves))
    assert_near(actual, with_gradients(model(*given), leaves), 1e-4)
    assert forward.count("cutenorm_calls.formula(") >= 3


@pytest.mark.parametrize("training", [False, True])
def test_only_training_stores_a_convolutions_biased_result(device, training, exact_convolutions):
    model, x = Residual().to(device), randn(2, 32, 12, 10, device=device, dtype=FP32)

    def block(x):
        x = model.first(x)
        return x + model.second(F.silu(model.norms[0](x)))

    with torch.set_grad_enabled(training):
        assert_near([torch.compile(block, backend=fusing_backend(formulas := []))(x)], [block(x)], 1e-4)
    assert [(len(each.operands), len(each.outputs)) for each in formulas] == [(4, 1 + training)]


def test_under_autocast_the_norm_stores_what_the_gemm_reads(device):
    model, x = torch.nn.Sequential(torch.nn.LayerNorm(64), torch.nn.Linear(64, 8)).to(device), torch.randn(32, 64)
    with torch.autocast(device, BF16):
        actual = torch.compile(model, backend=fusing_backend(formulas := []))(x.to(device))
        assert_near([actual], [model(x.to(device))], 2**-8)
    assert [output.dtype for output in formulas[0].outputs] == ["bfloat16"]


@pytest.mark.long
def test_a_formula_whose_kernel_spills_is_left(monkeypatch, caplog):
    monkeypatch.setattr(fusing, "target_of", lambda device: Target.named("sm_90"))

    def function(x, *gains):
        y = F.layer_norm(x, x.shape[-1:])
        for gain in gains:
            y = F.gelu(y * gain)
        return y

    for width, count, wanted in ((1024, 1, 1), (16384, 6, 0)):
        tensors = [torch.randn(shape).bfloat16().requires_grad_() for shape in [(64, width), *[(width,)] * count]]
        with caplog.at_level(logging.INFO, "cutenorm"):
            torch.compile(function, backend=fusing_backend(formulas := []), dynamic=False)(*tensors)
        assert len(formulas) == wanted
    assert "would spill" in caplog.text


@pytest.mark.gpu
def test_a_block_through_inductor_launches_our_kernel_alone():
    tensors = [each.detach() for each in tensors_for("cuda", BF16)]
    compiled = torch.compile(residual, backend="cutenorm")
    assert ["cutenorm" in name for name in kernels_of(lambda: compiled(*tensors))] == [True]


@pytest.mark.parametrize("imports", ["torch._dynamo, cutenorm", "cutenorm, torch._dynamo"])
@pytest.mark.long
def test_the_name_is_known_in_either_order_of_imports(imports):
    assert "True" in python(f"import {imports}; print(callable(torch._dynamo.lookup_backend('cutenorm')))")
