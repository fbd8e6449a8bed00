"""qk_norm_rope, against the formula in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import cutenorm
from cutenorm.commands.accuracy import FEW_EPSILONS, Expected, Reference

from ..helpers import BF16, FP16, FP32, assert_within_contract, kernels_of, laid_out, randn


def turned(n, cos, sin, start, size, interleaved, sign=-1):
    """With sign=1 and sizes for values, it gives the size of each result's terms."""
    if cos.shape[-1] < size:
        cos, sin = (t.repeat_interleave(2, -1) if interleaved else torch.cat([t, t], -1) for t in (cos, sin))
    part = n[..., start : start + size]
    a, b = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    partners = torch.stack([sign * b, a], -1).flatten(-2) if interleaved else torch.cat([sign * b, a], -1)
    middle = part * cos[..., None, :] + partners * sin[..., None, :]
    return torch.cat([n[..., :start], middle, n[..., start + size :]], -1)


def expected(x, weight, cos, sin, dy, positions=None, rotary_dim=None, rotary_offset=0, interleaved=False,
             across_heads=False, center=False, **options):  # fmt: skip
    """The norm's contract, with the rotation after it and the rotation's transpose before its backward."""
    cos, sin = (table.double() if positions is None else table.double()[positions] for table in (cos, sin))
    layout = {"start": rotary_offset, "size": rotary_dim or x.shape[-1] - rotary_offset, "interleaved": interleaved}
    turn = partial(turned, cos=cos, sin=sin, **layout)
    sizes = partial(turned, cos=cos.abs(), sin=sin.abs(), sign=1, **layout)
    rows = (lambda t: t.flatten(-2)) if across_heads else (lambda t: t)
    dn, dn_size = (torch.func.vjp(f, x.detach().double())[1](g.double())[0] for f, g in ((turn, dy), (sizes, dy.abs())))
    tensors = {"x": rows(x)} | ({} if weight is None else {"weight": weight})
    reference = Reference(center, 1e-6, **options | ({"weight_offset": 0.0} if weight is None else {}))
    norm, bounds = (reference.expected(tensors | {"dy": rows(each)}) for each in (dn, dn_size))
    n, margin = (each.reshape(x.shape) for each in (norm["y"].value, norm["y"].margin))
    gradients = [
        Expected(norm[name].value, norm[name].margin.fmax(bounds[name].margin))
        for name in ("dx", "dweight")
        if name in norm
    ]
    return Expected(turn(n), sizes(margin + FEW_EPSILONS * n.abs())), gradients


def arguments(device, head=128, heads=(8, 2), tokens=(2, 9), table=None, dtype=BF16, table_dtype=BF16, across=False):
    q, k = (randn(*tokens, count, head, device=device, dtype=dtype) for count in heads)
    weights = [randn(head * (count if across else 1), device=device, dtype=dtype) for count in heads]
    return q, k, *weights, *randn(2, *(table or (tokens[-1], head)), device=device, dtype=table_dtype)


def check(q, k, q_weight, k_weight, cos, sin, **options):
    leaves = [each if each is None else each.detach().requires_grad_() for each in (q, k, q_weight, k_weight)]
    outputs = cutenorm.qk_norm_rope(*leaves, cos, sin, **options)
    incoming = [torch.randn_like(each) for each in outputs]
    torch.autograd.backward(outputs, incoming)
    for x, weight, y, dy in zip(leaves[:2], leaves[2:], outputs, incoming, strict=True):
        wanted, (dx, *dweight) = expected(x, weight, cos, sin, dy, **options)
        assert y.dtype == x.dtype
        assert_within_contract(y, wanted, "y")
        assert_within_contract(x.grad.reshape(dx.value.shape), dx, "dx")
        if dweight:
            assert_within_contract(weight.grad, dweight[0], "dweight")
    return outputs


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "adjacent"])
@pytest.mark.parametrize(
    ("head", "offset", "size", "table_width", "table_dtype"),
    [
        (128, 0, 128, 128, BF16),
        (128, 0, 128, 64, FP32),
        (256, 0, 64, 64, FP32),
        (512, 448, 64, 32, BF16),
        (96, 0, 96, 48, FP16),
        (72, 0, 36, 18, FP32),
        (37, 3, 30, 30, BF16),
        (2, 0, 2, 1, BF16),
    ],
)
def test_pairings_and_tables(device, interleaved, head, offset, size, table_width, table_dtype):
    tensors = arguments(device, head, table=(9, table_width), table_dtype=table_dtype)
    check(*tensors, rotary_dim=size, rotary_offset=offset, interleaved=interleaved)


