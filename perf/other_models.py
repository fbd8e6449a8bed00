"""Libraries' models of other kinds than the pass was built for: vision, audio, encoders, and more diffusion models."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .library_models import denoising, from_diffusers, half_of_vae, language_model, latents
from .model_zoo import Inputs, Workload, from_timm, noise, tokens


def built(kind: str, config: str, part: str = "", **sizes: Any) -> nn.Module:
    import transformers

    return getattr(transformers, kind)(getattr(transformers, config)(**sizes)).get_submodule(part)


def model(kind: str, **sizes: Any) -> partial[nn.Module]:
    return partial(built, f"{kind}Model", f"{kind}Config", **sizes)


def given(name: str, *shape: int) -> Callable[[], Inputs]:
    return lambda: {name: noise(*shape)}


def pixels(batch: int, side: int) -> Callable[[], Inputs]:
    return given("pixel_values", batch, 3, side, side)


def unet_inputs() -> Inputs:
    return {"sample": noise(16, 4, 64, 64), "timestep": torch.ones(16), "encoder_hidden_states": noise(16, 77, 768)}


def widths(width: int, inner: int, heads: int) -> dict[str, int]:
    return {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads, "num_hidden_layers": 2}


CONVNEXT = model("ConvNext", num_stages=2, hidden_sizes=[128, 256], depths=[2, 1])
WHISPER = {"d_model": 1280, "encoder_attention_heads": 20, "decoder_attention_heads": 20, "encoder_ffn_dim": 5120}
T5: dict[str, Any] = {
    "d_model": 2048,
    "d_ff": 5120,
    "num_heads": 32,
    "vocab_size": 1024,
    "feed_forward_proj": "gated-gelu",
}
AUDIO_FEATURES = {"conv_dim": (512,) * 4, "conv_stride": (5, 2, 2, 2), "conv_kernel": (10, 3, 3, 3)}
SD3 = {"num_attention_heads": 24, "caption_projection_dim": 1536, "qk_norm": "rms_norm"}
COGVIDEOX_VAE = {"down_block_types": ("CogVideoXDownBlock3D",) * 2, "up_block_types": ("CogVideoXUpBlock3D",) * 2}
TWO_STAGES = {"embed_dim": 128, "drop_path_rate": 0.0}
SWIN_V2 = {"depths": [2, 1], "num_heads": [4, 8], "image_size": 256, "window_size": 8}
UNET = {
    "block_out_channels": (320, 640),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D",) * 2,
    "mid_block_type": None,
    "layers_per_block": 1,
    "cross_attention_dim": 768,
}
HUNYUAN_VAE = {
    "block_out_channels": (128, 256),
    "down_block_types": ("HunyuanVideoDownBlock3D",) * 2,
    "up_block_types": ("HunyuanVideoUpBlock3D",) * 2,
    "mid_block_add_attention": False,
    "layers_per_block": 1,
}
NO_SIZES = {"resolution": None, "aspect_ratio": None}
OTHER_WORKLOADS = {
    "SigLIP": Workload(
        model("SiglipVision", **widths(1152, 4304, 16), image_size=384, patch_size=14, vision_use_head=False),
        pixels(32, 384),
    ),
    "CLIP": Workload(model("CLIPVision", **widths(1024, 4096, 16), patch_size=14), pixels(64, 224)),
    "DINOv2": Workload(model("Dinov2", num_hidden_layers=2), pixels(64, 224)),
    "SegFormer": Workload(
        model("Segformer", hidden_sizes=[64, 128], num_encoder_blocks=2, depths=[1, 1], drop_path_rate=0.0),
        pixels(32, 512),
    ),
    "PoolFormer": Workload(
        model("PoolFormer", num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[96, 192]), pixels(128, 224)
    ),
    "ConvNeXt": Workload(CONVNEXT, pixels(128, 224)),
    "T5's encoder": Workload(
        partial(built, "T5EncoderModel", "T5Config", num_layers=2, **T5), partial(tokens, 32, 512)
    ),
    "ModernBERT": Workload(model("ModernBert", num_hidden_layers=2), partial(tokens, 32, 1024)),
    "GPT-2": Workload(model("GPT2", n_embd=1600, n_head=25, n_layer=2, use_cache=False), partial(tokens, 16, 1024)),
    "Phi": Workload(
        language_model("PhiConfig", 2, 2560, 10240, 32, partial_rotary_factor=0.4), partial(tokens, 4, 2048)
    ),
    "SD3": Workload(
        partial(from_diffusers, "SD3Transformer2DModel", num_layers=2, **SD3),
        lambda: denoising((4, 16, 128, 128), (4, 333, 4096), pooled_projections=noise(4, 2048)),
    ),
    "PixArt": Workload(
        partial(from_diffusers, "PixArtTransformer2DModel", num_layers=2, sample_size=64, caption_channels=4096),
        partial(denoising, (16, 4, 64, 64), (16, 120, 4096), added_cond_kwargs=NO_SIZES),
    ),
    "ConvNeXt V2": Workload(
        model("ConvNextV2", num_stages=2, hidden_sizes=[128, 256], depths=[1, 1]), pixels(128, 224)
    ),
    "timm's ConvNeXt": Workload(partial(from_timm, "convnext_base", depths=(1,) * 4), given("x", 128, 3, 224, 224)),
    "Swin V2": Workload(model("Swinv2", **TWO_STAGES, **SWIN_V2), pixels(64, 256)),
    "FocalNet": Workload(model("FocalNet", **TWO_STAGES, depths=[1, 1], hidden_sizes=[256, 512]), pixels(64, 224)),
    "EVA-02": Workload(partial(from_timm, "eva02_base_patch14_224", depth=2), given("x", 128, 3, 224, 224)),
    "HuBERT": Workload(
        model("Hubert", num_hidden_layers=2, layerdrop=0.0, mask_time_prob=0.0), given("input_values", 16, 64000)
    ),
    "Cohere": Workload(
        language_model("CohereConfig", 2, 4096, 14336, 32, use_qk_norm=True, num_key_value_heads=8),
        partial(tokens, 4, 2048),
    ),
    "Stable Diffusion's UNet": Workload(partial(from_diffusers, "UNet2DConditionModel", **UNET), unet_inputs),
    "LTX": Workload(
        partial(from_diffusers, "LTXVideoTransformer3DModel", num_layers=2),
        partial(
            denoising, (2, 4096, 128), (2, 128, 4096), encoder_attention_mask=None, num_frames=4, height=32, width=32
        ),
    ),
    "CogVideoX 2B": Workload(
        partial(from_diffusers, "CogVideoXTransformer3DModel", num_layers=2),
        partial(denoising, (1, 4, 16, 60, 90), (1, 226, 4096)),
    ),
    "HunyuanVideo's VAE, training": Workload(
        partial(half_of_vae, "AutoencoderKLHunyuanVideo", "decoder", **HUNYUAN_VAE),
        partial(latents, "hidden_states", (1, 16, 5, 96, 96), channels_last=True),
    ),
    "ConvNeXt, forward": Workload(CONVNEXT, pixels(128, 224), trains=False),
    "SAM's encoder": Workload(
        model("SamVision", num_hidden_layers=2, global_attn_indexes=[1]), pixels(4, 1024), trains=False
    ),
    "Whisper's encoder": Workload(
        model("Whisper", part="encoder", encoder_layers=2, decoder_layers=1, **WHISPER),
        given("input_features", 16, 80, 3000),
        trains=False,
    ),
    "Conformer": Workload(
        model("Wav2Vec2Conformer", num_hidden_layers=2, position_embeddings_type="rotary", **AUDIO_FEATURES),
        given("input_values", 16, 32000),
        trains=False,
    ),
    "Sana": Workload(
        partial(from_diffusers, "SanaTransformer2DModel", num_layers=2),
        partial(denoising, (8, 32, 32, 32), (8, 300, 2304)),
        trains=False,
    ),
    "LTX's VAE": Workload(
        partial(half_of_vae, "AutoencoderKLLTXVideo", "decoder", decoder_layers_per_block=(1,) * 5),
        given("hidden_states", 1, 128, 5, 16, 24),
        trains=False,
    ),
    "CogVideoX's VAE": Workload(
        partial(
            half_of_vae,
            "AutoencoderKLCogVideoX",
            "encoder",
            layers_per_block=1,
            block_out_channels=(128, 256),
            **COGVIDEOX_VAE,
        ),
        given("sample", 1, 3, 9, 240, 360),
        trains=False,
    ),
}
