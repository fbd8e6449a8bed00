"""`fuse` and `patch` give eager's result whatever their code reads or does, by following it or by running it."""

import copy
import enum
import functools
import os
import pickle
import random
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cutenorm
from cutenorm import FusionError, fuse
from cutenorm.tracing import cache

from ..helpers import BF16, FP32, python, randn
from ..patching.test_patch import WIDTH, Written, llama, runs_ours

LOCAL, TABLE = threading.local(), {f"key {index}": 1.5 for index in range(100)}


def rms(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-3)


class Mode(enum.Enum):
    SMALL, LARGE = 2, 3


class Stateful(Written):
    def __init__(self, body):
        super().__init__(body)
        self.steps, self.name, self.first, self.second = nn.Buffer(torch.zeros(())), "first", 1.5, 2.5
        self.activations, self.number, self.mode = nn.ModuleDict({"only": nn.Tanh()}), np.float32(1.5), Mode.SMALL
        self.log, self.calls, self.sizes, self.other = [], 0, [WIDTH], nn.Parameter(torch.randn(WIDTH))

    def helper(self, y):
        return y * 2

    @property
    def gain(self):
        return self.first


def either(condition, x):
    return rms(x) * (2 if condition else 3)


def caught(m, x):
    try:
        import a_module_that_is_not_installed  # noqa: F401
    except ImportError:
        return either(m.first > 2, x)


def setting(name, value):
    return lambda m, patch: setattr(m, name, value)


def new_activation(m, patch):
    m.activations["only"] = nn.SiLU()


# Each body, and a change that it must notice. It stays fused.
FOLLOWED = {
    "a ModuleDict's entry": (lambda m, x: m.activations["only"](rms(x)), new_activation),
    "children": (lambda m, x: next(m.activations.children())(rms(x)), new_activation),
    "a dict's items": (
        lambda m, x: rms(x) * sum(each for _, each in TABLE.items()),
        lambda m, p: p.setitem(TABLE, "a", 9),
    ),
    "a computed getattr": (lambda m, x: rms(x) * getattr(m, m.name), setting("name", "second")),
    "a dict of 100": (lambda m, x: rms(x) * TABLE[f"key {7 * 9}"], lambda m, p: p.setitem(TABLE, "key 63", 4.0)),
    "a numpy number": (lambda m, x: rms(x) * m.number, setting("number", np.float32(4))),
    "an enum": (lambda m, x: either(m.mode == Mode.SMALL, x) * m.mode.value, setting("mode", Mode.LARGE)),
    "a list": (lambda m, x: F.layer_norm(x, m.sizes[:1]) * len(m.sizes), lambda m, p: m.sizes.append(1)),
    "the environment": (lambda m, x: rms(x) * float(os.environ.get("GAIN", 2)), lambda m, p: p.setenv("GAIN", "3")),
    "a method": (lambda m, x: m.helper(rms(x)), lambda m, p: p.setattr(Stateful, "helper", lambda m, y: y + 1)),
    "a method's code": (
        lambda m, x: m.helper(rms(x)),
        lambda m, p: p.setattr(Stateful.helper, "__code__", (lambda m, y: y + 1).__code__),
    ),
    "a property": (lambda m, x: rms(x) * m.gain, lambda m, p: p.setattr(Stateful, "gain", property(lambda m: 7.0))),
    "a thread's own value": (
        lambda m, x: rms(x) * getattr(LOCAL, "gain", 2),
        lambda m, p: p.setattr(LOCAL, "gain", 3, False),
    ),
    "a tensor's attribute": (lambda m, x: either(hasattr(m.scale, "tag"), x), lambda m, p: setattr(m.scale, "tag", 1)),
    "a tensor's type": (
        lambda m, x: either(isinstance(m.scale, nn.Parameter), x),
        lambda m, p: (delattr(m, "scale"), setattr(m, "scale", torch.ones(1))),
    ),
    "a need for gradients": (lambda m, x: either(m.scale.requires_grad, x), lambda m, p: m.requires_grad_(False)),
    "an int for a float": (lambda m, x: either(isinstance(m.calls, int), x), setting("calls", 0.0)),
    "a missing import": (caught, setting("first", 3.0)),
    "a parameter that an attribute hides": (
        lambda m, x: rms(x) * m.other,
        lambda m, p: vars(m).update(other=m.scale),
    ),
    "a parameter that its class hides": (
        lambda m, x: rms(x) * m.other,
        lambda m, p: p.setattr(Stateful, "other", property(lambda m: m.scale), False),
    ),
    "a buffer in place of a parameter": (
        lambda m, x: rms(x) * m.other,
        lambda m, p: (delattr(m, "other"), m.register_buffer("other", m.scale.detach())),
    ),
    "tied weights": (lambda m, x: rms(x) * m.scale + m.other, lambda m, p: setattr(m, "other", m.scale)),
}


