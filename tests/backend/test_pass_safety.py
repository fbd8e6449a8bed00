"""The compile pass changes no result, whatever else the graph does; and it wastes neither bytes nor compiles."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import cutenorm
from cutenorm.backend import fusing
from scripts import fuzz_programs, random_programs

from ..helpers import BF16, FP32, long_except, randn
from .test_backend import SIZES, assert_near, fusing_backend, graphs_know_group_norms_strides, moment, with_gradients

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

WIDTH = 16


def rms(x):
    return x * torch.rsqrt(moment(x) + 1e-3)


def rotated(x, table):
    first, second = rms(x).chunk(2, -1)
    return rms(x) * table + torch.cat([-second, first], -1) * table.sin()


def writes_between(x, r, w):
    h = x.detach() * 1
    y = F.layer_norm(h, (WIDTH,))
    z = nn.LeakyReLU(0.5, inplace=True)(h)
    return y * w, z


def writes_to_out(x, r, w):
    buffer = torch.zeros_like(x)
    torch.sigmoid(F.layer_norm(x.detach(), (WIDTH,)), out=buffer)
    return buffer * w, buffer


def shares_a_buffer(x, r, w):
    buffer, table = x.detach().clone(), w.detach()
    q = rotated(buffer, table)
    buffer.copy_(r.detach())
    return q * w, rotated(buffer, table)


def k_without_gradients(x, r, w):
    table = w.detach()
    q = rotated(x, table)
    with torch.no_grad():
        k = rotated(r, table)
    return k, q @ k.mT


def noise_without_gradients(x, r, w):
    h = x * w
    with torch.no_grad():
        h += r
    return (F.layer_norm(h, (WIDTH,)),)


def reshapes_in_place(x, r, w):
    y = F.layer_norm(x, (WIDTH,), w)
    return (y.transpose_(0, 1) * 2,)


def written_through_a_view(x, r, w):
    y = F.group_norm(x.transpose(1, 3), 4, w)
    y.view(len(y), -1)[:, :5].mul_(3)
    return y, x.flatten().view_as(y) + y.flatten().view_as(y)


def returned_twice(x, r, w):
    y = F.normalize(x, dim=1) * w
    return y.detach(), y


def dropped_and_written(x, r, w):
    h = x * w
    F.dropout(h, 0.0).add_(1)
    return (F.layer_norm(x + r, (WIDTH,)),)


@torch.library.custom_op("elsewhere::rms_norm", mutates_args=())
def other_rms_norm(x: torch.Tensor, shape: list[int]) -> torch.Tensor:
    return x + 1


@torch.library.custom_op("elsewhere::conv2d", mutates_args=())
def other_conv2d(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return x * bias


@torch.library.custom_op("elsewhere::scale", mutates_args=["x"])
def other_write(x: torch.Tensor) -> None:
    x.mul_(2)


other_rms_norm.register_fake(lambda x, shape: torch.empty_like(x))
other_conv2d.register_fake(lambda x, weight, bias: torch.empty_like(x))


def other_names(x, r, w):
    h = torch.ops.elsewhere.conv2d(torch.ops.elsewhere.rms_norm(x.detach(), [WIDTH]), r.detach(), w.detach())
    return (F.layer_norm(h, (WIDTH,), w),)


def written_by_another_library(x, r, w):
    h = x.detach().clone()
    scale = torch.rsqrt(moment(h) + 1e-3)
    other_write(h)
    return (h * scale * w,)


def with_a_number_on_the_cpu(x, r, w):
    return (F.layer_norm(x, (WIDTH,), w) * torch.tensor(0.5, device="cpu"),)


def with_a_tangent(x, r, w):
    with forward_ad.dual_level():
        return (forward_ad.unpack_dual(rms(forward_ad.make_dual(x.detach(), r.detach()))).tangent * w,)


FUNCTIONS = [writes_between, writes_to_out, shares_a_buffer, k_without_gradients, noise_without_gradients]
FUNCTIONS += [reshapes_in_place, written_through_a_view, returned_twice, dropped_and_written, other_names]
FUNCTIONS += [written_by_another_library, with_a_number_on_the_cpu, with_a_tangent]


def outcome(function, tensors):
    results = function(*tensors)
    return *results, *with_gradients([each for each in results if each.requires_grad], tensors)


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_eagers_values_gradients_and_strides(device, function):
    backend = "cutenorm" if device == "cuda" else fusing_backend([])
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    for batch in (2, 3):
        shapes = (batch, 4, 6, WIDTH), (batch, 4, 6, WIDTH), (WIDTH,)
        tensors = [randn(*shape, device=device, dtype=FP32, grad=True) for shape in shapes]
        actual, wanted = outcome(compiled, tensors), outcome(function, tensors)
        torch.testing.assert_close(actual, wanted, rtol=1e-4, atol=1e-4)
        assert actual[0].stride() == wanted[0].stride()


@pytest.mark.parametrize("inner", long_except(["aot_eager"], ["aot_eager", "inductor"]))
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (0, 1, 3, 2), (3, 2, 1, 0)], ids=str)
def test_a_group_norms_result_has_eagers_strides(device, order, inner):
    def function(x, weight):
        y = F.silu(F.group_norm(x, 2, weight))
        return y, y.as_strided((7,), (3,)) + 1

    x = torch.empty_permuted((2, 8, 4, 6), order, device=device).normal_()
    compiled = torch.compile(function, backend=fusing_backend(formulas := [], inner), fullgraph=True)
    weight = randn(8, device=device, dtype=FP32)
    torch.testing.assert_close(compiled(x, weight), function(x, weight), check_stride=True)
    assert len(formulas) == graphs_know_group_norms_strides(x)


def masked(x, mask, scale):
    return F.layer_norm(x, (WIDTH,)) @ x.mT * scale, mask.sum(-1), mask.float().mean(-1).sqrt()


def scaled(x, mask, scale):
    return F.layer_norm(x * scale, (WIDTH,)) * scale, mask.pow(2).sum(-1).sqrt()


@pytest.mark.parametrize("function", [masked, scaled])
def test_it_compiles_no_more_often_than_plain_torch(function):
    counts = []
    for backend in ("aot_eager", fusing_backend([])):
        torch.compiler.reset()
        compiled = torch.compile(function, backend=(counter := CompileCounterWithBackend(backend)), dynamic=True)
        for length, scale in ((5, 0.3), (7, 0.6), (9, 0.9), (11, 1.2)):
            tensors = torch.randn(2, length, WIDTH), torch.rand(3, length + 20)
            torch.testing.assert_close(compiled(*tensors, scale), function(*tensors, scale))
        counts.append(counter.frame_count)
    assert counts[1] <= counts[0]


def test_a_graph_is_tied_to_the_width_of_a_norm_that_is_taken():
    compiled = torch.compile(rms, backend=fusing_backend(formulas := []), dynamic=True)
    for shape in ((3, 8), (5, 8), (7, 12), (9, 12)):
        torch.testing.assert_close(compiled(x := torch.randn(shape)), rms(x))
    assert len(formulas) == 2


def test_any_failure_in_the_pass_leaves_the_norm_to_inductor(monkeypatch):
    monkeypatch.setattr(fusing, "dry_run", lambda *_: 1 / 0)
    x = torch.randn(3, 8)
    torch.testing.assert_close(torch.compile(rms, backend=fusing_backend(formulas := []))(x), rms(x))
    assert not formulas


def test_a_result_that_three_fp32_adapters_read_is_stored_once_for_them(device):
    def function(x, base, adapters):
        y = F.layer_norm(x, (WIDTH,))
        return [F.linear(y, base) + F.linear(y.to(each.dtype), each) for each in adapters]

    tensors = randn(5, WIDTH, device=device), randn(4, WIDTH, device=device), [*torch.randn(3, 4, WIDTH, device=device)]
    assert_near(torch.compile(function, backend=fusing_backend(formulas := []))(*tensors), function(*tensors), 2**-7)
    assert [output.dtype for output in formulas[0].outputs] == ["bfloat16", "float32"]


@pytest.mark.parametrize("mode", ["autocast", "checkpointing"])
@pytest.mark.long
def test_qwen3_keeps_all_its_launches(device, mode):
    config = transformers.Qwen3Config(**SIZES, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    theirs = transformers.AutoModel.from_config(config).to(device).train()
    ours, tokens = copy.deepcopy(theirs), torch.randint(100, (2, 9), device=device)
    if mode == "checkpointing":
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    compiled = torch.compile(ours, backend=fusing_backend(formulas := []))
    with torch.autocast(device, BF16, enabled=mode == "autocast"):
        results = compiled(tokens)[0], theirs(tokens)[0]
    actual, wanted = (
        with_gradients(y, list(model.parameters())) for y, model in zip(results, (ours, theirs), strict=True)
    )
    assert_near(actual, wanted, 2**-4 if mode == "autocast" else 1e-4)
    parts = [len(formula.parts) for formula in formulas]
    assert parts == ([2, 1, 1] if mode == "autocast" else [1, 2, 1]) * 2  # A checkpoint's input is stored anyway.


@pytest.mark.parametrize("seed", long_except(range(4), range(40)))
def test_random_programs_in_all_three_ways(device, seed, exact_convolutions):
    assert fuzz_programs.check(seed, device, "aot_eager").keys() >= {"patch"}


def test_the_fuzzer_notices_a_lost_write(monkeypatch):
    source = "def forward(self, x, r):\n    self.calls += 1\n    return self.norm(x),"
    monkeypatch.setattr(random_programs, "source_of", lambda seed: source)
    monkeypatch.setattr(fuzz_programs.cutenorm, "fuse", lambda model: lambda x, r: (model.norm(x),))
    with pytest.raises(AssertionError, match="other effects"):
        fuzz_programs.check(0, "cpu", "aot_eager")


READERS = {
    "a product": (True, lambda y, matrix: F.linear(y.flatten(2).transpose(1, 2), matrix)),
    "a view": (False, lambda y, matrix: y.view(-1, 8) @ matrix),
    "a product and the caller": (False, lambda y, matrix: [y.movedim(1, -1) @ matrix, y.transpose(1, 2)]),
    "a write": (False, lambda y, matrix: [y.reshape(2, -1).add_(1).sum(), y.movedim(1, -1) @ matrix]),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("shape", [(2, 8, 24), (2, 8, 4, 6)], ids=str)
def test_a_group_norm_stays_channels_last_only_where_no_reader_can_tell(device, shape, name):
    stays, read = READERS[name]

    def function(x, matrix):
        return read(F.group_norm(x, 2), matrix)

    x = randn(2, *shape[2:], 8, device=device, dtype=FP32).movedim(-1, 1)
    matrix, in_torch = randn(8, 8, device=device, dtype=FP32), F.group_norm(x, 2)
    if not in_torch.is_contiguous():
        pytest.skip("torch's own result is channels-last here")
    compiled = torch.compile(function, backend=fusing_backend(formulas := []), fullgraph=True)
    torch.testing.assert_close(compiled(x, matrix), function(x, matrix), rtol=1e-4, atol=1e-4, check_stride=True)
    assert [formula.outputs[0].order[-1] == 1 for formula in formulas] in ([[True]] if stays else [[False], []])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_group_norm_that_changes_the_layout_leaves_its_pad(is_transposed):
    def function(x):
        return F.pad(F.silu(F.group_norm(x, 2)), (1, 1, 1, 1))

    x = torch.randn(2, 8, 6, 6)
    (entry,) = cutenorm.explain(function, x.mT if is_transposed else x).entries
    assert ("pad" not in entry.ops) == ("change the memory format" in entry.reason) == is_transposed
