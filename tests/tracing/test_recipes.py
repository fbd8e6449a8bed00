"""The recipes in docs/formulas.md and docs/recipes.md, against the code of the models that they come from."""

import re

import pytest
import torch
import transformers
from diffusers.models.autoencoders.autoencoder_kl_hunyuan_video import HunyuanVideoResnetBlockCausal3D
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, WanRMS_norm
from diffusers.models.normalization import CogVideoXLayerNormZero
from diffusers.models.transformers import transformer_flux
from diffusers.models.transformers.transformer_flux import FluxTransformerBlock
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerBlock
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from torch import nn
from transformers.integrations.moe import batched_mm_experts_forward
from transformers.models.bert.modeling_bert import BertOutput
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RMSNorm
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4DecoderLayer
from transformers.models.dinov2.modeling_dinov2 import Dinov2LayerScale
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextDecoderLayer
from transformers.models.llama import modeling_llama
from transformers.models.olmo2 import modeling_olmo2
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm, apply_rotary_pos_emb
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts, Qwen3MoeRMSNorm

import cutenorm

from ..helpers import BF16, FP32, ROOT, randn
from .test_fuse import assert_like_eager

WIDTH = 256
pytestmark = pytest.mark.filterwarnings("error:cutenorm runs")


@pytest.fixture(scope="module")
def recipes():
    names = {"__name__": "recipes"}
    for page in ("formulas.md", "recipes.md"):
        exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)), names)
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

    def forward(self, hidden_states=None, *arguments, **keywords):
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


def seen_by(module):
    """Collects the first argument of each call of a module."""
    seen = []
    module.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0]))
    return seen


def test_gemma4s_three_norms(device, recipes):
    sizes = {
        "hidden_size": WIDTH,
        "num_experts": 2,
        "top_k_experts": 1,
        "moe_intermediate_size": 8,
        "intermediate_size": 8,
    }
    config = transformers.Gemma4TextConfig(enable_moe_block=True, hidden_size_per_layer_input=0, **sizes)
    layer, (dense, routed, residual) = (
        randomised(Gemma4TextDecoderLayer(config, 0), device),
        randn(3, 3, 40, WIDTH, device=device),
    )
    layer.self_attn, layer.mlp = Answers((torch.zeros_like(dense), None)), Answers(dense)
    layer.experts = Answers(routed.flatten(0, 1))
    norms = layer.post_feedforward_layernorm_1, layer.post_feedforward_layernorm_2, layer.post_feedforward_layernorm
    weights = torch.stack([each.weight for each in norms])
    assert_like_eager(recipes["three_norms"](dense, routed, residual, weights), layer(residual))


def test_deepseeks_two_widths(device, recipes):
    q_norm, kv_norm = (randomised(DeepseekV3RMSNorm(width), device) for width in (192, 64))
    q, kv = randn(3, 40, 192, device=device), randn(3, 40, 80, device=device)[..., :64]
    assert_like_eager(recipes["two_widths"](q, kv, q_norm.weight, kv_norm.weight), (q_norm(q), kv_norm(kv)))


def test_llamas_rope(device, recipes):
    q, k, tables = (randn(*shape, 128, device=device) for shape in ((2, 9, 8), (2, 9, 2), (2, 2, 9)))
    given = q.transpose(1, 2), k.transpose(1, 2), *tables
    assert_like_eager(recipes["llama_rope"](*given), modeling_llama.apply_rotary_pos_emb(*given))


def test_olmo2s_rope(device, recipes):
    norms = [randomised(modeling_olmo2.Olmo2RMSNorm(heads * 64), device) for heads in (8, 2)]
    (q, k), tables = (
        (randn(2, 9, heads * 64, device=device) for heads in (8, 2)),
        randn(2, 2, 9, 64, device=device, dtype=FP32),
    )
    heads = [norm(x).view(2, 9, -1, 64).transpose(1, 2) for norm, x in zip(norms, (q, k), strict=True)]
    actual = recipes["olmo2_rope"](q, k, *(each.weight for each in norms), *tables)
    assert_like_eager(actual, modeling_olmo2.apply_rotary_pos_emb(*heads, *tables))


def test_fluxs_joined_rope(device, recipes, monkeypatch):
    attention, seen = randomised(FluxTransformerBlock(WIDTH, 2, 128), device).attn, []
    monkeypatch.setattr(transformer_flux, "dispatch_attention_fn", lambda q, *_, **__: seen.append(q) or q)
    image, text, tables = randn(2, 40, WIDTH, device=device), randn(2, 7, WIDTH, device=device), torch.randn(2, 47, 128)
    attention(image, text, image_rotary_emb=tables.to(device).unbind())
    queries = (each.unflatten(-1, (2, 128)) for each in (attention.add_q_proj(text), attention.to_q(image)))
    weights = attention.norm_added_q.weight, attention.norm_q.weight
    assert_like_eager(recipes["flux_rope"](*queries, *weights, *tables.to(device)), seen[0])


