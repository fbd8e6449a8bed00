"""cutenorm.patch on hand-written modules."""

import copy
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import cutenorm

from ..helpers import BF16, FP16, FP32, LAYOUTS, ROOT, kernels_of, laid_out, randn

WIDTH = 64


class Written(nn.Module):
    """A module whose name says nothing, with the body that it is given."""

    def __init__(self, body, shape=(WIDTH,), bias=False):
        super().__init__()
        self.body = body
        self.scale = nn.Parameter(torch.randn(shape))
        self.shift = nn.Parameter(torch.randn(shape)) if bias else None

    def forward(self, hidden):
        return self.body(self, hidden)


def unit(x, eps=1e-6, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def llama(m, x):
    return m.scale * unit(x.float()).to(x.dtype)


def t5(m, x):
    n = x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
    return m.scale * (n.to(m.scale.dtype) if m.scale.dtype != FP32 else n)


def gemma(m, x):
    return (unit(x.float(), 1e-5) * (1 + m.scale.float())).type_as(x)


def centred(m, x):
    return (unit(x.float() - x.float().mean(-1, keepdim=True), 1e-12) * m.scale.float() + m.shift.float()).to(x.dtype)


VARIANTS = {
    llama: "rmsnorm(eps=1e-06, round_to=bfloat16)",
    t5: "rmsnorm(eps=1e-06, round_to=bfloat16)",
    gemma: "rmsnorm(eps=1e-05, weight_offset=1)",
    centred: "layernorm(eps=1e-12, bias)",
}
OTHER_FORMULAS = {
    "eps outside the root": lambda m, x: m.scale * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6),
    "unbiased variance": lambda m, x: (
        m.scale * (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-6).sqrt()
    ),
    "an L2 norm": lambda m, x: m.scale * x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-6),
    "a clamp": lambda m, x: m.scale * unit(x.clamp(-1, 1)),
    "a stopped gradient": lambda m, x: m.scale * x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-6),
    "the weight before the norm": lambda m, x: unit(m.scale * x),
    "an activation": lambda m, x: F.silu(F.normalize(x, dim=-1) * m.scale),
    "one gain for all columns": lambda m, x: m.scale[:1] * unit(x),
}


def remembers(m, x):
    m.last = unit(x)
    return m.last


NOT_EXACTLY = {
    "a branch on the data": lambda m, x: x if x.sum() > 1e30 else m.scale * unit(x),
    "dropout": lambda m, x: F.dropout(m.scale * unit(x), 0.01, m.training),
    "a write to x": lambda m, x: m.scale * unit(x.mul_(1.0)),
    "a side effect": remembers,
    "a branch on the need for gradients": lambda m, x: unit(x) if x.requires_grad else x,
}


def patched_pair(module, device, dtype=BF16):
    module = module.to(device, dtype)
    ours = copy.deepcopy(module)
    return module, ours, cutenorm.patch(ours)


def runs_ours(y):
    pending, names = [y.grad_fn], []
    while pending:
        if node := pending.pop():
            names.append(node.name())
            pending += [source for source, _ in node.next_functions]
    return "DirectNormBackward" in names


def assert_same_maths(ours, theirs):
    """Rounding in another place would change a quarter of 16-bit values; a tie may change a few."""
    assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
    assert torch.isclose(ours.float(), theirs.float(), rtol=1e-5, atol=1e-5).float().mean() > 0.99
    assert (ours.float() - theirs.float()).norm() < 1e-3 * theirs.float().norm()


