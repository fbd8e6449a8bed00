"""`enable`, `disable` and `explain`."""

import copy
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import cutenorm
from cutenorm.backend import inductor_pass

from ..helpers import FP32, python, randn
from .test_backend import SIZES, assert_near, fusing_backend, with_gradients

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.fixture
def fused(device, monkeypatch):
    """Lets `enable` take this device's tensors, and collects the entries of the norms that the pass fuses."""
    entries = []
    monkeypatch.setattr(inductor_pass, "ENABLED_DEVICES", (device,))
    monkeypatch.setattr(inductor_pass, "log_entries", lambda found: entries.extend(each for each in found if each.ops))
    with torch._functorch.config.patch(enable_autograd_cache=False):  # The pass does not run where that cache hits.
        yield entries
    cutenorm.disable()


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def calls_ours(x, **options):
    torch.compiler.reset()
    y, (code,) = run_and_get_code(torch.compile(norm, **options), x)
    torch.testing.assert_close(y, norm(x))
    return "cutenorm_calls" in code


def test_enable_and_disable_hold_for_all_threads(device, fused):
    x = randn(4, 32, device=device, dtype=FP32)
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(calls_ours, x).result()
        cutenorm.enable()
        assert calls_ours(x) and pool.submit(calls_ours, x).result()
        with cutenorm.enable():
            assert calls_ours(x, backend="cutenorm")
        assert calls_ours(x)
        pool.submit(cutenorm.disable).result()
        assert not calls_ours(x)
        with pytest.raises(ZeroDivisionError), cutenorm.enable():
            assert calls_ours(x, mode="max-autotune-no-cudagraphs")
            _ = 1 / 0
    assert not calls_ours(x) and not config.pre_grad_custom_pass


def test_cpu_tensors_are_left_alone():
    with cutenorm.enable():
        assert not calls_ours(torch.randn(4, 32))


def tanh_for_relu(graph):
    for node in graph.find_nodes(op="call_method", target="relu"):
        node.target = "tanh"


@pytest.mark.parametrize("when", ["before", "after", "in the options", "with the backend"])
def test_a_users_own_pass_runs_first(device, fused, when):
    x, options = randn(4, 32, device=device, dtype=FP32), {"pre_grad_custom_pass": tanh_for_relu}
    with (
        config.patch(options if when == "before" else {}),
        cutenorm.enable(),
        config.patch(options if when == "after" else {}),
    ):
        backend = "cutenorm" if when == "with the backend" else "inductor"
        compiled = torch.compile(lambda x: norm(x).relu(), backend=backend, options=options if " " in when else None)
        torch.testing.assert_close(compiled(x), norm(x).tanh())
    assert [entry.ops for entry in fused] == [("layer_norm", "tanh")]


def test_checkpointing(device, fused):
    layer, x = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)).to(device), randn(4, 32, device=device, dtype=FP32)
    with cutenorm.enable():
        y = torch.compile(lambda x: checkpoint(layer, x, use_reentrant=False))(x)
    assert_near(*(with_gradients(each, list(layer.parameters())) for each in (y, layer(x))), 1e-5)
    assert len(fused) == 1


def tiny_llama(device):
    sizes = SIZES | {"num_hidden_layers": 1, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).to(device)


@pytest.mark.long
@pytest.mark.slow
@mock.patch.dict(os.environ)  # Trainer sets variables.
def test_trainer(device, fused, tmp_path):
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(100, (8, 9))]
    first, losses = tiny_llama(device), []
    cutenorm.enable()
    for compiles in (False, True):
        settings = {"max_steps": 2, "per_device_train_batch_size": 4, "report_to": [], "save_strategy": "no"}
        arguments = transformers.TrainingArguments(
            tmp_path, torch_compile=compiles, use_cpu=device == "cpu", **settings
        )
        losses.append(transformers.Trainer(copy.deepcopy(first), arguments, train_dataset=data).train().training_loss)
    torch.set_float32_matmul_precision("highest")  # Trainer has changed it.
    assert len(fused) >= 2 and losses[1] == pytest.approx(losses[0], rel=1e-3)


@pytest.mark.long
@pytest.mark.slow
def test_generate_with_a_static_cache(device, fused):
    model, tokens = tiny_llama(device).eval(), torch.randint(100, (2, 5), device=device)
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": "static", "pad_token_id": 0}
    wanted = model.generate(tokens, disable_compile=True, **options)
    compile_config = transformers.CompileConfig()
    compile_config._compile_all_devices = True
    with cutenorm.enable():
        assert torch.equal(model.generate(tokens, compile_config=compile_config, **options), wanted)
    assert len(fused) >= 2


@pytest.mark.long
@pytest.mark.slow
def test_diffusers_repeated_blocks(device, fused):
    from diffusers import FluxTransformer2DModel

    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = FluxTransformer2DModel(in_channels=4, num_layers=2, num_single_layers=1, axes_dims_rope=(4, 6, 6), **sizes)
    shapes = [(2, 12, 4), (2, 5, 8), (2, 8), (2,), (12, 3), (5, 3)]
    model, tensors = model.to(device), [torch.rand(shape, device=device) for shape in shapes]
    with torch.no_grad(), cutenorm.enable():
        wanted = model(*tensors).sample
        model.compile_repeated_blocks(fullgraph=True)
        assert_near([model(*tensors).sample], [wanted], 1e-4)
    assert fused


