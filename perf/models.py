"""Whole models before and after `patch`, beside Liger's norm: `python -m perf.models`. It needs transformers."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import transformers

import cutenorm
from cutenorm.timing import device_time

from . import results
from .latency import host_times
from .report import times_table
from .turns import Measurement, workers

LAYERS, DECODE_BATCH, PROMPT, TRAIN_SHAPE = 2, 16, 128, (8, 512)
Step = Callable[[], Any]


def build(name: str) -> Any:
    """Random weights, with the layer sizes of Llama 3.2 1B and of T5-base."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        if name == "Llama":
            sizes = {
                "hidden_size": 2048,
                "intermediate_size": 8192,
                "num_attention_heads": 32,
                "num_key_value_heads": 8,
            }
            return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=LAYERS, **sizes)).bfloat16()
        sizes = {"d_model": 768, "d_ff": 3072, "num_heads": 12, "decoder_start_token_id": 0}
        return transformers.T5ForConditionalGeneration(
            transformers.T5Config(num_layers=LAYERS, dropout_rate=0.0, **sizes)
        ).bfloat16()


def use_liger(model: Any) -> None:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        return LigerRMSNormFunction.apply(x, self.weight, self.variance_epsilon, 0.0, "llama", False, None)

    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.__class__ = type("LigerNorm", (torch.nn.Module,), {"forward": forward})


NORMS: dict[str, Callable[[Any], object]] = {"original": id, "patched": cutenorm.patch, "Liger": use_liger}


def decode_step(name: str, model: Any, run: Any) -> Step:
    """One token for each sequence. The cache is cut back afterwards, so every step is the same."""
    prompt = torch.randint(1000, (DECODE_BATCH, PROMPT), device="cuda")
    with torch.no_grad():
        first = model.eval()(
            input_ids=prompt, use_cache=True, **({"decoder_input_ids": prompt} if name == "T5" else {})
        )
    token, cache = prompt[:, :1].clone(), first.past_key_values
    inputs = (
        {"decoder_input_ids": token, "encoder_outputs": (first.encoder_last_hidden_state,)}
        if name == "T5"
        else {"input_ids": token}
    )
    layers = getattr(cache, "self_attention_cache", cache).layers
    saved = [(layer.keys, layer.values) for layer in layers]

    @torch.no_grad()
    def step() -> None:
        run(**inputs, past_key_values=cache, use_cache=True)
        for layer, (keys, values) in zip(layers, saved, strict=True):
            layer.keys, layer.values = keys, values

    return step


def training_step(name: str, model: Any, run: Any) -> Step:
    """Forward and backward, with no optimiser."""
    tokens = torch.randint(1000, TRAIN_SHAPE, device="cuda")
    inputs = {"decoder_input_ids": tokens} if name == "T5" else {}

    def step() -> None:
        model.zero_grad()
        run(input_ids=tokens, labels=tokens, use_cache=False, **inputs).loss.backward()

    return step


def prepare(mode: str, name: str, kind: str, norm: str) -> Measurement:
    model = build(name)
    NORMS[norm](model)
    make = decode_step if kind == "decode" else training_step
    step = make(name, model, model if mode == "eager" else torch.compile(model, dynamic=False))
    step()

    def measure() -> dict[str, float]:
        times = host_times({mode: step}, 3 if kind == "decode" else 1)
        if (kind, mode) == ("decode", "eager"):
            times["eager, in a CUDA graph"] = device_time([step])
        return times

    return measure


def models_table(measured: dict[str, dict[str, float]]) -> str:
    return times_table("Milliseconds a step", measured, lambda time: f"{time / 1000:.3f}")


def main() -> None:
    output = results.output_folder(__doc__)
    results.require_gpu()
    jobs = list(itertools.product(("Llama", "T5"), ("decode", "training"), NORMS))
    measured: dict[str, dict[str, float]] = {}
    with workers(len(jobs)) as submit:
        for mode in ("eager", "compiled"):
            for (name, kind, norm), future in [(job, submit(prepare, mode, *job)) for job in jobs]:
                if future.exception():
                    print(f"{name} {kind}, {mode}, with the {norm} norm failed: {future.exception()!r:.500}")
                    continue
                for how, time in future.result().items():
                    measured.setdefault(f"{name} {kind}, {how}", {})[norm] = time
            measured = dict(sorted(measured.items()))
            path = results.save("models", {"transformers": transformers.__version__, "us": measured}, output)
    print(models_table(measured), "\nSaved", path)


if __name__ == "__main__":
    main()