@pytest.fixture(params=["fuse", "patch"])
def way(request):
    def patched(module):
        assert cutenorm.patch(module).replaced
        return module

    return fuse if request.param == "fuse" else patched


@pytest.mark.parametrize("name", FOLLOWED)
@pytest.mark.filterwarnings("error:cutenorm")
def test_a_change_is_followed(device, way, name, monkeypatch):
    body, change = FOLLOWED[name]
    module, x = Stateful(body).to(device), randn(5, WIDTH, device=device, dtype=FP32, grad=True)
    ours, before = way(module), body(module, x)
    torch.testing.assert_close(ours(x), before)
    change(module, monkeypatch)
    assert runs_ours(y := ours(x)) and not torch.allclose(y, before)
    torch.testing.assert_close(y, body(module, x))


@pytest.mark.parametrize("name", FOLLOWED)
@pytest.mark.long
def test_a_change_is_followed_under_compile(name, monkeypatch):
    """Where Dynamo itself misses a change in the plain function, so may we."""
    torch.compiler.reset()
    body, change = FOLLOWED[name]
    module, x = Stateful(body), torch.randn(5, WIDTH)
    ours, plain = (torch.compile(each, backend="eager") for each in (fuse(module), lambda x: body(module, x)))
    torch.testing.assert_close((ours(x), plain(x)), (body(module, x),) * 2)
    change(module, monkeypatch)
    assert any(torch.allclose(ours(x), each, atol=1e-4) for each in (body(module, x), plain(x)))


@pytest.mark.parametrize("name", ["a ModuleDict's entry", "a computed getattr", "an enum"])
def test_modules_of_one_class_share_a_trace_only_if_they_read_the_same(name, monkeypatch):
    body, change = FOLLOWED[name]
    model, x = nn.ModuleList([Stateful(body) for _ in range(4)]), torch.randn(5, WIDTH)
    change(model[1], monkeypatch)
    cutenorm.patch(model)
    traces, real = [], cache.attempt
    monkeypatch.setattr(cache, "attempt", lambda *arguments: traces.append(1) or real(*arguments))
    monkeypatch.setattr(cache, "scenarios", type(cache.scenarios)())
    torch.testing.assert_close([each(x) for each in model], [body(each, x) for each in model])
    assert len(traces) == 2


def test_tensors_that_were_the_same_at_the_trace(way):
    body = FOLLOWED["tied weights"][0]
    tied, untied, x = Stateful(body), Stateful(body), torch.randn(5, WIDTH)
    tied.other = tied.scale
    torch.testing.assert_close([way(each)(x) for each in (tied, untied)], [body(each, x) for each in (tied, untied)])
    one = torch.randn(WIDTH)
    y = torch.func.functional_call(untied, {"scale": one, "other": one}, x)
    torch.testing.assert_close((y, untied(x)), (rms(x) * one + one, body(untied, x)))


