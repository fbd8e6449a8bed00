"""`compile --config`: the norms that it finds in a model, and what it says of those that it cannot settle."""

import json
import sys

import pytest
import torch
import transformers

import cutenorm
from cutenorm.__main__ import parser
from cutenorm.commands import precompile
from cutenorm.commands.model_config import read_config
from cutenorm.launch.cubin import Cubin
from cutenorm.planning.execution import recording
from cutenorm.specs.target import Target

from ..helpers import BF16, long_except

HOPPER = Target.named("sm_90")


@pytest.fixture
def planned(tmp_path, monkeypatch):
    """Runs the command on the config in tmp_path, up to the compiler, and gives the variants."""
    variants = []

    def in_place_of_compiling(function, wanted):
        variants.extend(wanted)
        return dict.fromkeys(wanted, Cubin(b"", "", 0, 12))

    def run(*flags):
        paths = ["--config", str(tmp_path), "--output", str(tmp_path / "kernels.zip")]
        arguments = parser().parse_args(["compile", *paths, "--calls", "llama", *flags])
        arguments.run(arguments)
        return variants

    monkeypatch.setattr(precompile, "on_all_cores", in_place_of_compiling)
    return run


def widths_of(variants):
    return {variant.spec.width for variant in variants if hasattr(variant.spec, "width")}


@pytest.mark.parametrize(
    ("model_type", "widths"),
    [
        ("gemma4", {256, 512, 2304}),
        ("qwen3_vl", {128, 1152, 4096, 4608}),
        ("minimax_m2", {1024, 3072, 6144}),
        ("mamba2", {4096, 8192}),
        ("swin", {96, 192, 384, 768, 1536}),
    ],
)
@pytest.mark.long
def test_every_width_of_a_model_is_found(tmp_path, planned, model_type, widths):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert widths <= widths_of(planned())


@pytest.mark.parametrize("model_type", long_except(["olmo"], ["cohere", "olmo", "olmo2", "convnext"]))
def test_a_models_own_formulas_are_held(tmp_path, planned, model_type):
    (config := transformers.AutoConfig.for_model(model_type)).save_pretrained(tmp_path)
    held = set(planned("--training"))
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config).to(BF16)
    norm = next(module for module in model.modules() if "Norm" in type(module).__name__)
    with recording(HOPPER) as recorder:
        for rows in (1, 700):
            shape = (rows, 96, 56, 56) if model_type == "convnext" else (2, rows, config.hidden_size)
            y = cutenorm.fuse(norm)(torch.empty(shape, dtype=BF16, device="meta", requires_grad=True))
            y.backward(torch.empty_like(y))
    assert {"forward", "backward"} <= {variant.spec.kernel for variant in recorder.fastest}
    assert recorder.fastest.keys() <= held


@pytest.mark.long
def test_the_norms_of_a_models_head_are_found(tmp_path, planned):
    config = transformers.AlbertConfig(embedding_size=72, architectures=["AlbertForMaskedLM"])
    config.save_pretrained(tmp_path)
    assert 72 in widths_of(planned())


@pytest.mark.parametrize(
    ("model_type", "note"),
    [("gemma4", "v_norm (Gemma4RMSNorm) takes any width"), ("wav2vec2", "(GroupNorm) has kernels that depend")],
)
@pytest.mark.long
def test_a_norm_that_the_model_does_not_settle_is_named(tmp_path, planned, capsys, model_type, note):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    planned()
    assert note in capsys.readouterr().err


@pytest.mark.parametrize("has_transformers", [True, False])
def test_a_model_that_cannot_be_built_gets_its_keys_widths_and_a_warning(
    tmp_path, planned, capsys, monkeypatch, has_transformers
):
    (tmp_path / "config.json").write_text('{"model_type": "unheard_of", "hidden_size": 320}')
    if not has_transformers:
        monkeypatch.setitem(sys.modules, "transformers", None)
    assert widths_of(planned()) == {320}
    warning = capsys.readouterr().err
    assert "a norm may have another" in warning and ("unheard_of" in warning) == has_transformers


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_widths_from_a_config(tmp_path, encoding):
    config = {
        "torch_dtype": "bfloat16",
        "text_config": {"hidden_size": 2048, "num_attention_heads": 16, "q_lora_rank": None},
        "vision_config": {"hidden_size": 1152},
    }
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
    assert read_config(tmp_path)[1:] == ([128, 1152, 2048], ["bfloat16"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "must hold a JSON object"),
        ("{}", "names no width"),
        ('{"d_model": "512"}', "d_model in"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, planned, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        planned()
