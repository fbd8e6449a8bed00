"""Architectures of transformers and diffusers at tiny sizes, with random weights and inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn, randn

BATCH, TOKENS, TEXT, WIDTH, HEADS, HEAD, VOCABULARY = 2, 24, 10, 64, 4, 16, 96
Inputs = dict[str, Any]


class TinyModel(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: Callable[[], Inputs]


def from_transformers(kind: str, **sizes: Any) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(kind, **sizes)
    for name in [name for name in vars(config) if "drop" in name and isinstance(getattr(config, name), float)]:
        setattr(config, name, 0.0)  # Our masks are not torch's.
    return transformers.AutoModel.from_config(config)


def from_diffusers(kind: str, **sizes: Any) -> nn.Module:
    import diffusers

    return getattr(diffusers, kind)(**sizes)


class Decoder(nn.Module):
    """Runs a VAE's `decode`, which is what a pipeline compiles."""

    def __init__(self, kind: str, **sizes: Any) -> None:
        super().__init__()
        self.vae: Any = from_diffusers(kind, **sizes)

    def forward(self, z: torch.Tensor) -> torch.Tensor:
        return self.vae.decode(z).sample


BODY = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": HEADS}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": HEAD}


def text(kind: str, **sizes: Any) -> TinyModel:
    usual = BODY | {"vocab_size": VOCABULARY, "pad_token_id": 0, "use_cache": False}
    return TinyModel(
        partial(from_transformers, kind, **usual | sizes),
        lambda: {"input_ids": torch.randint(1, VOCABULARY, (BATCH, TOKENS))},
    )


def decoder(kind: str, **sizes: Any) -> TinyModel:
    return text(kind, **{"num_key_value_heads": 2, "head_dim": HEAD} | sizes)


def vision(kind: str, **sizes: Any) -> TinyModel:
    usual = BODY | {"image_size": 32, "patch_size": 8}
    return TinyModel(partial(from_transformers, kind, **usual | sizes), lambda: {"pixel_values": randn(2, 3, 32, 32)})


def denoiser(kind: str, shape: tuple[int, ...], others: Callable[[], Inputs] = dict, **sizes: Any) -> TinyModel:
    def inputs() -> Inputs:
        usual = {"encoder_hidden_states": randn(BATCH, TEXT, 32), "timestep": torch.tensor([3.0, 7.0])}
        given = {"hidden_states": randn(BATCH, *shape)} | usual | others()
        return {name: each for name, each in given.items() if each is not None}

    heads = {"num_attention_heads": HEADS, "attention_head_dim": HEAD, "num_layers": 2}
    return TinyModel(partial(from_diffusers, kind, **heads | sizes), inputs)


def vae(kind: str, shape: tuple[int, ...], **sizes: Any) -> TinyModel:
    return TinyModel(partial(Decoder, kind, **sizes), lambda: {"z": randn(1, *shape)})


def pooled() -> Inputs:
    return {"pooled_projections": randn(BATCH, 8)}


def positions(axes: int) -> Inputs:
    return {"img_ids": torch.rand(TOKENS, axes) * 9, "txt_ids": torch.zeros(TEXT, axes)}


def mask(name: str) -> Inputs:
    return {name: torch.ones(BATCH, TEXT, dtype=torch.bool)}


def video_angles() -> Inputs:
    return {"image_rotary_emb": (randn(2 * 4 * 4, HEAD), randn(2 * 4 * 4, HEAD))}