@pytest.mark.parametrize("body", VARIANTS, ids=lambda body: body.__name__)
def test_a_later_change_of_dtype_keeps_the_maths(device, body):
    theirs, ours, report = patched_pair(Written(body, bias=body is centred), device, FP32)
    assert [(entry.variant, entry.notes) for entry in report.entries] == [(VARIANTS[body], "")]
    for weight_dtype, x_dtype in [(FP32, FP32), (FP32, BF16), (BF16, BF16), (BF16, FP32), (FP16, FP16), (FP16, BF16)]:
        x = randn(4, 50, WIDTH, device=device, dtype=x_dtype)
        assert_same_maths(ours.to(weight_dtype)(x), theirs.to(weight_dtype)(x))
        assert device == "cpu" or ["cutenorm" in name for name in kernels_of(lambda: ours(x))] == [True]  # noqa: B023


@pytest.mark.parametrize(
    "make",
    [
        lambda: Written(llama),
        lambda: nn.LayerNorm(WIDTH),
        lambda: nn.RMSNorm((6, WIDTH)),
        lambda: nn.LayerNorm(WIDTH, elementwise_affine=False),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(device, make, layout):
    theirs, ours, report = patched_pair(make(), device)
    x = laid_out(randn(5, 6, WIDTH, device=device), layout)
    assert len(report.replaced) == 1
    assert_same_maths(ours(x), theirs(x))


@pytest.mark.parametrize(
    "make", [lambda: Written(llama), lambda: Written(t5), lambda: nn.LayerNorm(WIDTH), lambda: nn.RMSNorm(WIDTH)]
)
@pytest.mark.parametrize("weight_dtype", [FP32, BF16])
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_autocast(device, make, weight_dtype):
    theirs, ours, _ = patched_pair(make(), device, weight_dtype)
    x = randn(200, WIDTH, device=device)
    with torch.autocast(device, BF16):
        assert_same_maths(ours(x), theirs(x))


@pytest.mark.parametrize("name", OTHER_FORMULAS)
@pytest.mark.filterwarnings("error:cutenorm leaves")
def test_other_formulas_keep_their_own_maths(device, name):
    theirs, ours, report = patched_pair(Written(OTHER_FORMULAS[name]), device)
    x = randn(4, 64, WIDTH, device=device)
    assert len(report.replaced) == 1 and runs_ours(ours(x))
    assert_same_maths(ours(x), theirs(x))


def test_a_norm_over_all_axes_but_the_first_is_taken_only_where_that_is_one():
    theirs, ours, _ = patched_pair(Written(lambda m, x: m.scale * unit(x, dim=tuple(range(1, x.dim())))), "cpu", FP32)
    x = torch.randn(4, 8, WIDTH)
    assert runs_ours(y := ours(x[0]))
    assert_same_maths(y, theirs(x[0]))
    with pytest.warns(UserWarning, match="over 2 axes"):
        assert torch.equal(ours(x), theirs(x))


@pytest.mark.parametrize("name", NOT_EXACTLY)
def test_what_cannot_be_matched_exactly_is_left_alone(name):
    model, state = nn.ModuleDict({"norm": Written(NOT_EXACTLY[name])}), torch.get_rng_state()
    report = cutenorm.patch(model)
    assert not report.replaced and report.skipped[0].notes in str(report)
    assert type(model.norm) is Written and torch.equal(torch.get_rng_state(), state)


def test_other_kinds_of_module_are_left_alone():
    others = [nn.BatchNorm2d(8), nn.GroupNorm(1, 8), nn.LazyLinear(4), nn.Softmax(-1), nn.Dropout(), nn.LSTM(4, 4)]
    report = cutenorm.patch(nn.Sequential(*others, nn.LayerNorm(8, bias=False), nn.LayerNorm((8, 4, 4))))
    assert [entry.name for entry in report.replaced] == ["1", "6", "7"]
    assert [entry.module_class for entry in report.skipped] == ["BatchNorm2d"]


def test_channels_first_and_per_head(device):
    channels = Written(
        lambda m, x: m.scale[:, None, None] * unit(x - x.mean(1, keepdim=True), dim=1) + m.shift[:, None, None],
        bias=True,
    )
    theirs, ours, report = patched_pair(nn.ModuleList([channels, Written(llama, (4, WIDTH))]), device, FP32)
    assert "dim=1" in report.entries[0].variant
    for index, shape in enumerate([(2, WIDTH, 6, WIDTH), (2, 7, 4, WIDTH)]):
        x = randn(*shape, device=device, dtype=FP32)
        assert_same_maths(ours[index](x), theirs[index](x))


def test_hooks_ties_copies_pickles_training_and_unpatch(device):
    model = nn.Sequential(Written(llama), nn.Linear(WIDTH, WIDTH), Written(llama), nn.LayerNorm(WIDTH)).to(device)
    model[2].scale = model[0].scale
    theirs, calls, parameters = copy.deepcopy(model), [], list(model.parameters())
    hook = model[0].register_forward_hook(lambda *_: calls.append(1))
    assert len(cutenorm.patch(model).replaced) == len(cutenorm.patch(model).replaced) == 3
    assert not calls and list(model.state_dict()) == list(theirs.state_dict()) and isinstance(model[3], nn.LayerNorm)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))

    x = randn(8, WIDTH, device=device, dtype=FP32)
    for each in (model, theirs):
        each(x).sin().sum().backward()
    torch.testing.assert_close(
        [p.grad for p in model.parameters()], [p.grad for p in theirs.parameters()], rtol=1e-4, atol=1e-4
    )
    assert calls == [1]

    hook.remove()
    torch.save(model, file := io.BytesIO())
    for duplicate in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert duplicate[0].scale is duplicate[2].scale is not model[0].scale
        assert "Norm" in duplicate[0](hidden=x).grad_fn.name() and torch.equal(duplicate(x), model(x))
    cutenorm.unpatch(model)
    assert [type(module) for module in model] == [type(module) for module in theirs] and torch.equal(
        model(x), theirs(x)
    )