CALLERS_STATE = {
    "grad mode": (lambda m, x: either(torch.is_grad_enabled(), x), torch.no_grad),
    "inference mode": (lambda m, x: either(torch.is_inference_mode_enabled(), x), torch.inference_mode),
    "autocast": (lambda m, x: either(torch.is_autocast_enabled("cpu"), x), functools.partial(torch.autocast, "cpu")),
}


@pytest.mark.parametrize("name", CALLERS_STATE)
@pytest.mark.filterwarnings("error:cutenorm")
def test_the_callers_modes(way, name):
    body, context = CALLERS_STATE[name]
    ours, x = way(Written(body)), torch.randn(5, WIDTH)
    for _ in range(2):
        torch.testing.assert_close(ours(x), body(None, x))
        with context():
            torch.testing.assert_close(ours(x), body(None, x))


def test_the_default_dtype(way):
    body = lambda m, x: F.rms_norm(x, (WIDTH,), eps=torch.finfo().eps)  # noqa: E731
    ours, x = way(Written(body)), 1e-2 * torch.randn(5, WIDTH)
    ours(x)
    torch.set_default_dtype(BF16)
    try:
        torch.testing.assert_close(ours(x), body(None, x))
    finally:
        torch.set_default_dtype(FP32)


@pytest.mark.parametrize(
    "question", [lambda s: 3 in s, lambda s: s.count(3), lambda s: s > (2, 99), lambda s: "3" in f"{s}"]
)
def test_any_question_about_a_shape_reads_its_sizes(way, question):
    ours = way(Written(lambda m, x: either(question(x.shape), x)))
    for x in (torch.randn(2, 5, WIDTH), torch.randn(3, 5, WIDTH)):
        torch.testing.assert_close(ours(x), either(question(x.shape), x))


def counts(m, x):
    m.calls += 1
    return rms(x) * m.calls


def tags(m, x):
    x.tag = m.first
    return rms(x)


def swallows(m, x):
    try:
        gain = random.random()
    except Exception:
        gain = 1.0
    return rms(x) * gain


def swallows_all(m, x):
    try:
        gain = random.random()
    except:  # noqa: E722
        gain = 1.0
    return rms(x) * gain


UNFOLLOWED = {
    "a write through data": lambda m, x: (m.steps.data.add_(1), rms(x))[1],
    "a write through detach": lambda m, x: (m.steps.detach().add_(1), rms(x))[1],
    "random numbers": lambda m, x: rms(x) * random.uniform(1, 2),
    "a counter": counts,
    "a list that grows": lambda m, x: m.log.append(1) or rms(x),
    "a tensor's new attribute": tags,
    "a hook on a tensor": lambda m, x: x.register_hook(lambda gradient: m.log.append(1)) and rms(x),
    "identity": lambda m, x: either(m.scale is m.other, x),
    "strides": lambda m, x: either(x.stride(0) > WIDTH, x),
    "a handler": swallows,
    "a bare handler": swallows_all,
}


def three_calls(function, module, x):
    random.seed(0)
    results = [function(x) for _ in range(3)]
    torch.autograd.backward(results, results)
    return results, x.grad, module.steps, module.calls, len(module.log), hasattr(x, "tag")


@pytest.mark.parametrize("name", UNFOLLOWED)
def test_a_fused_function_that_cannot_be_followed_runs_unfused_with_one_warning(device, name):
    theirs, x = Stateful(UNFOLLOWED[name]).to(device), randn(5, WIDTH, device=device, dtype=FP32, grad=True)
    ours = copy.deepcopy(theirs)
    with pytest.warns(UserWarning, match="cutenorm runs .* unfused") as caught:
        actual = three_calls(fuse(ours), ours, x.detach().requires_grad_())
    assert len(caught) == 1
    torch.testing.assert_close(actual, three_calls(theirs, theirs, x), rtol=0, atol=0)


