"""Patches every norm class of transformers, diffusers or timm, and checks each against its original.

`python -m scripts.sweep_transformers` prints the counts and why the rest was skipped, and fails on a wrong match.
"""

import argparse
import copy
import importlib
import inspect
import itertools
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from tqdm import tqdm

import cutenorm
from cutenorm.ops import cpu
from cutenorm.tables import table

WIDTH, HEADS = 96, 4
# Where each library defines its layers.
LIBRARIES = {"transformers": "models/*/modeling_*.py", "diffusers": "models/**/*.py", "timm": "[lm]*/*.py"}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# 64 rows: on a CPU, torch's 16-bit rsqrt rounds twice for the elements that fill no vector.
SHAPES = [(2, 32, WIDTH), (64, WIDTH), (2, 8, HEADS, WIDTH), (2, WIDTH, 8, 4), (2, WIDTH, 32), (2, WIDTH, 2, 4, 4)]
UNCHECKED = "unchecked: this script has no input for which cutenorm stands in"
ARGUMENTS = {
    "eps": 1e-5,
    "group_size": WIDTH // HEADS,
    "n_groups": HEADS,
    "num_groups": HEADS,
    "num_heads": HEADS,
    "data_format": "channels_first",
}


class AnyConfig:
    """Answers for whatever a norm's constructor reads from a model's configuration."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return 1e-5 if "eps" in name else WIDTH


def norm_classes(library: str) -> Iterator[type]:
    root = Path(str(importlib.import_module(library).__file__)).parent
    for file in sorted(root.glob(LIBRARIES[library])):
        if names := re.findall(r"^class (\w*[nN]orm\w*)\(", file.read_text(encoding="utf-8"), re.MULTILINE):
            module = importlib.import_module(".".join([library, *file.relative_to(root).with_suffix("").parts]))
            yield from (kind for name in names if issubclass(kind := getattr(module, name), nn.Module))


def instance_of(kind: type) -> nn.Module:
    given = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        required = parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if required or name == "data_format" or (parameter.default is None and re.search("size|dim|shape", name)):
            given[name] = AnyConfig() if name == "config" else ARGUMENTS.get(name, WIDTH)
    try:
        module = kind(**given)
    except TypeError:  # it passes its arguments on to torch's, or it is per head
        module = kind((HEADS, WIDTH))
    for parameter in module.parameters():
        nn.init.normal_(parameter, 0.5)
    return module.eval()


def disagreement(theirs: Tensor, ours: Tensor, exact_rounding: bool, tolerance: float) -> str | None:
    if (ours.dtype, ours.stride()) != (theirs.dtype, theirs.stride()):
        return "another dtype or other strides"
    if (ours.float() - theirs.float()).norm() > tolerance * theirs.float().norm():
        return "other values"
    # Rounding in the wrong place would change about a quarter of them.
    return "other rounding" if exact_rounding and (ours != theirs).float().mean() > 0.01 else None


def check(original: nn.Module, patched: nn.Module) -> str | None:
    """Tries shapes, scales and dtypes that `patch` did not, wherever the original takes them."""
    most, stood_in = min(2, len(inspect.signature(original.forward).parameters)), 0
    for shape, (x_dtype, weight_dtype), count in itertools.product(
        SHAPES, [(FP32, FP32), (BF16, BF16), (FP16, FP16), (FP32, BF16), (BF16, FP32)], range(1, most + 1)
    ):
        arguments = [(torch.randn(shape) + 1).to(x_dtype) for _ in range(count)]
        exact = x_dtype == weight_dtype == FP32
        arguments[0] *= 2e-3 if exact else 3.0
        theirs, ours = (copy.deepcopy(module).to(weight_dtype) for module in (original, patched))
        try:
            wanted = theirs(*arguments)
        except Exception:  # it takes no such call
            continue
        with mock.patch.object(cpu, "node_values", wraps=cpu.node_values) as evaluations:
            actual = ours(*arguments)
        stood_in += evaluations.call_count
        listed = ([each] if isinstance(each, Tensor) else each for each in (actual, wanted))
        for own, other in zip(*listed, strict=True):
            if problem := disagreement(other, own, other.dtype != FP32, 1e-5 if exact else 0.02):
                return f"{problem} for {shape} of {x_dtype} with {weight_dtype} parameters"
    return None if stood_in else UNCHECKED


def outcome(kind: type) -> str:
    try:
        original = instance_of(kind)
    except Exception as error:
        return f"skipped: this script cannot build it ({type(error).__name__})"
    patched = copy.deepcopy(original)
    report = cutenorm.patch(patched, min_elements=0)
    entry = report.entries[0]
    if not entry.variant:
        return "skipped: " + ("only its inner norms are replaced" if report.replaced else entry.notes.split(":")[0])
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        problem = check(original, patched)
    if problem == UNCHECKED:
        return UNCHECKED
    words = {"gate": "gated", "dim=": "channels first", "group_norm": "in groups"}
    kinds = [words[word] for word in words if word in entry.variant]
    return f"WRONG: {problem}" if problem else ", ".join(["replaced", *kinds])


def sweep(library: str = "transformers") -> dict[str, list[str]]:
    torch.manual_seed(0)
    outcomes = defaultdict(list)
    for kind in tqdm(list(norm_classes(library)), unit="class", disable=None):
        outcomes[outcome(kind)].append(kind.__name__)
    return dict(sorted(outcomes.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", choices=LIBRARIES, default="transformers")
    library = parser.parse_args().library
    outcomes = sweep(library)
    rows = [[len(names), result, ", ".join(names[:3])] for result, names in outcomes.items()]
    print(f"{library} {metadata.version(library)}\n{table(['Classes', 'Outcome', 'For example'], rows)}")
    raise SystemExit(any(result.startswith("WRONG") for result in outcomes))


if __name__ == "__main__":
    main()