@pytest.mark.parametrize(
    ("head", "heads", "interleaved", "dtype"),
    [(128, (40, 8), False, BF16), (128, (12, 12), True, BF16), (80, (9, 3), False, FP32), (128, (128, 1), False, BF16)],
)
def test_across_heads(device, head, heads, interleaved, dtype):
    check(*arguments(device, head, heads, dtype=dtype, across=True), across_heads=True, interleaved=interleaved)


@pytest.mark.parametrize(
    "options", [{"center": True}, {"weight_offset": 1.0}, {"round_to": BF16}], ids=lambda options: next(iter(options))
)
def test_options_with_one_weight(device, options):
    q, k, _, k_weight, cos, sin = arguments(device, 64, (3, 1), dtype=FP16, table=(2, 9, 64))
    check(q, k.float(), None, k_weight, cos, sin, **options)


@pytest.mark.parametrize(("heads", "interleaved"), [((32, 8), False), ((6, 6), True)])
@pytest.mark.long
def test_many_tokens(device, heads, interleaved):
    check(*arguments(device, 128, heads, (3, 1501 if device == "cuda" else 229)), interleaved=interleaved)


def test_a_weight_for_each_head(device):
    q, k, _, _, cos, sin = arguments(device)
    check(q, k, randn(8, 128, device=device), randn(2, 128, device=device), cos, sin)


def test_strides_and_batches_change_no_bit(device):
    q, k, *rest = arguments(device, tokens=(8, 300), heads=(4, 4))
    wanted = cutenorm.qk_norm_rope(q, k, *rest)
    heads_first = [each.transpose(1, 2).contiguous().transpose(1, 2) for each in (q, k)]
    spaced = [laid_out(each, "every other") for each in (q, k, *rest)]
    for tensors in ((*heads_first, *rest), spaced):
        assert all(map(torch.equal, cutenorm.qk_norm_rope(*tensors), wanted))
    assert torch.equal(cutenorm.qk_norm_rope(q[:1, :, :3], k[:1], *rest)[0], wanted[0][:1, :, :3])


def projection(device, tokens=11):
    """vLLM's layout: one buffer for Q, K and V, and one table of cosines and then sines."""
    qkv, table = randn(tokens, 12 * 64, device=device), randn(20, 64, device=device, dtype=FP32)
    q, k, _ = (each.unflatten(-1, (-1, 64)) for each in qkv.split([8 * 64, 2 * 64, 2 * 64], -1))
    return qkv, (q, k, *randn(2, 64, device=device), *table.chunk(2, -1))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_in_place_on_a_fused_projection(device, dtype):
    (qkv, tensors), positions = projection(device), torch.randint(20, (11,), device=device, dtype=dtype)
    before, wanted = qkv.clone(), check(*tensors, positions=positions)
    results = cutenorm.qk_norm_rope(*tensors, positions=positions, inplace=True)
    assert results[0] is tensors[0] and results[1] is tensors[1]
    assert all(map(torch.equal, results, wanted)) and torch.equal(qkv[:, 640:], before[:, 640:])


def test_a_position_outside_the_table_gives_zeros_where_it_would_rotate(device):
    q, k, q_weight, k_weight, *_ = arguments(device, 64, tokens=(5,))
    guarded = torch.full((2, 22, 32), torch.nan, device=device)
    cos, sin = guarded[:, 1:-1].normal_()
    positions = torch.tensor([-1, 20, 2**32 + 3, -(2**63), 19], device=device)
    y, _ = cutenorm.qk_norm_rope(q, k, q_weight, k_weight, cos, sin, positions=positions, rotary_dim=32)
    assert not y[:4, :, :32].any() and y[4].isfinite().all() and y[4, :, :32].any()
    torch.testing.assert_close(y[..., 32:], cutenorm.rmsnorm(q, q_weight)[..., 32:])


def test_a_loss_on_k_alone(device):
    q, k, *rest = arguments(device)
    gradients = [
        torch.autograd.grad((y_k.sum() + 0 * y_q.sum()) if both else y_k.sum(), k)[0]
        for both in (False, True)
        for y_q, y_k in [cutenorm.qk_norm_rope(q.requires_grad_(), k.requires_grad_(), *rest)]
    ]
    assert torch.equal(*gradients)


def test_no_tokens(device):
    q, k, weight, *rest = arguments(device, tokens=(0, 9))
    y_q, y_k = cutenorm.qk_norm_rope(q, k, weight.requires_grad_(), *rest)
    assert (y_q.shape, y_k.shape) == (q.shape, k.shape) and not torch.autograd.grad(y_q.sum(), weight)[0].any()