@pytest.mark.parametrize("name", UNFOLLOWED)
def test_patch_leaves_what_cannot_be_followed_and_says_why(name):
    module, state = Stateful(UNFOLLOWED[name]), random.getstate()
    (entry,) = cutenorm.patch(nn.ModuleDict({"norm": module})).entries
    assert not entry.variant and "none of the shapes" not in entry.notes
    assert (module.steps, module.calls, module.log, random.getstate()) == (0, 0, [], state)


def test_an_op_that_no_kernel_has_is_refused_after_an_effect_too():
    with pytest.raises(FusionError, match="aten.sin"):
        fuse(lambda x: (rms(x) * random.random()).sin())(torch.randn(5, WIDTH))


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_that_is_added_later_runs(way, everywhere):
    module, x = Stateful(FOLLOWED["a ModuleDict's entry"][0]), torch.randn(5, WIDTH)
    ours = way(module)
    ours(x)
    add = (
        nn.modules.module.register_module_forward_hook
        if everywhere
        else module.activations["only"].register_forward_hook
    )
    with add(lambda m, _, y: 2 * y if isinstance(m, nn.Tanh) else y), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.testing.assert_close(ours(x), 2 * rms(x).tanh())
    assert runs_ours(ours(x.requires_grad_()))


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.fused = nn.Parameter(torch.randn(WIDTH)), fuse(self.block)

    def block(self, x):
        return rms(x) * self.scale


@fuse
def decorated(x):
    return rms(x)


def test_a_copy_uses_its_own_weights():
    original, x = Holder(), torch.randn(5, WIDTH)
    original.fused(x)
    for duplicate in (copy.deepcopy(original), pickle.loads(pickle.dumps(original))):
        nn.init.normal_(duplicate.scale)
        torch.testing.assert_close(duplicate.fused(x), duplicate.block(x))
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_a_decorator_round_a_fused_or_patched_function_is_followed():
    cutenorm.patch(module := nn.LayerNorm(WIDTH))
    doubled = [
        functools.wraps(each)(lambda *tensors, each=each: 2 * each(*tensors))
        for each in (decorated, type(module).forward)
    ]
    x = torch.randn(5, WIDTH)
    torch.testing.assert_close(fuse(lambda x: doubled[0](x) + doubled[1](module, x))(x), 2 * (rms(x) + module(x)))


KINKS = {
    "std": lambda x: (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-3),
    "norm": lambda x: x / (x.norm(dim=-1, keepdim=True) + 1e-3),
    "normalize": lambda x: F.normalize(x, dim=-1, eps=1e-3),
    "a root that is clamped before": lambda x: x / (x.pow(2).sum(-1, keepdim=True).clamp(min=1e-6).sqrt()),
    "a root of a clamp at zero": lambda x: x / (((x * x).mean(-1, keepdim=True) - 0.01).clamp(min=0).sqrt() + 1),
    "a root after relu": lambda x: x / ((x * x).mean(-1, keepdim=True).relu().sqrt() + 1),
    "a plain root": lambda x: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-3),
    "a power": lambda x: x / (x.var(-1, keepdim=True) ** 0.5 + 1e-3),
    "a quotient": lambda x: x / x.norm(dim=-1, keepdim=True),
    "a reciprocal": lambda x: x * x.pow(2).sum(-1, keepdim=True).rsqrt().clamp(max=10),
}


@pytest.mark.parametrize("name", KINKS)
def test_a_row_of_zeros_gets_torchs_derivative(device, name):
    x = randn(4, WIDTH, device=device, dtype=FP32).index_fill(0, torch.tensor([1], device=device), 0).requires_grad_()
    dy = torch.randn_like(x)
    ours, theirs = (torch.autograd.grad(each(x), x, dy) for each in (fuse(KINKS[name]), KINKS[name]))
    ours, theirs = (each.where(each.isfinite(), torch.nan) for (each,) in (ours, theirs))
    torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=1e-4, atol=1e-4)


def grouped(x):
    return F.group_norm(x.transpose(1, 2), 4).transpose(1, 2)


