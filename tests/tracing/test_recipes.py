"""The recipes in docs/formulas.md, against the code of the models that they come from."""

import re

import pytest
import torch
import transformers
from diffusers.models.autoencoders.autoencoder_kl_wan import WanRMS_norm
from diffusers.models.transformers.transformer_flux import FluxTransformerBlock
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import nn
from transformers.models.bert.modeling_bert import BertOutput
from transformers.models.dinov2.modeling_dinov2 import Dinov2LayerScale
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb

import cutenorm

from ..helpers import BF16, FP32, ROOT, randn
from .test_fuse import assert_like_eager

WIDTH = 256


@pytest.fixture(scope="module")
def recipes():
    names = {"__name__": "recipes"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/formulas.md").read_text(), re.DOTALL)), names)
    return names


def randomised(module, device, dtype=BF16):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module.to(device, dtype)


def test_gemmas_sandwich(device, recipes):
    after, before = (randomised(Gemma3RMSNorm(WIDTH), device) for _ in range(2))
    x, residual = randn(2, 3, 40, WIDTH, device=device)
    total = residual + after(x)
    assert_like_eager(recipes["sandwich"](x, residual, after.weight, before.weight), (before(total), total))


def test_dinov2s_layer_scale(device, recipes):
    scale = randomised(Dinov2LayerScale(transformers.Dinov2Config(hidden_size=WIDTH, num_attention_heads=4)), device)
    norm, (x, residual) = randomised(nn.LayerNorm(WIDTH, 1e-6), device), randn(2, 3, 40, WIDTH, device=device)
    total = scale(x) + residual
    assert_like_eager(recipes["layer_scale"](x, residual, scale.lambda1, norm.weight, norm.bias), (norm(total), total))


class Answers(nn.Module):
    """Stands for an attention or an MLP: it gives what it was told to, and keeps its input."""

    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def forward(self, hidden_states, *arguments, **keywords):
        self.seen = hidden_states
        return self.answer


def test_fluxs_gated_adaln(device, recipes):
    block = randomised(FluxTransformerBlock(WIDTH, 2, 128), device)
    (x, residual, text), embedding = randn(3, 3, 40, WIDTH, device=device), randn(3, WIDTH, device=device)
    block.attn, block.ff = Answers((x, text)), Answers(torch.zeros_like(x))
    with torch.no_grad():
        _, gate, shift, scale, _ = block.norm1(residual, emb=embedding)
        _, total = block(residual, text, embedding)
    assert_like_eager(recipes["flux_adaln"](x, residual, gate, scale, shift), (block.ff.seen, total))


@pytest.mark.parametrize("tokens", [(), (40,)], ids=["per sample", "per token"])
def test_wans_gated_adaln(device, recipes, tokens):
    block = randomised(WanTransformerBlock(WIDTH, 8, 2), device)
    (x, residual), embedding = randn(2, 3, 40, WIDTH, device=device), randn(3, *tokens, 6, WIDTH, device=device)
    block.attn1, block.attn2, block.ffn = Answers(x), Answers(torch.zeros_like(x)), Answers(torch.zeros_like(x))
    with torch.no_grad():
        total = block(residual, None, embedding, None)
        _, _, gate, shift, scale, _ = (block.scale_shift_table + embedding.float()).view(3, -1, 6, WIDTH).unbind(2)
    assert_like_eager(recipes["wan_adaln"](x, residual, gate, scale, shift), (block.ffn.seen, total))


def test_wans_channel_norm(device, recipes):
    norm, x = randomised(WanRMS_norm(96, images=False), device), randn(2, 96, 3, 8, 10, device=device)
    assert_like_eager(recipes["wan_channel_norm"](x, norm.gamma), nn.functional.silu(norm(x)))


def test_qwen3s_rope(device, recipes):
    q_norm, k_norm = (randomised(Qwen3RMSNorm(128), device) for _ in range(2))
    q, k, tables = (randn(*shape, 128, device=device) for shape in ((2, 9, 8), (2, 9, 2), (2, 2, 9)))
    wanted = apply_rotary_pos_emb(q_norm(q).transpose(1, 2), k_norm(k).transpose(1, 2), *tables)
    assert_like_eager(recipes["qwen3_rope"](q, k, q_norm.weight, k_norm.weight, *tables), wanted)


def bert_output(device, dtype):
    config = transformers.BertConfig(hidden_size=WIDTH, intermediate_size=8, hidden_dropout_prob=0.25)
    module = randomised(BertOutput(config), device, dtype)
    module.dense = nn.Identity()
    return module


def test_berts_post_norm(device, recipes):
    module, (x, residual) = bert_output(device, BF16).eval(), randn(2, 3, 40, WIDTH, device=device)
    norm = module.LayerNorm
    assert_like_eager(recipes["post_norm"](x, residual, norm.weight, norm.bias, 0.25, False), module(x, residual))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_berts_own_module_in_training_and_after(device, compiled):
    torch.compiler.reset()
    module = bert_output(device, FP32)
    x, residual = (randn(3, 40, WIDTH, device=device, dtype=FP32, grad=True) for _ in range(2))
    function = torch.compile(cutenorm.fuse(module), fullgraph=True) if compiled else cutenorm.fuse(module)
    y = function(x, residual)
    dx, dresidual = torch.autograd.grad(y, [x, residual], x.detach())
    kept = dx != 0
    assert 0.73 < kept.float().mean() < 0.77 and not torch.equal(function(x, residual), y)
    torch.testing.assert_close([y, dx], [module.LayerNorm(x * kept / 0.75 + residual), dresidual * kept / 0.75])
    module.eval()
    assert_like_eager(function(x, residual), module(x, residual))
