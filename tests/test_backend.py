"""torch.compile(backend="cutenorm")."""

import pytest
import torch
import torch.nn.functional as F

from cutenorm.integrations import backend

from .helpers import BF16, FP32, inputs, python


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


# Each function, and the ops that it must end up with.
FUNCTIONS = {
    "llama": (llama, ["rmsnorm"]),
    "power operator": (lambda x, r, w, b: x * ((x**2).mean(dim=-1, keepdim=True) + 1e-6).rsqrt() * w, ["rmsnorm"]),
    "product": (lambda x, r, w, b: w * (x / torch.sqrt(1e-6 + torch.mean(x * x, -1, True))), ["rmsnorm"]),
    "square": (lambda x, r, w, b: x * torch.pow(x.square().mean([2], keepdim=True) + 1e-6, -0.5), ["rmsnorm"]),
    "t5": (lambda x, r, w, b: w * (x * torch.rsqrt(moment(x.float()) + 1e-6)).to(w.dtype), ["rmsnorm"]),
    "gemma": (
        lambda x, r, w, b: (x.float() * torch.rsqrt(moment(x.float()) + 1e-6) * (1 + w.float())).type_as(x),
        ["rmsnorm"],
    ),
    "channels": (lambda x, r, w, b: (h := x.mT) / (h.pow(2).mean(1, True) + 1e-6).sqrt() * w[:, None], ["rmsnorm"]),
    "residual": (residual, ["add_rmsnorm"]),
    "sum used first": (sum_used_first, ["rmsnorm"]),
    "centred": (centred, ["layernorm"]),
    "variance": (
        lambda x, r, w, b: (x - x.mean(-1, True)) * (x.var(-1, keepdim=True, unbiased=False) + 1e-5).rsqrt(),
        ["layernorm"],
    ),
    "functional": (lambda x, r, w, b: F.layer_norm(x, (64,), w, b), ["layer_norm"]),
    "another power": (lambda x, r, w, b: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6) * w, []),
    "eps outside the root": (lambda x, r, w, b: x / (moment(x).sqrt() + 1e-6) * w, []),
    "another tensor's moment": (lambda x, r, w, b: x * torch.rsqrt(moment(r) + 1e-6) * w, []),
    "unbiased variance": (lambda x, r, w, b: (x - x.mean(-1, True)) * (x.var(-1, keepdim=True) + 1e-5).rsqrt(), []),
    "only the moment is centred": (lambda x, r, w, b: x * torch.rsqrt(moment(x - x.mean(-1, True)) + 1e-6), []),
    "statistic used elsewhere": (statistic_used_elsewhere, []),
    "row used elsewhere": (row_used_elsewhere, []),
    "view written between": (view_written_between, []),
}


def ours_in(graph):
    targets = [node.target for node in graph.nodes if node.op == "call_function"]
    return [target.__name__.split(".")[0] for target in targets if "cutenorm" in f"{target.__module__}"]


@pytest.fixture
def graphs(monkeypatch):
    torch.compiler.reset()
    seen, replace = [], backend.replace_norms
    monkeypatch.setattr(backend, "replace_norms", lambda module: (replace(module), seen.append(module.graph)))
    return seen


def tensors_for(device, dtype):
    return [
        tensor.requires_grad_()
        for tensor in inputs((3, 5), 64, device, dtype, ("x", "residual", "weight", "bias")).values()
    ]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_is_matched(graphs, name):
    function, wanted = FUNCTIONS[name]
    tensors = tensors_for("cpu", FP32)
    actual = torch.compile(
        function, fullgraph=True, backend=lambda module, _: (backend.replace_norms(module), module)[1]
    )(*tensors)
    assert ours_in(graphs[0]) == wanted
    assert not wanted or not [
        node for node in graphs[0].nodes if "sqrt" in str(node.target) or "mean" in str(node.target)
    ]
    torch.testing.assert_close(actual, function(*tensors))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.eps = 1e-6

    def forward(self, x, r, w, b):
        total = x + r
        h = total.float()
        return w * (h * torch.rsqrt(moment(h) + self.eps)).to(x.dtype), total


@pytest.mark.parametrize("dynamic", [False, True])
def test_through_inductor_with_the_originals_rounding(device, graphs, dynamic):
    tensors = tensors_for(device, BF16)
    actual, wanted = (
        torch.compile(Layer(), backend="cutenorm", dynamic=dynamic, fullgraph=True)(*tensors),
        Layer()(*tensors),
    )
    assert ours_in(graphs[-1]) == ["add_rmsnorm"]
    assert torch.equal(actual[1], wanted[1]) and (actual[0] == wanted[0]).float().mean() > 0.99
    for ours, theirs in zip(
        *(torch.autograd.grad(y, tensors[:3], [tensors[0].detach()] * 2) for y in (actual, wanted)), strict=True
    ):
        assert (ours - theirs).float().norm() < 2**-7 * theirs.float().norm()


@pytest.mark.parametrize("imports", ["torch._dynamo, cutenorm", "cutenorm, torch._dynamo"])
def test_the_name_is_known_in_either_order_of_imports(imports):
    assert "True" in python(f"import {imports}; print(callable(torch._dynamo.lookup_backend('cutenorm')))")