def test_cogvideoxs_joined_tokens(device, recipes):
    norm = randomised(CogVideoXLayerNormZero(8, WIDTH, elementwise_affine=False, eps=1e-6), device)
    video, text, embedding = (randn(2, *shape, device=device) for shape in ((40, WIDTH), (7, WIDTH), (8,)))
    shift, scale, _, text_shift, text_scale, _ = norm.linear(norm.silu(embedding))[:, None].chunk(6, -1)
    wanted = torch.cat(norm(video, text, embedding)[1::-1], 1)
    assert_like_eager(recipes["joined_tokens"](text, video, text_scale, text_shift, scale, shift), wanted)


@pytest.mark.parametrize("has_cache", [False, True])
def test_wans_causal_pad(device, recipes, has_cache, monkeypatch):
    norm, x = randomised(WanRMS_norm(96, images=False), device), randn(2, 96, 3, 8, 10, device=device)
    cache = randn(2, 96, 2, 8, 10, device=device) if has_cache else None
    monkeypatch.setattr(nn.Conv3d, "forward", lambda _, padded: padded)
    wanted = WanCausalConv3d(96, 96, 3, padding=1)(nn.functional.silu(norm(x)), cache)
    assert_like_eager(recipes["wan_causal_pad"](x, norm.gamma, cache), wanted)


def test_hunyuan_videos_causal_pad(device, recipes):
    block, x = randomised(HunyuanVideoResnetBlockCausal3D(64), device), randn(2, 64, 3, 6, 16, device=device)
    seen = seen_by(block.conv1.conv)
    block(x)
    assert_like_eager(recipes["hunyuan_causal_pad"](x, block.norm1.weight, block.norm1.bias), seen[0])


def test_qwen3s_experts(device, recipes):
    config = transformers.Qwen3MoeConfig(hidden_size=WIDTH, moe_intermediate_size=8, num_experts=16)
    layer, norm = randomised(Qwen3MoeExperts(config), device), randomised(Qwen3MoeRMSNorm(WIDTH), device)
    (x, residual), shares = randn(2, 40, WIDTH, device=device), randn(40, 8, device=device)
    chosen = torch.randint(16, (40, 8), device=device)
    # With one expert for each row and a share of 1, the model's code gives that expert's own output.
    alone = x.repeat_interleave(8, 0), chosen.view(-1, 1), torch.ones_like(shares).view(-1, 1)
    outputs = batched_mm_experts_forward(layer, *alone).view(40, 8, WIDTH)
    total = residual + batched_mm_experts_forward(layer, x, chosen, shares)
    assert_like_eager(recipes["experts"](outputs, shares, residual, norm.weight), (norm(total), total))


def test_deepseeks_hyper_connection(device, recipes):
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 8, "n_routed_experts": 8, "moe_intermediate_size": 8}
    config = transformers.DeepseekV4Config(**sizes, head_dim=64, q_lora_rank=8, o_lora_rank=8, vocab_size=8)
    layer, x = randomised(DeepseekV4DecoderLayer(config, 0), device), randn(2, 20, WIDTH, device=device)
    streams, shares = randn(2, 20, 4, WIDTH, device=device), torch.rand(2, 20, 4, device=device)
    layer.self_attn, layer.mlp, seen = Answers((x, None)), Answers(x), seen_by(layer.ffn_hc)
    # The model computes `pre` from the new streams with a projection. With no weights, that leaves its bias.
    layer.ffn_hc.fn.data.zero_()
    layer(streams)
    (post, comb, _), pre = layer.attn_hc(streams), torch.sigmoid(layer.ffn_hc.base[:4].float()) + layer.ffn_hc.hc_eps
    actual = recipes["hyper_connection"](
        x, streams, post, comb, pre + 0 * shares, layer.post_attention_layernorm.weight
    )
    assert_like_eager(actual, (layer.mlp.seen, seen[0]))


def test_minimaxs_indexed_adaln(device, recipes):
    block = randomised(MiniMaxH3TransformerBlock(WIDTH, 2, 128, 8, 8, 1e-6, 1e-6), device)
    (x, residual), embedding = randn(2, 3, 40, WIDTH, device=device), randn(2, 8, device=device)
    block.attn, block.ff = Answers(x), Answers(torch.zeros_like(x))
    _, _, gates, shifts, scales, _ = block.adaln_proj(embedding)
    total = block(residual, embedding, index := torch.randint(len(gates), (40,), device=device), None)
    actual = recipes["indexed_adaln"](x, residual, index, gates, scales, shifts, block.norm2.weight)
    assert_like_eager(actual, (block.ff.seen, total))


def test_qwen_images_chosen_adaln(device, recipes):
    block, x = QwenImageTransformerBlock(WIDTH, 2, 128), randn(3, 40, WIDTH, device=device)
    parameters, index = randn(2 * 3, 3 * WIDTH, device=device), torch.randint(2, (3, 40), device=device)
    shifts, scales, _ = parameters.view(2, 3, 1, -1).chunk(3, -1)
    wanted, _ = block._modulate(block.img_norm1(x), parameters, index)
    assert_like_eager(recipes["chosen_adaln"](x, index, scales, shifts), wanted)
