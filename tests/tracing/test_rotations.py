"""The spellings of a rotation that `fuse` recognises."""

from functools import partial

import pytest
import torch
from diffusers.models.embeddings import apply_rotary_emb
from transformers.models.gptj.modeling_gptj import rotate_every_two
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, rotate_half
from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb as apply_to_first_columns

from cutenorm import FusionError, fuse

from ..helpers import BF16, FP32, kernels_of, randn
from .test_fuse import assert_like_eager, gradients, llama

HEAD, HALF = 64, 32


def slices(n, cos, sin):
    (a, b), (cos, sin) = n.chunk(2, -1), cos[:, None].chunk(2, -1)  # one table holds both
    return torch.cat([a * cos - b * sin, sin * a + b * cos], -1)


def assigned_slices(n, cos, sin):
    (a, b), cos, sin = n.unflatten(-1, (-1, 2)).unbind(-1), cos[:, None, ::2], sin[:, None, 1::2]
    out = torch.empty_like(n)
    out[..., ::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def stacked_slices(n, cos, sin):
    pairs, cos, sin = n.float().unflatten(-1, (-1, 2)), cos[:, None, :HALF], sin[:, None, :HALF]
    turned = [pairs[..., 0] * cos - pairs[..., 1] * sin, pairs[..., 1] * cos + pairs[..., 0] * sin]
    return torch.stack(turned, -1).flatten(-2).type_as(n)


def last_columns(n, cos, sin):
    rest, part = n.split([HEAD - 16, 16], -1)
    turned = part.float() * cos[:, None, :16] + rotate_every_two(part).float() * sin[:, None, :16]
    return torch.cat([rest, turned.type_as(n)], -1)


SPELLINGS = {
    "cat of halves": lambda n, cos, sin: n * cos[:, None] + rotate_half(n) * sin[:, None],
    "stack of pairs": lambda n, cos, sin: apply_rotary_emb(n, (cos, sin), sequence_dim=1),
    "halves by unbind": lambda n, cos, sin: apply_rotary_emb(n, (cos, sin), use_real_unbind_dim=-2, sequence_dim=1),
    "every other column": lambda n, cos, sin: n * cos[:, None] + rotate_every_two(n) * sin[:, None],
    "slices": slices,
    "assigned slices": assigned_slices,
    "stacked slices": stacked_slices,
    "last columns": last_columns,
}


def tensors_for(device, dtype=BF16):
    return [randn(*shape, HEAD, device=device, dtype=dtype) for shape in ((2, 9, 4), (), (9,), (9,))]


def check(function, tensors, trained=2):
    assert_like_eager(fuse(function)(*tensors), function(*tensors))
    leaves = [each.float().requires_grad_() for each in tensors[:trained]]
    rest = [each if each.is_complex() else each.float() for each in tensors[trained:]]
    ours, theirs = (gradients(lambda *own, f=f: f(*own, *rest), leaves) for f in (fuse(function), function))
    assert all((own - other).norm() < 1e-5 * other.norm() for own, other in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("name", SPELLINGS)
def test_after_the_norm(device, name):
    check(lambda x, weight, *tables: SPELLINGS[name](llama(x, weight), *tables), tensors_for(device))


@pytest.mark.parametrize("name", ["cat of halves", "stack of pairs", "slices"])
def test_before_the_norm(device, name):
    check(lambda x, weight, *tables: llama(SPELLINGS[name](x, *tables), weight), tensors_for(device))


def test_a_complex_product(device):
    x, weight, *_ = tensors_for(device)
    table = torch.randn(1, 9, HALF, dtype=torch.complex64, device=device)
    check(lambda x, weight, table: apply_rotary_emb(llama(x, weight), table, use_real=False), [x, weight, table])


def q_and_k(apply, q, k, q_weight, k_weight, cos, sin):
    return apply(llama(q, q_weight).transpose(1, 2), llama(k, k_weight).transpose(1, 2), cos, sin)


def pair_for(device, k_heads, size=HEAD):
    shapes = [(2, 9, 4, HEAD), (2, 9, k_heads, HEAD), (HEAD,), (HEAD,), (2, 9, size), (2, 9, size)]
    return [randn(*shape, device=device) for shape in shapes]


@pytest.mark.parametrize(("apply", "size"), [(apply_rotary_pos_emb, HEAD), (apply_to_first_columns, 48)])
@pytest.mark.parametrize("k_heads", [1, 2, 4])
def test_q_and_k_together(device, k_heads, apply, size):
    check(partial(q_and_k, apply), pair_for(device, k_heads, size), trained=4)


def test_whole_tables_get_gradients(device):
    check(partial(q_and_k, apply_rotary_pos_emb), pair_for(device, 2), trained=6)


def test_other_tables_get_an_error(device):
    x, weight, cos, sin = tensors_for(device, FP32)
    with pytest.raises(ValueError, match="cos requires a gradient"):
        fuse(lambda x, weight, cos, sin: slices(llama(x, weight), cos, sin))(x, weight, cos.requires_grad_(), sin)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda a, b, c: torch.cat([a * c - b, a * c + b], -1),
        lambda a, b, c: torch.cat([a * c + b, b * c + a], -1),
        lambda a, b, c: torch.stack([-b, a], -1).flatten(-2),
        lambda a, b, c: torch.cat([-b, a], 0),
        lambda a, b, c: torch.cat([-b, a, a], -1),
        lambda a, b, c: torch.cat([a * c, b], -1),
    ],
)
def test_what_only_looks_like_one_is_refused(wrong):
    x, weight, cos, _ = tensors_for("cpu")
    with pytest.raises(FusionError, match="other than to join the pairs of a rotation"):
        fuse(lambda x, weight, cos: wrong(*llama(x, weight).chunk(2, -1), cos[:, None, :HALF]))(x, weight, cos)


def test_under_compile(device):
    torch.compiler.reset()
    function, tensors = fuse(partial(q_and_k, apply_rotary_pos_emb)), pair_for(device, 2)
    assert all(map(torch.equal, torch.compile(function, fullgraph=True)(*tensors), function(*tensors)))


@pytest.mark.gpu
def test_q_and_k_take_one_launch():
    function, tensors = fuse(partial(q_and_k, apply_rotary_pos_emb)), pair_for("cuda", 2)
    assert len(kernels_of(lambda: function(*tensors))) == 1