VIEWS = {
    "a transpose of an expanded x": (lambda x: rms(x.transpose(0, 1)), lambda x: x[:1, :1].expand(3, 5, -1)),
    "a returned contiguous x": (lambda x: (rms(x), x.contiguous()), lambda x: x[:, :2]),
    "a returned detached x": (lambda x: (rms(x), x.detach()), lambda x: x),
    "a result and its detached self": (lambda x: (y := rms(x), y.detach()), lambda x: x),
    "an expanded result": (lambda x: (rms(x), x.sum(-1, keepdim=True).expand_as(x)), lambda x: x),
    "a GroupNorm that transposes": (grouped, lambda x: x),
}


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.filterwarnings("ignore:cutenorm")
def test_views_give_eagers_shapes_strides_and_aliases(device, name):
    function, view = VIEWS[name]
    cutenorm.patch(module := Written(lambda m, x: function(x)))
    dense = randn(3, 5, WIDTH, device=device, dtype=FP32)
    for ours in (fuse(function), module):
        for x in (dense, view(dense)):
            results = [each if isinstance(each, tuple) else (each,) for each in (ours(x), function(x))]
            torch.testing.assert_close(*results, check_stride=True)
            starts = [
                [[own.data_ptr() == other.data_ptr() for other in (x, *each)] for own in each] for each in results
            ]
            assert starts[0] == starts[1]


def test_fuse_round_a_patched_norm_of_a_parameter():
    cutenorm.patch(norm := nn.LayerNorm(WIDTH))
    table, x = nn.Parameter(torch.randn(5, WIDTH)), torch.randn(5, WIDTH)
    torch.testing.assert_close(fuse(lambda x: x + norm(table))(x), x + F.layer_norm(table, (WIDTH,)))


@pytest.mark.long
def test_threads_that_end_first_and_that_outlive_the_main_one():
    code = """
        import threading, time, torch, cutenorm
        def run(width):
            norm = cutenorm.fuse(lambda x: torch.nn.functional.rms_norm(x, (width,)))
            print(norm(torch.ones(2, width)).sum().round())
        (first := threading.Thread(target=run, args=[4])).start()
        first.join()
        run(8)
        threading.Thread(target=lambda: (threading.main_thread().join(), run(16))).start()
    """
    assert "tensor(8.)\ntensor(16.)\ntensor(32.)" in python(code)


def test_threads_trace_at_once(way):
    modules, x, results = [Stateful(lambda m, x: rms(x) * m.first) for _ in range(8)], torch.randn(5, WIDTH), {}
    functions = [way(each) for each in modules]

    def run(index):
        modules[index].first = index + 3.0
        results[index] = functions[index](x)

    threads = [threading.Thread(target=run, args=[index]) for index in range(8)]
    for step in ("start", "join"):
        [getattr(each, step)() for each in threads]
    torch.testing.assert_close(results, {index: rms(x) * (index + 3) for index in range(8)})


def test_a_write_to_what_the_kernel_saved_says_what_to_do(device):
    cutenorm.patch(norm := Written(llama).to(device, BF16))
    x = randn(5, WIDTH, device=device, grad=True) * 1
    x += norm(x)
    with pytest.raises(RuntimeError, match=r"cutenorm kernel saved.*Write `x = x \+ y`.*skip="):
        x.sum().backward()


@pytest.mark.filterwarnings("ignore:cutenorm")
def test_per_sample_gradients_of_a_patched_module():
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    theirs, x = nn.Sequential(nn.LayerNorm(WIDTH), nn.GroupNorm(1, 5)), torch.randn(3, 5, WIDTH)
    cutenorm.patch(ours := copy.deepcopy(theirs))
    ours(x)
    for each in (ours, theirs):
        call_for_per_sample_grads(each)(x).sin().sum().backward()
    torch.testing.assert_close(*([p.grad_sample for p in each.parameters()] for each in (ours, theirs)))


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result.add(result) if func is F.rms_norm else result