TRANSFORMERS = {
    **{
        kind: decoder(kind)
        for kind in (
            "llama",
            "mistral",
            "qwen2",
            "qwen3",
            "gemma",
            "gemma2",
            "gemma3_text",
            "glm4",
            "olmo",
            "olmo2",
            "olmo3",
            "granite",
            "cohere",
            "phi3",
            "starcoder2",
            "exaone4",
            "smollm3",
            "nanochat",
        )
    },
    **{kind: text(kind) for kind in ("bert", "roberta", "gpt_neox", "gpt2", "phi", "modernbert", "bloom")},
    "stablelm": text("stablelm", num_key_value_heads=HEADS),
    "opt": text("opt", ffn_dim=96, word_embed_proj_dim=WIDTH),
    "mixtral": decoder("mixtral", num_local_experts=4),
    "olmoe": decoder("olmoe", num_experts=4, num_experts_per_tok=2),
    "qwen3_moe": decoder("qwen3_moe", num_experts=8, **EXPERTS),
    "deepseek_v3": text(
        "deepseek_v3",
        num_key_value_heads=HEADS,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=1,
        **EXPERTS,
        **LATENT,
    ),
    "gemma4_text": decoder(
        "gemma4_text",
        global_head_dim=HEAD,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=16,
        layer_types=["sliding_attention", "full_attention"],
    ),
    "mamba2": text("mamba2", num_heads=8, head_dim=HEAD, n_groups=1, state_size=16, chunk_size=8),
    **{kind: vision(kind) for kind in ("vit", "dinov2", "clip_vision_model", "siglip_vision_model")},
}
DIFFUSERS = {
    "flux": denoiser(
        "FluxTransformer2DModel",
        (TOKENS, 4),
        lambda: pooled() | positions(3),
        in_channels=4,
        num_single_layers=2,
        joint_attention_dim=32,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    ),
    "flux2": denoiser(
        "Flux2Transformer2DModel",
        (TOKENS, 4),
        lambda: positions(4) | {"guidance": torch.ones(BATCH)},
        in_channels=4,
        num_single_layers=2,
        joint_attention_dim=32,
        axes_dims_rope=(4, 4, 4, 4),
    ),
    "sd3": denoiser(
        "SD3Transformer2DModel",
        (4, 8, 8),
        pooled,
        sample_size=8,
        in_channels=4,
        joint_attention_dim=32,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=8,
        qk_norm="rms_norm",
    ),
    "qwen_image": denoiser(
        "QwenImageTransformer2DModel",
        (TOKENS, 16),
        lambda: {"img_shapes": [(1, 4, 6)] * BATCH},
        in_channels=16,
        out_channels=4,
        joint_attention_dim=32,
        axes_dims_rope=(4, 4, 8),
    ),
    "wan": denoiser("WanTransformer3DModel", (4, 2, 8, 8), in_channels=4, text_dim=32, ffn_dim=96, rope_max_seq_len=32),
    "cogvideox": denoiser(
        "CogVideoXTransformer3DModel",
        (2, 4, 8, 8),
        video_angles,
        in_channels=4,
        time_embed_dim=8,
        text_embed_dim=32,
        sample_width=8,
        sample_height=8,
        sample_frames=5,
        max_text_seq_length=TEXT,
        use_rotary_positional_embeddings=True,
    ),
    "hunyuan_video": denoiser(
        "HunyuanVideoTransformer3DModel",
        (4, 2, 8, 8),
        lambda: pooled() | mask("encoder_attention_mask"),
        in_channels=4,
        num_single_layers=2,
        num_refiner_layers=1,
        guidance_embeds=False,
        text_embed_dim=32,
        pooled_projection_dim=8,
        rope_axes_dim=(4, 4, 8),
    ),
    "ltx": denoiser(
        "LTXVideoTransformer3DModel",
        (TOKENS, 4),
        lambda: mask("encoder_attention_mask") | {"num_frames": 2, "height": 3, "width": 4},
        in_channels=4,
        cross_attention_dim=WIDTH,
        caption_channels=32,
    ),
    "pixart": denoiser(
        "PixArtTransformer2DModel",
        (4, 8, 8),
        lambda: {"added_cond_kwargs": {"resolution": None, "aspect_ratio": None}},
        sample_size=8,
        cross_attention_dim=WIDTH,
        caption_channels=32,
    ),
    "dit": denoiser(
        "DiTTransformer2DModel",
        (4, 8, 8),
        lambda: {"encoder_hidden_states": None, "class_labels": torch.tensor([1, 2])},
        sample_size=8,
        num_embeds_ada_norm=8,
    ),
    "unet": TinyModel(
        partial(
            from_diffusers,
            "UNet2DConditionModel",
            block_out_channels=(32, 64),
            layers_per_block=1,
            norm_num_groups=8,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=32,
        ),
        lambda: {
            "sample": randn(BATCH, 4, 8, 8),
            "timestep": torch.ones(2),
            "encoder_hidden_states": randn(2, TEXT, 32),
        },
    ),
    "image_vae": vae("AutoencoderKL", (4, 8, 8), block_out_channels=(32,), norm_num_groups=8),
    "wan_vae": vae(
        "AutoencoderKLWan",
        (4, 2, 4, 8),
        base_dim=16,
        z_dim=4,
        dim_mult=[1, 1],
        num_res_blocks=1,
        temperal_downsample=[True],
    ),
    "hunyuan_video_vae": vae(
        "AutoencoderKLHunyuanVideo",
        (4, 2, 4, 8),
        latent_channels=4,
        block_out_channels=(16, 16),
        layers_per_block=1,
        down_block_types=("HunyuanVideoDownBlock3D",) * 2,
        up_block_types=("HunyuanVideoUpBlock3D",) * 2,
        norm_num_groups=4,
    ),
}
TINY_MODELS = TRANSFORMERS | DIFFUSERS