@pytest.mark.long
@pytest.mark.slow
def test_a_warm_cache_serves_a_new_process_with_the_right_graph(device, tmp_path):
    code = """
        import sys, torch, cutenorm
        from torch._dynamo.utils import counters
        from cutenorm.backend import inductor_pass
        from cutenorm.ops.evaluation import Evaluation

        device, launches, allocations = sys.argv[1], [], Evaluation.allocations
        inductor_pass.ENABLED_DEVICES = (device,)
        Evaluation.allocations = lambda self, *given: launches.append(given[0][0]) or allocations(self, *given)

        def norm(x):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)

        if sys.argv[2] == "on":
            cutenorm.enable()
        compiled = torch.compile(norm, dynamic=True)
        for width in map(int, sys.argv[3:]):
            torch.testing.assert_close(compiled(x := torch.randn(5, width, device=device)), norm(x))
        print("ours:", bool(launches), "hits:", counters["inductor"]["fxgraph_cache_hit"])
    """
    environment = {"TORCHINDUCTOR_CACHE_DIR": tmp_path, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    assert "ours: True hits: 0" in python(code, device, "on", 32, **environment)
    assert "ours: True hits: 1" in python(code, device, "on", 32, 48, **environment)
    assert "ours: False hits: 0" in python(code, device, "off", 32, **environment)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(10, 32), nn.Linear(32, 32)
        self.norms = nn.ModuleList([nn.LayerNorm(32) for _ in range(3)])
        self.tail = nn.Sequential(Broken(), nn.Linear(32, 32))

    def forward(self, tokens, *, scale):
        h = self.linear(self.norms[0](self.embedding(tokens)))
        h = self.linear(F.silu(self.norms[1](h * scale)))
        h = self.linear(self.norms[2](h).sin())
        statistics = h.sum(-1).pow(2), h.norm(dim=-1).mean(), h.softmax(-1) / h.sum(-1, keepdim=True)
        return self.tail(h), statistics


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(32)

    def forward(self, x):
        torch._dynamo.graph_break()
        return self.norm(x)


def test_explain_names_each_norm_and_the_op_that_stops_it(device, caplog):
    model, tokens = Mixed().to(device), torch.randint(10, (2, 5), device=device)
    with caplog.at_level(logging.INFO, "cutenorm"):
        report = cutenorm.explain(model, tokens, scale=0.3)
    assert [(each.name, each.ops, each.stopped_by) for each in report.entries] == [
        ("norms.0", (), "embedding"),
        ("norms.1", ("mul", "layer_norm", "silu"), "linear"),
        ("norms.2", (), "sin"),
        ("tail.0.norm", ("rms_norm",), "the graph's end"),
    ]
    assert str(report).endswith("2 fused, 2 left to Inductor") and "no step computes sin" in str(report)
    lines = [record.message for record in caplog.records if record.message.startswith("The norm")]
    assert [all(cell in line for cell in entry.cells) for entry, line in zip(report.entries, lines, strict=True)] == [
        True
    ] * 4


def test_a_compile_logs_what_explain_reports(caplog):
    model, tokens = tiny_llama("cpu"), torch.randint(100, (2, 5))
    logs = []
    for run in (
        lambda: cutenorm.explain(model, tokens),
        lambda: torch.compile(model, backend=fusing_backend([]))(tokens),
    ):
        caplog.clear()
        with caplog.at_level(logging.INFO, "cutenorm"):
            run()
        logs.append([record.message for record in caplog.records if record.name == "cutenorm"])
    assert logs[0] == logs[1] and len(logs[0]) == 3 and "model.layers.0.post_attention_layernorm" in logs[0][1]


@pytest.mark.parametrize(
    ("function", "op", "reason"),
    [
        (lambda x: norm(x.double()), "layer_norm", "float64"),
        (lambda x: norm(x)[:, 0] @ x[0].mT, "getitem", "only a part"),
        (lambda x: x * x.pow(2).mean((0, 1), keepdim=True).rsqrt(), "mean", "over 2 axes"),
        (lambda x: (s := x.pow(2).mean(-1, keepdim=True).rsqrt(), x.mul_(2), x * s)[2], "mul_", "writes in place"),
    ],
)
def test_explain_names_what_keeps_a_norm_out(function, op, reason):
    (entry,) = cutenorm.explain(function, torch.randn(4, 6, 32)).left
    assert entry.stopped_by == op and reason in entry.reason


def test_explain_refuses_what_it_cannot_call():
    with pytest.raises(TypeError, match="model must be"):
        cutenorm.explain(3)


def test_a_warm_cache_skips_the_pass_and_still_follows_eps_and_the_width(device, monkeypatch):
    runs = []
    monkeypatch.setattr(inductor_pass, "log_entries", runs.append)

    def block(x, eps):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)

    def check(width, eps, dynamic):
        torch.compiler.reset()
        compiled = torch.compile(block, backend="cutenorm", dynamic=dynamic)
        for x, own in (
            (torch.randn(5, width, device=device), eps),
            (torch.randn(5, width + 8, device=device), 3 * eps),
        ):
            torch.testing.assert_close(compiled(x, own), block(x, own))
        return len(runs)

    assert check(64, 0.3, False) == check(64, 0.3, False)
    for width, eps in ((64, 0.3), (72, 0.3), (64, 0.7)):
        check(width, eps, True)


def test_each_rank_has_its_own_key_in_inductors_caches(monkeypatch):
    own, keys = inductor_pass.PassOptions(("cuda",), False), set()
    for place in (0, 1, 1):
        monkeypatch.setattr(inductor_pass, "place_number", lambda place=place: place)
        keys.add(inductor_pass.with_pass(None, own)[inductor_pass.OPTION].uuid())
    assert len(keys) == 2
