"""The classes of transformers and diffusers that people run, at their real widths, with a few layers each."""

from functools import partial
from typing import Any

import torch
from torch import nn

from .model_zoo import Backend, Inputs, Workload, from_transformers, noise, tokens

NEW_TOKENS = 32


def language_model(kind: str, layers: int, width: int, inner: int, heads: int, **others: Any) -> partial[nn.Module]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads, "pad_token_id": 0}
    return partial(from_transformers, kind, layers, **sizes, **others)


def from_diffusers(kind: str, **sizes: Any) -> nn.Module:
    import diffusers

    return getattr(diffusers, kind)(**sizes)


def half_of_vae(kind: str, half: str, **sizes: Any) -> nn.Module:
    return from_diffusers(kind, **sizes).get_submodule(half)


def small_qwen3_with_head() -> nn.Module:
    import transformers

    sizes: dict[str, Any] = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16}
    config = transformers.Qwen3Config(**sizes, num_hidden_layers=28, num_key_value_heads=8, tie_word_embeddings=True)
    return transformers.Qwen3ForCausalLM(config)


def generating(model: Any, backend: Backend) -> Any:
    """Returns `generate` with a static cache, which compiles its decode step into a CUDA graph."""
    import transformers

    how = {"compile_config": transformers.CompileConfig(backend=backend)} if backend else {"disable_compile": True}
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return partial(model.generate, cache_implementation="static", do_sample=False, pad_token_id=0, **lengths, **how)


def denoising(image: tuple[int, ...], text: tuple[int, ...], **others: Any) -> Inputs:
    timestep = torch.ones(image[0])
    return {"hidden_states": noise(*image), "encoder_hidden_states": noise(*text), "timestep": timestep, **others}


def flux_inputs() -> Inputs:
    positions = {"img_ids": torch.rand(4096, 3) * 64, "txt_ids": torch.zeros(512, 3)}
    return denoising((1, 4096, 64), (1, 512, 4096), pooled_projections=noise(1, 768), **positions)


def cogvideox_inputs() -> Inputs:
    angles = torch.randn(2, 13 * 30 * 45, 64)
    return denoising((1, 13, 16, 60, 90), (1, 226, 4096), image_rotary_emb=(angles[0].clone(), angles[1].clone()))


def latents(name: str, shape: tuple[int, ...], channels_last: bool) -> Inputs:
    return {
        name: noise(*shape).contiguous(
            memory_format=torch.channels_last_3d if channels_last else torch.contiguous_format
        )
    }


QWEN3_MOE = {"num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768}
# One dense layer and one with experts, of which there are 32 in place of 256.
DEEPSEEK = {"num_key_value_heads": 128, "first_k_dense_replace": 1, "n_routed_experts": 32}
COGVIDEOX = {"num_attention_heads": 48, "use_rotary_positional_embeddings": True}
VIDEO_VAES = {
    "Wan's VAE": ("AutoencoderKLWan", "x", (1, 16, 4, 60, 104)),
    "HunyuanVideo's VAE": ("AutoencoderKLHunyuanVideo", "hidden_states", (1, 16, 5, 32, 32)),
}
LIBRARY_WORKLOADS = {
    "Llama 8B": Workload(
        language_model("LlamaConfig", 3, 4096, 14336, 32, num_key_value_heads=8), partial(tokens, 4, 2048)
    ),
    "OLMo 2 7B": Workload(language_model("Olmo2Config", 3, 4096, 11008, 32), partial(tokens, 4, 2048)),
    "Qwen3-MoE": Workload(language_model("Qwen3MoeConfig", 2, 2048, 6144, 32, **QWEN3_MOE), partial(tokens, 4, 2048)),
    "DeepSeek-V3": Workload(
        language_model("DeepseekV3Config", 2, 7168, 18432, 128, **DEEPSEEK), partial(tokens, 2, 2048)
    ),
    "Qwen3-0.6B, autocast": Workload(
        language_model("Qwen3Config", 4, 1024, 3072, 16, num_key_value_heads=8),
        partial(tokens, 16, 1024),
        autocast=True,
    ),
    "Qwen3-0.6B, generate": Workload(small_qwen3_with_head, partial(tokens, 1, 16), trains=False, runner=generating),
    "Flux": Workload(
        partial(from_diffusers, "FluxTransformer2DModel", num_layers=2, num_single_layers=2), flux_inputs, trains=False
    ),
    "Qwen-Image": Workload(
        partial(from_diffusers, "QwenImageTransformer2DModel", num_layers=2),
        partial(denoising, (1, 4096, 64), (1, 256, 3584), img_shapes=[(1, 64, 64)]),
        trains=False,
    ),
    "Wan 14B": Workload(
        partial(from_diffusers, "WanTransformer3DModel", num_layers=2),
        partial(denoising, (1, 16, 5, 60, 104), (1, 512, 4096)),
        trains=False,
    ),
    "CogVideoX 5B": Workload(
        partial(from_diffusers, "CogVideoXTransformer3DModel", num_layers=2, **COGVIDEOX),
        cogvideox_inputs,
        trains=False,
    ),
    **{
        name + layout: Workload(
            partial(half_of_vae, kind, "decoder"), partial(latents, argument, shape, bool(layout)), trains=False
        )
        for name, (kind, argument, shape) in VIDEO_VAES.items()
        for layout in ("", ", channels-last")
    },
}
