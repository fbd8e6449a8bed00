"""Patched modules and the drop-ins, with what else may happen to a model: new state, hooks, copies and tracers."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cutenorm

from ..helpers import BF16, FP32, randn
from .test_patch import WIDTH, Written, assert_same_maths, llama, patched_pair, runs_ours, unit

pytestmark = pytest.mark.filterwarnings("error:cutenorm leaves")


def fast_norm(m, x):
    """As timm's, which stays in 16 bits under autocast."""
    if not torch.is_autocast_enabled(x.device.type):
        return F.layer_norm(x, (WIDTH,), m.scale.to(x.dtype))
    dtype = torch.get_autocast_dtype(x.device.type)
    with torch.autocast(x.device.type, enabled=False):
        return F.normalize(F.layer_norm(x.to(dtype), (WIDTH,), m.scale.to(dtype)), dim=-1)


BRANCHES = {
    "autocast": fast_norm,
    "device": lambda m, x: llama(m, x) * (2 if x.is_cuda else 3),
    "length": lambda m, x: llama(m, x) * (2 if x.shape[1] > 40 else 3),
    "training": lambda m, x: llama(m, x) * (2 if m.training else 3),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_each_branch_is_the_originals(device, name):
    theirs, ours, _ = patched_pair(Written(BRANCHES[name]), device, FP32)
    for length, flag in ((32, False), (64, True), (32, True), (64, False)):
        x = randn(4, length, WIDTH, device=device, dtype=FP32)
        with torch.autocast(device, BF16, enabled=flag):
            assert_same_maths(y := ours.train(flag)(x), theirs.train(flag)(x))
        assert runs_ours(y)


class Loose(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = torch.ones(WIDTH), 1e-6

    def forward(self, x):
        y = unit(x, self.eps) * self.weight
        return y + self.bias if hasattr(self, "bias") else y


def test_state_that_changes_after_patching(device):
    theirs, ours, report = patched_pair(Loose(), device, FP32)
    x = randn(8, WIDTH, device=device, dtype=FP32, grad=True)
    for name, value in (
        ("weight", x[0].detach()),
        ("weight", x[1].detach()),
        ("bias", nn.Parameter(x[2].detach())),
        ("eps", 0.5),
        ("weight", nn.Parameter(x[3, :1].detach())),
    ):
        for module in (theirs, ours):
            setattr(module, name, value)
        assert report.replaced and runs_ours(y := ours(x))
        assert_same_maths(y, theirs(x))


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(WIDTH), lambda: Written(llama)])
def test_weights_that_exist_only_during_the_call(device, make):
    """As with ZeRO-3, which empties a parameter, and FSDP1, which puts a plain view in its place."""
    theirs = make().to(device)
    emptied, replaced, x = copy.deepcopy(theirs), copy.deepcopy(theirs), randn(8, WIDTH, device=device, dtype=FP32)
    for parameter in emptied.parameters():
        parameter.data = x.new_empty(0)
    assert cutenorm.patch(emptied).replaced and cutenorm.patch(replaced).replaced
    for _ in range(2):
        for name, parameter in theirs.named_parameters():
            getattr(emptied, name).data = nn.init.normal_(parameter).data.clone()
            delattr(replaced, name)
            setattr(replaced, name, parameter[:])
        for ours in (emptied, replaced):
            assert runs_ours(y := ours(x))
            assert_same_maths(y, theirs(x))


@pytest.mark.parametrize("patch_first", [False, True])
def test_offloading(device, patch_first):
    accelerate = pytest.importorskip("accelerate")
    theirs = nn.Sequential(nn.Linear(WIDTH, WIDTH), Written(llama), nn.LayerNorm(WIDTH))
    ours, x = copy.deepcopy(theirs), randn(8, WIDTH, device=device, dtype=FP32, grad=True)
    if patch_first:
        cutenorm.patch(ours)
    accelerate.cpu_offload(ours, torch.device(device))
    assert patch_first or len(cutenorm.patch(ours).replaced) == 2
    duplicate, wanted = copy.deepcopy(ours), theirs.to(device)(x)
    cutenorm.unpatch(ours)
    assert runs_ours(duplicate(x)) and not runs_ours(ours(x)) and type(ours[2]) is nn.LayerNorm
    torch.testing.assert_close((duplicate(x), ours(x)), (wanted, wanted))


