"""The recipes in docs/formulas.md, against the code of the models that they come from."""

import re

import pytest
import torch
import transformers
from torch import nn
from transformers.models.bert.modeling_bert import BertOutput
from transformers.models.dinov2.modeling_dinov2 import Dinov2LayerScale
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm

import cutenorm

from .helpers import BF16, FP32, ROOT, randn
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