def test_a_patched_model_pickled_by_the_first_release_still_opens():
    model = torch.load(ROOT / "tests/data/patched_0.1.pt", weights_only=False)
    x = torch.randn(3, 8)
    assert "Norm" in model(x).grad_fn.name() and "Native" not in model(x).grad_fn.name()
    torch.testing.assert_close(model(x), F.layer_norm(x, (8,), model.weight, model.bias))


def test_on_the_meta_device_and_under_inference_mode(device):
    with torch.device("meta"), torch.inference_mode():
        model = nn.Sequential(Written(gemma))
        assert len(cutenorm.patch(model).replaced) == 1
    theirs = nn.Sequential(Written(gemma)).to(device)
    model.load_state_dict(theirs.state_dict(), assign=True)
    x = randn(100, WIDTH, device=device)
    assert_same_maths(model(x), theirs(x))


def test_the_report_notes_a_parent_that_may_bypass_the_module():
    table = str(cutenorm.patch(nn.TransformerEncoderLayer(WIDTH, 2)))
    assert "TransformerEncoderLayer reads its parameters, and may bypass it" in table and "2 replaced" in table


def test_float64_runs_the_original_with_one_warning(device):
    theirs, ours, _ = patched_pair(nn.LayerNorm(WIDTH, eps=3e-4), device, torch.float64)
    x = randn(2, WIDTH, device=device, dtype=torch.float64)
    with pytest.warns(UserWarning, match="LayerNorm to its own forward.*float64") as caught:
        assert torch.equal(ours(x), theirs(x)) and torch.equal(ours(x), theirs(x))
    assert len(caught) == 1


def test_bad_input_gets_the_originals_error(device):
    _, ours, _ = patched_pair(nn.LayerNorm(WIDTH), device)
    ours(randn(2, WIDTH, device=device))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        ours(randn(2, WIDTH + 1, device=device))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("make", [lambda: nn.GroupNorm(4, 24), lambda: nn.InstanceNorm2d(24, affine=True)])