class Particular(nn.LayerNorm):
    subclasses = []

    def __init_subclass__(cls, *, key):
        cls.subclasses.append(key)

    def __getstate__(self):
        return {name: value for name, value in super().__getstate__().items() if name != "unpicklable"}


def test_a_class_with_its_own_state_and_subclass_hook():
    model, x = Particular(WIDTH), torch.randn(3, WIDTH)
    model.unpicklable = lambda: None
    assert cutenorm.patch(model).replaced and not Particular.subclasses
    restored = pickle.loads(pickle.dumps(model))
    assert runs_ours(restored(x)) and not hasattr(restored, "unpicklable")


def test_a_class_whose_forward_is_changed_later(monkeypatch):
    model, x = Written(llama), torch.randn(3, WIDTH, requires_grad=True)
    cutenorm.patch(model)
    monkeypatch.setattr(Written, "forward", lambda self, x: 2 * unit(x))
    assert torch.equal(model(x), 2 * unit(x))
    assert cutenorm.patch(model).replaced and runs_ours(model(x))
    torch.testing.assert_close(model(x), 2 * unit(x))


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(WIDTH), lambda: Written(llama)])
def test_fuse_takes_a_patched_modules_steps(make):
    theirs, ours, _ = patched_pair(make(), "cpu", FP32)
    x = torch.randn(3, WIDTH)
    torch.testing.assert_close(cutenorm.fuse(lambda x: ours(x + x).relu())(x), theirs(x + x).relu())


def test_hooks_inside_a_replaced_module_still_run():
    model, calls = Written(lambda m, x: m.activation(llama(m, x))), []
    model.activation = nn.SiLU()
    assert "silu" in cutenorm.patch(model).replaced[0].variant and runs_ours(model(torch.randn(3, WIDTH)))
    model.activation.register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(UserWarning, match="hooks"):
        model(torch.randn(3, WIDTH))
    assert calls == [1]


def test_deleting_a_patched_model_frees_it_at_once():
    model = nn.LayerNorm(WIDTH)
    cutenorm.patch(model)
    model(torch.randn(2, WIDTH))
    gc.collect()
    weight = weakref.ref(model.weight)
    del model
    assert weight() is None


def to_onnx(model, x):
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(torch.onnx.export(model, (x,), input_names=["x"], verbose=False).model_proto)
    return lambda x: torch.from_numpy(evaluator.run(None, {"x": x.numpy()})[0])


def saved_and_loaded(scripted):
    torch.jit.save(scripted, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


TRACERS = {
    "jit.trace": lambda model, x: saved_and_loaded(torch.jit.trace(model, x)),
    "jit.script": lambda model, x: saved_and_loaded(torch.jit.script(model)),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "onnx": to_onnx,
}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("way", ["patched", "drop-ins"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.long
def test_tracers_and_exporters(tracer, way):
    def model_of(library):
        return nn.Sequential(library.LayerNorm(8), Plain(), library.GroupNorm(2, 4), library.RMSNorm(8, 1e-6)).eval()

    theirs, ours, x = model_of(nn), model_of(nn if way == "patched" else cutenorm.nn), torch.randn(3, 4, 8)
    ours.load_state_dict(theirs.state_dict())
    assert way != "patched" or len(cutenorm.patch(ours).replaced) == 4
    ours(x)
    torch.testing.assert_close(TRACERS[tracer](ours, x)(-x), theirs(-x))
    assert runs_ours(ours(x))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_nested_tensors(device, name):
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(5, 8)], layout=torch.jagged, device=device)
    theirs, patched, _ = patched_pair(getattr(nn, name)(8), device, FP32)
    for ours in (patched, getattr(cutenorm.nn, name)(8, device=device)):
        assert torch.equal(ours(x).values(), theirs(x).values())


def test_modules_compile_one_by_one():
    torch.compiler.reset()
    for make in (nn.LayerNorm, nn.RMSNorm, lambda width: Written(llama, (width,))):
        for width in (8, 16, 24):
            theirs, ours, _ = patched_pair(make(width), "cpu", FP32)
            ours.compile(backend="eager", fullgraph=True, dynamic=False)
            assert torch.equal(ours(x := torch.randn(3, width)), theirs(x))
