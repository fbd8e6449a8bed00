"""Saves real norm inputs and weights for the tests: `python -m scripts.capture_activations`.

They come from t5-small (Google, Apache 2.0) and gpt2 (OpenAI, MIT), whose residual streams have the large outliers that
random data lacks.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

TEXT = "translate English to German: The lighthouse keeper counted the ships until dawn."
TOKENS = 8
NORMS = {
    "google-t5/t5-small": [
        "encoder.block.0.layer.0.layer_norm",
        "encoder.final_layer_norm",
        "decoder.block.5.layer.2.layer_norm",
    ],
    "openai-community/gpt2": ["h.0.ln_1", "h.6.ln_2", "ln_f"],
}
OUTPUT = Path(__file__).parent.parent / "tests/data/activations.safetensors"


def main() -> None:
    captured = {}

    def capture(name: str, module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        tensors = {"x": inputs[0][0, :TOKENS], **dict(module.named_parameters())}
        captured.update({f"{name}:{key}": tensor.detach().clone() for key, tensor in tensors.items()})

    for repository, names in NORMS.items():
        model = transformers.AutoModel.from_pretrained(repository).eval()
        for name in names:
            model.get_submodule(name).register_forward_pre_hook(partial(capture, f"{repository}:{name}"))
        tokens = transformers.AutoTokenizer.from_pretrained(repository)(TEXT, return_tensors="pt").input_ids
        model(tokens, **({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}))
    save_file(captured, OUTPUT, {"credit": "google-t5/t5-small (Apache 2.0); openai-community/gpt2 (MIT)"})


if __name__ == "__main__":
    main()
