"""The models that perf/models.py times: a few layers of each, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .blocks import EPS, GROUPS, rope_adjacent

LAYERS = 4
Inputs = dict[str, Any]
Backend = str | Callable[..., Any] | None  # None is eager.


def compiled(model: nn.Module, backend: Backend) -> Callable[..., Any]:
    return torch.compile(model, backend=backend, dynamic=False) if backend else model


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    inputs: Callable[[], Inputs]
    trains: bool = True
    eager_only: bool = False  # a small batch, where the host sets the pace
    autocast: bool = False  # Its parameters are fp32.
    runner: Callable[[nn.Module, Backend], Callable[..., Any]] = compiled


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def image(*shape: int) -> Tensor:
    return noise(*shape).contiguous(memory_format=torch.channels_last)


def tokens(*shape: int) -> Inputs:
    return {"input_ids": torch.randint(1000, shape)}


def from_transformers(kind: str, layers: int = LAYERS, **sizes: Any) -> nn.Module:
    import transformers

    config = getattr(transformers, kind)(num_hidden_layers=layers, vocab_size=1024, use_cache=False, **sizes)
    return transformers.AutoModel.from_config(config)


def from_timm(name: str, **options: Any) -> nn.Module:
    import timm

    return timm.create_model(name, num_classes=0, **options)


class DiTBlock(nn.Module):
    """As Flux's, for one stream."""

    def __init__(self, width: int, head: int) -> None:
        super().__init__()
        self.modulation, self.out = nn.Linear(width, 6 * width), nn.Linear(width, width)
        self.q, self.k, self.v = (nn.Linear(width, width) for _ in range(3))
        self.q_weight, self.k_weight = nn.Parameter(torch.ones(head)), nn.Parameter(torch.ones(head))
        self.norm = nn.LayerNorm(width, EPS, elementwise_affine=False)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, condition: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition)[:, None].chunk(6, -1)
        n = self.norm(x) * (1 + scale) + shift
        q, k, v = (layer(n).unflatten(-1, (-1, len(self.q_weight))) for layer in (self.q, self.k, self.v))
        q, k = rope_adjacent(q, k, self.q_weight, self.k_weight, cos, sin)
        attended = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        x = x + gate * self.out(attended.transpose(1, 2).flatten(2))
        return x + mlp_gate * self.mlp(self.norm(x) * (1 + mlp_scale) + mlp_shift)


class DiT(nn.ModuleList):
    def forward(self, x: Tensor, **others: Tensor) -> Tensor:
        for block in self:
            x = block(x, **others)
        return x


def dit_inputs() -> Inputs:
    tables = {name: torch.randn(1024, 1, 128) for name in ("cos", "sin")}
    return {"x": noise(16, 1024, 1536), "condition": noise(16, 1536), **tables}


class VaeBlocks(nn.ModuleList):
    def __init__(self, channels: int) -> None:
        def half() -> list[nn.Module]:
            return [nn.GroupNorm(GROUPS, channels, EPS), nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1)]

        super().__init__(nn.Sequential(*half(), *half()) for _ in range(LAYERS))

    def forward(self, x: Tensor) -> Tensor:
        for block in self:
            x = x + block(x)
        return x


def vae_decoder() -> nn.Module:
    """SDXL's."""
    from diffusers.models.autoencoders.vae import Decoder

    return Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=2)


def unet() -> nn.Module:
    """SDXL's first two levels, with one layer in each block."""
    from diffusers import UNet2DConditionModel

    blocks = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    sizes = {"block_out_channels": (320, 640), "attention_head_dim": (5, 10), "cross_attention_dim": 2048}
    return UNet2DConditionModel(**blocks, **sizes, layers_per_block=1, use_linear_projection=True)


def unet_inputs() -> Inputs:
    return {"sample": image(2, 4, 128, 128), "timestep": torch.ones(2), "encoder_hidden_states": noise(2, 77, 2048)}


def pixels(batch: int) -> Inputs:
    return {"x": noise(batch, 3, 224, 224)}


def language_model(kind: str, width: int, inner: int, heads: int, head: int) -> Callable[[], nn.Module]:
    sizes = {"hidden_size": width, "intermediate_size": inner, "head_dim": head}
    return partial(from_transformers, kind, **sizes, num_attention_heads=heads, num_key_value_heads=heads // 2)


QWEN3 = language_model("Qwen3Config", 1024, 3072, 16, 128)
WORKLOADS = {
    "Qwen3": Workload(QWEN3, partial(tokens, 16, 1024)),
    "Qwen3, decode": Workload(QWEN3, partial(tokens, 16, 1), trains=False),
    "Gemma 3": Workload(language_model("Gemma3TextConfig", 2560, 10240, 8, 256), partial(tokens, 16, 512)),
    "BERT": Workload(partial(from_transformers, "BertConfig"), partial(tokens, 64, 512)),
    "ViT-B": Workload(partial(from_timm, "vit_base_patch16_224", depth=LAYERS, init_values=0.1), partial(pixels, 256)),
    "DiT": Workload(lambda: DiT(DiTBlock(1536, 128) for _ in range(LAYERS)), dit_inputs),
    "VAE blocks": Workload(partial(VaeBlocks, 128), lambda: {"x": image(1, 128, 1024, 1024)}, trains=False),
    "VAE decoder": Workload(vae_decoder, lambda: {"sample": image(1, 4, 128, 128)}, trains=False),
    "UNet": Workload(unet, unet_inputs, trains=False),
    "ViT-B, batch 16": Workload(partial(from_timm, "vit_base_patch16_224"), partial(pixels, 16), eager_only=True),
    "ConvNeXt-T, batch 16": Workload(partial(from_timm, "convnext_tiny"), partial(pixels, 16), eager_only=True),
    "Swin-T, batch 128": Workload(
        partial(from_timm, "swin_tiny_patch4_window7_224"), partial(pixels, 128), eager_only=True
    ),
}