@pytest.mark.filterwarnings("ignore:cutenorm")
def test_a_subclass_keeps_its_own_meaning_of_an_op(way):
    ours, x = way(Written(lambda m, x: rms(x))), torch.randn(5, WIDTH)
    ours(x)
    torch.testing.assert_close(ours(x.as_subclass(Doubling)).as_subclass(torch.Tensor), 2 * rms(x))


@pytest.mark.parametrize("dtype", [FP32, torch.float64])
@pytest.mark.filterwarnings("error:cutenorm")
def test_a_number_in_a_cpu_tensor(device, way, dtype):
    module, x = Written(lambda m, x: rms(x) * torch.tensor(0.3) * m.number), randn(50, WIDTH, device=device, grad=True)
    module.number = torch.tensor(0.7, dtype=dtype)
    ours = way(module)
    for _ in range(2):
        module.number += 0.6
        assert runs_ours(y := ours(x)) and (y == module.body(module, x)).float().mean() > 0.99
    module.number.requires_grad_()
    gradients = [torch.autograd.grad(each, module.number, x) for each in (ours(x), module.body(module, x))]
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0)


def test_a_number_as_the_first_operand(device):
    x = randn(5, WIDTH, device=device, dtype=FP32)
    torch.testing.assert_close(fuse(lambda x: torch.mul(2.5, rms(x)))(x), 2.5 * rms(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (rms(x), rms(x[0])),
        lambda x: rms(x) * x[..., :8].sum(-1, keepdim=True).expand(-1, -1, 3).sum(-1, keepdim=True),
        lambda x: tuple(rms(x[:, :count]) for count in range(1, 6)),
        lambda x: F.softplus(rms(x), 2.0),
        lambda x: torch.sigmoid(rms(x), out=torch.empty_like(x)),
        lambda x: rms(x) * torch.tensor([1.0, 2.0]).sum(),
        lambda x: rms(x) * torch.rand_like(x),
        lambda x: (rms(x), torch.empty_like(x)),
    ],
)
def test_a_refusal_is_a_fusion_error(device, function):
    with pytest.raises(FusionError):
        fuse(function)(randn(3, 5, WIDTH, device=device))


def test_a_patched_norm_keeps_torchs_warnings_and_refusals(device):
    model = nn.ModuleList([nn.InstanceNorm2d(4), nn.GroupNorm(6, 6)]).to(device)
    assert len(cutenorm.patch(model).replaced) == 2
    for _ in range(2):
        model[0](torch.randn(2, 4, 3, 3, device=device)), model[1](torch.randn(2, 6, 1, 1, device=device))
        with pytest.warns(UserWarning, match="does not match num_features"):
            model[0](torch.randn(2, 5, 3, 3, device=device))
        with pytest.raises(ValueError, match="more than 1 spatial element"):
            model[0](torch.randn(2, 4, 1, 1, device=device))
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            model[1](torch.randn(1, 6, 1, 1, device=device))


def test_an_activation_that_a_table_makes_at_each_call(device):
    class Table(dict):
        def __getitem__(self, key):
            kind, options = super().__getitem__(key)
            return kind(**options)

    class Counting(torch.nn.Tanh):
        def __init__(self):
            super().__init__()
            made.append(1)

    def function(x):
        return table["used"](F.rms_norm(x, (8,)))

    table, made, fused, x = Table(), [], cutenorm.fuse(function), torch.randn(3, 8, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for table["used"] in [(torch.nn.SiLU, {}), *((torch.nn.LeakyReLU, {"negative_slope": n}) for n in (0.1, 0.3))]:
            torch.testing.assert_close(fused(x), function(x))
    table["used"] = Counting, {}
    with pytest.warns(UserWarning, match="unfused"):
        torch.testing.assert_close(fused(x), F.rms_norm(x, (8,)).tanh())
    assert made == [1]