@pytest.mark.filterwarnings("error:cutenorm leaves")
def test_norms_of_images(device, make, channels_last):
    theirs, ours, report = patched_pair(make(), device, FP32)
    for shape in ((3, 24, 8, 8), (2, 24, 5, 7)):
        x = randn(*shape, device=device, dtype=FP32)
        x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
        assert report.replaced[0].variant.startswith("group_norm(") and runs_ours(y := ours(x))
        torch.testing.assert_close(y, theirs(x))
        assert y.stride() == x.stride()
    assert not cutenorm.patch(nn.InstanceNorm2d(24, track_running_stats=True)).replaced


def test_skip():
    def left(skip):
        model = nn.Sequential(nn.LayerNorm(8), nn.Sequential(nn.RMSNorm(8), nn.LayerNorm(8)))
        return [entry.name for entry in cutenorm.patch(model, skip=skip(model)).skipped]

    assert left(lambda model: "1") == left(lambda model: [model[1]]) == left(lambda model: ["1.*"]) == ["1.0", "1.1"]
    assert left(lambda model: model[1]) == ["1.0", "1.1"] and left(lambda model: nn.LayerNorm) == ["0", "1.1"]
    for skip, error in (("norm", ValueError), (3, TypeError)):
        with pytest.raises(error, match="skip"):
            left(lambda model: skip)  # noqa: B023


def test_keep_16_bit(device):
    theirs, x = nn.LayerNorm(WIDTH, device=device), randn(200, WIDTH, device=device, dtype=FP32)
    cutenorm.patch(ours := copy.deepcopy(theirs), keep_16_bit=True)
    assert ours(x).dtype == FP32
    with torch.autocast(device, BF16):
        for each in (ours, copy.deepcopy(ours), torch.compile(ours, backend="eager", fullgraph=True)):
            assert_same_maths(each(x), theirs(x).bfloat16())


@pytest.mark.parametrize("choices", [(False, True), (True, False)], ids=str)
def test_keep_16_bit_is_each_models_own_choice(device, choices):
    theirs, x = nn.LayerNorm(WIDTH, device=device), randn(200, WIDTH, device=device, dtype=FP32)
    models = {keep: copy.deepcopy(theirs) for keep in choices}
    for keep, ours in models.items():
        cutenorm.patch(ours, keep_16_bit=keep)
        with torch.autocast(device, BF16):
            assert ours(x).dtype == (BF16 if keep else FP32)
            assert_same_maths(ours(x), theirs(x).to(BF16 if keep else FP32))
            assert runs_ours(ours(x))


@pytest.mark.parametrize("first", [False, True])
def test_keep_16_bit_follows_the_last_call_under_a_wrappers_subclass(device, first):
    ours, x = nn.LayerNorm(WIDTH, device=device), randn(200, WIDTH, device=device, dtype=FP32)
    cutenorm.patch(ours, keep_16_bit=first)
    ours.__class__ = type("Sharded", (type(ours),), {})  # as fully_shard does
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    with torch.autocast(device, BF16):
        for keep in (not first, first):
            cutenorm.unpatch(ours)
            assert ours(x).dtype == compiled(x).dtype == FP32 and not runs_ours(ours(x))
            cutenorm.patch(ours, keep_16_bit=keep)
            assert ours(x).dtype == compiled(x).dtype == copy.deepcopy(ours)(x).dtype == (BF16 if keep else FP32)
            assert runs_ours(ours(x))


def test_a_scale_for_each_head_and_an_assertion(device):
    class HeadNorms(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.tensor([0.5, 3.0], device=device))

        def forward(self, q, k):
            torch._assert(q.dim() == k.dim(), "q and k must have one rank")
            q, k = (each / each.norm(dim=-1, keepdim=True) for each in (q, k))
            return q, k * self.scale[None, None, :, None]

    model, inputs = torch.nn.Sequential(HeadNorms()), [torch.randn(2, 5, heads, 64, device=device) for heads in (8, 2)]
    wanted = model[0](*inputs)
    assert cutenorm.patch(model).replaced
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(model[0](*inputs), wanted)
