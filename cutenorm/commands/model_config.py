"""Reads a Hugging Face config.json: its dtype, and the widths that its usual keys name."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..formula.dtypes import KERNEL_FLOATS

HIDDEN = ("hidden_size", "d_model", "n_embd", "embed_dim", "dim")
# Norms inside the attention block, and the stages of vision models.
INNER = ("head_dim", "q_lora_rank", "kv_lora_rank", "linear_value_head_dim", "hidden_sizes")


class ModelConfig(NamedTuple):
    settings: dict[str, Any]
    widths: list[int]
    dtypes: list[str]


def sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Finds the sections of a model's config. Multimodal models keep each tower in a section of its own."""
    yield config
    for name, value in config.items():
        if name.endswith("config") and isinstance(value, dict):
            yield from sections(value)


def sizes(path: Path, section: dict[str, Any], names: tuple[str, ...]) -> list[int]:
    found = []
    for name in names:
        value = section.get(name)
        for size in value if isinstance(value, list) else [] if value is None else [value]:
            if type(size) is not int or size < 0:
                raise ValueError(f"{name} in {path} must be a whole number, not {size!r}")
            found.append(size)
    return [size for size in found if size]


def read_config(path: Path) -> ModelConfig:
    path = path.expanduser()
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(config).__name__}")
    widths, dtypes = set(), set()
    for section in sections(config):
        hidden, heads = sizes(path, section, HIDDEN), sizes(path, section, ("num_attention_heads",))
        widths |= {*hidden, *sizes(path, section, INNER)}
        if hidden and heads and not section.get("head_dim") and hidden[0] % heads[0] == 0:
            widths.add(hidden[0] // heads[0])
        dtypes |= {str(section.get(name)) for name in ("dtype", "torch_dtype")} & set(KERNEL_FLOATS)
    return ModelConfig(config, sorted(widths), sorted(dtypes))