def test_second_derivatives():
    *leaves, cos, sin = arguments("cpu", 6, (2, 1), (2,), (2, 2), torch.float64, torch.float64)
    function = partial(cutenorm.qk_norm_rope, cos=cos, sin=sin, rotary_offset=2)
    assert torch.autograd.gradgradcheck(function, [each.requires_grad_() for each in leaves])


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda t: {"cos": t["cos"].requires_grad_()}, "cos requires a gradient"),
        (lambda t: {"cos": t["cos"][:, :48]}, "cos"),
        (lambda t: {"sin": t["sin"][:4]}, "sin"),
        (lambda t: {"cos": t["cos"][:4], "sin": t["sin"][:4]}, "cos"),
        (lambda t: {"sin": None}, "sin"),
        (lambda t: {"k": t["k"][..., :64]}, "q and k"),
        (lambda t: {"k": t["k"][:, :, :0]}, "k has shape"),
        (lambda t: {"k": t["k"].int()}, "k's dtype"),
        (lambda t: {"k_weight": t["k_weight"][:64]}, "k_weight"),
        (lambda t: {"rotary_dim": 63}, "rotary_dim"),
        (lambda t: {"rotary_dim": 64.0}, "rotary_dim"),
        (lambda t: {"rotary_offset": 128}, "rotary_offset"),
        (lambda t: {"positions": t["cos"][:, 0].float()}, "positions"),
        (lambda t: {"positions": t["cos"][:4, 0].long()}, "positions"),
        (lambda t: {"eps": -1.0}, "eps"),
        (lambda t: {"k": t["q"], "inplace": True}, "overlaps"),
        (lambda t: {"q": t["q"].requires_grad_(), "inplace": True}, "q requires a gradient"),
        (lambda t: {"q": t["q"][:, :, ::2], "q_weight": None, "across_heads": True, "inplace": True}, "q's heads"),
        (lambda t: {"q": t["q"].repeat(1, 1, 17, 1), "q_weight": None, "across_heads": True}, "at most 16384"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(device, change, name):
    given = dict(zip(("q", "k", "q_weight", "k_weight", "cos", "sin"), arguments(device), strict=True))
    before = given["q"].clone()
    with pytest.raises((TypeError, ValueError), match=name):
        cutenorm.qk_norm_rope(**given | change(given))
    assert torch.equal(given["q"], before)


@pytest.mark.long
def test_compile_export_vmap_and_the_ops(device):
    torch.compiler.reset()
    (_, tensors), positions = projection(device), torch.arange(11, device=device)
    q, k, *rest = tensors

    class Block(torch.nn.Module):
        def forward(self, q, k, positions):
            return cutenorm.qk_norm_rope(q, k, *rest, positions=positions)

    wanted, compiled = Block()(q, k, positions), torch.compile(Block(), fullgraph=True, dynamic=True)
    exported = torch.export.export(Block(), (q, k, positions)).module()
    for results in (
        compiled(q, k, positions),
        exported(q, k, positions),
        torch.vmap(Block())(q, k, positions),
        torch.ops.cutenorm.qk_norm_rope(*tensors, positions=positions),
    ):
        assert all(map(torch.equal, results, wanted))
    with torch.compiler.set_stance("fail_on_recompile"):
        fewer = *projection(device, 7)[1][:2], torch.arange(7, device=device)
        assert all(map(torch.equal, compiled(*fewer), Block()(*fewer)))
    leaf = q.detach().requires_grad_()
    gradients = [torch.autograd.grad(each(leaf, k, positions)[0], leaf, q)[0] for each in (Block(), compiled)]
    assert torch.equal(*gradients)
    torch.ops.cutenorm.qk_norm_rope_(*tensors, positions=positions)
    assert torch.equal(q, wanted[0]) and torch.equal(k, wanted[1])


@pytest.mark.long
def test_in_place_under_compile(device):
    torch.compiler.reset()
    (qkv, (_, _, *rest)), positions = projection(device), torch.arange(11, device=device)

    def layer(x):
        projected = F.relu(x)
        q, k, _ = projected.view(11, 12, 64).split([8, 2, 2], 1)
        cutenorm.qk_norm_rope(q, k, *rest, positions=positions, inplace=True)
        return projected

    assert torch.equal(torch.compile(layer, fullgraph=True)(qkv), layer(qkv))


@pytest.mark.gpu
@pytest.mark.parametrize("across", [False, True])
def test_one_launch_forward_and_two_backward(across):
    *leaves, cos, sin = arguments("cuda", across=across)
    call = partial(cutenorm.qk_norm_rope, *(each.requires_grad_() for each in leaves), cos, sin, across_heads=across)
    outputs = call()
    assert len(kernels_of(call)) == 1
    assert len(kernels_of(lambda: torch.autograd.grad(outputs, leaves, outputs, retain_graph=True))) == 2
