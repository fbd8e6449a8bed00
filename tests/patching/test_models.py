"""Real activations, real weights, and transformers' models."""

import copy
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

import cutenorm
from cutenorm.commands.accuracy import Reference
from scripts import sweep_transformers

from ..backend.test_backend import fusing_backend
from ..helpers import BF16, DTYPES, FP32, ROOT, assert_within_contract, check, kernels_of

ACTIVATIONS = load_file(ROOT / "tests/data/activations.safetensors")
TEXT = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 100,
}
MODELS = {
    "T5": lambda: transformers.T5Config(d_model=128, d_ff=256, num_layers=2, num_heads=4, vocab_size=100),
    "Llama": lambda: transformers.LlamaConfig(**TEXT),
    "Gemma": lambda: transformers.GemmaConfig(**TEXT, num_key_value_heads=2, head_dim=32),
    "Qwen3": lambda: transformers.Qwen3Config(**TEXT, num_key_value_heads=2, head_dim=32),
    "BERT": lambda: transformers.BertConfig(**TEXT),
    "ViT": lambda: transformers.ViTConfig(**TEXT, image_size=32, patch_size=8),
    "ConvNeXt": lambda: transformers.ConvNextConfig(
        num_stages=2, hidden_sizes=[48, 96], depths=[1, 1], layer_scale_init_value=1.0
    ),
}


@pytest.mark.parametrize("norm", sorted({name.rpartition(":")[0] for name in ACTIVATIONS}))
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_real_activations(device, norm, dtype):
    tensors = {
        name.rpartition(":")[2]: tensor.to(device)
        for name, tensor in ACTIVATIONS.items()
        if name.startswith(f"{norm}:")
    }
    tensors["x"] = tensors["x"].clamp(-60000, 60000).to(dtype) if dtype == torch.float16 else tensors["x"].to(dtype)
    check("bias" in tensors, tensors | {"dy": torch.randn_like(tensors["x"])})
    y = torch.ops.cutenorm.rmsnorm(tensors["x"], tensors["weight"], 1e-6)
    assert_within_contract(y, Reference(False, 1e-6).expected({name: tensors[name] for name in ("x", "weight")})["y"])


def pretrained(kind, name):
    try:
        return getattr(transformers, kind).from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error!r:.100}")


@pytest.mark.parametrize(
    ("name", "kind", "norms"),
    [("google-t5/t5-small", "AutoModelForSeq2SeqLM", 32), ("openai-community/gpt2", "AutoModelForCausalLM", 25)],
)
@pytest.mark.long
def test_patched_and_compiled_pretrained_models_generate_the_same_tokens(device, name, kind, norms):
    model, tokenizer = pretrained(kind, name).to(device), pretrained("AutoTokenizer", name)
    prompt = tokenizer("translate English to German: The house is wonderful, and", return_tensors="pt").to(device)
    generate = partial(model.generate, **prompt, max_new_tokens=20, do_sample=False)
    before = generate()
    assert len(cutenorm.patch(model).replaced) == norms
    assert torch.equal(generate(), before)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend=fusing_backend(fused := []), dynamic=True)
    assert torch.equal(generate(), before) and fused


@pytest.mark.long
def test_patched_and_compiled_dinov2_keeps_its_features(device):
    model, pixels = pretrained("AutoModel", "facebook/dinov2-small").to(device), torch.randn(2, 3, 56, 56).to(device)
    with torch.no_grad():
        wanted = model(pixels).last_hidden_state
        assert len(cutenorm.patch(model).replaced) == 25
        for each in (model, torch.compile(model, backend=fusing_backend(fused := []))):
            assert (each(pixels).last_hidden_state - wanted).norm() < 1e-5 * wanted.norm()
    assert len(fused) == 24


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.long
def test_models_from_configs(device, name, exact_convolutions):
    theirs = transformers.AutoModel.from_config(MODELS[name]()).to(device).eval()
    for key, parameter in theirs.named_parameters():
        if "norm" in key.lower():
            torch.nn.init.normal_(parameter, 1.0, 0.2)
    ours, tokens, pixels = (
        copy.deepcopy(theirs),
        torch.randint(100, (2, 9), device=device),
        torch.randn(2, 3, 32, 32, device=device),
    )
    report = cutenorm.patch(ours)
    assert report.replaced and not report.skipped

    def results(model):
        inputs = {"pixel_values": pixels.to(model.dtype)} if name in ("ViT", "ConvNeXt") else {"input_ids": tokens}
        model.zero_grad()
        hidden = model(**inputs, **({"decoder_input_ids": tokens} if name == "T5" else {})).last_hidden_state
        hidden.float().sin().sum().backward()
        return hidden.float(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).float()

    exact = results(theirs)
    for actual, wanted in zip(results(ours), exact, strict=True):
        assert (actual - wanted).norm() < 1e-4 * wanted.norm()
    for actual, original, wanted in zip(results(ours.to(BF16)), results(theirs.to(BF16)), exact, strict=True):
        assert (actual - wanted).norm() < 1.5 * (original - wanted).norm()
    if device == "cuda":
        kernels = kernels_of(lambda: results(ours))
        assert sum("cutenorm_forward" in kernel for kernel in kernels) == len(report.replaced)
        assert any("cutenorm_backward" in kernel for kernel in kernels)
        assert not [
            kernel
            for kernel in kernels
            if "rsqrt" in kernel or "layer_norm" in kernel or "MeanOps" in kernel and name != "ConvNeXt"
        ]


def test_a_per_head_class(device):
    from transformers.models.cohere.modeling_cohere import CohereLayerNorm

    theirs = CohereLayerNorm((4, 32)).to(device)
    torch.nn.init.normal_(theirs.weight)
    ours, x = copy.deepcopy(theirs), torch.randn(2, 5, 4, 32, device=device, dtype=FP32)
    assert cutenorm.patch(ours).replaced
    torch.testing.assert_close(ours(x), theirs(x))


SWEEPS = [("transformers", 235), ("diffusers", 19), ("timm", 25)]


@pytest.mark.parametrize("sweep", SWEEPS, ids=str)
@pytest.mark.long
def test_the_sweep_replaces_most_norms_and_none_wrongly(sweep):
    library, least = sweep
    pytest.importorskip(library)
    outcomes = sweep_transformers.sweep(library)
    assert not [outcome for outcome in outcomes if outcome.startswith("WRONG")]
    assert sum(len(names) for outcome, names in outcomes.items() if outcome.startswith("replaced")) >= least
    assert library != "transformers" or len(outcomes["replaced, gated"]) >= 10
