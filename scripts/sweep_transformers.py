"""Patches every norm class of the installed transformers, and checks each against its original.

`python -m scripts.sweep_transformers` prints the counts and why the rest was skipped, and fails on a wrong match.
"""

import copy
import importlib
import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from tqdm import tqdm

import cutenorm
from cutenorm.tables import table

WIDTH, HEADS = 96, 4
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHAPES = [(2, 7, WIDTH), (11, WIDTH), (2, 7, HEADS, WIDTH), (2, WIDTH, 5, 3), (2, WIDTH, 9), (2, WIDTH, 3, 4, 5)]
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


def norm_classes() -> Iterator[type]:
    root = Path(transformers.__file__).parent
    for file in sorted(root.glob("models/*/modeling_*.py")):
        if names := re.findall(r"^class (\w*Norm\w*)\(", file.read_text(encoding="utf-8"), re.MULTILINE):
            module = importlib.import_module(f"transformers.models.{file.parent.name}.{file.stem}")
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


def check(original: nn.Module, patched: nn.Module, keeps_rounding: bool) -> str | None:
    """Tries shapes, scales and dtypes that `patch` did not, wherever the original takes them."""
    count, compared = min(2, len(inspect.signature(original.forward).parameters)), 0
    for shape, (x_dtype, weight_dtype) in itertools.product(
        SHAPES, [(FP32, FP32), (BF16, BF16), (FP16, FP16), (FP32, BF16), (BF16, FP32)]
    ):
        arguments = [(torch.randn(shape) + 1).to(x_dtype) for _ in range(count)]
        exact = x_dtype == weight_dtype == FP32
        arguments[0] *= 2e-3 if exact else 3.0
        theirs, ours = (copy.deepcopy(module).to(weight_dtype) for module in (original, patched))
        try:
            wanted = theirs(*arguments)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            continue
        if wanted.shape == shape:
            compared += 1
            same_bits = keeps_rounding and x_dtype == weight_dtype != FP32
            if problem := disagreement(wanted, ours(*arguments), same_bits, 1e-5 if exact else 0.02):
                return f"{problem} for {shape} of {x_dtype} with {weight_dtype} parameters"
    return None if compared else "no input fits it"


def outcome(kind: type) -> str:
    try:
        original = instance_of(kind)
    except Exception as error:
        return f"skipped: this script cannot build it ({type(error).__name__})"
    patched = copy.deepcopy(original)
    report = cutenorm.patch(patched)
    entry = report.entries[0]
    if not entry.variant:
        return "skipped: " + ("only its inner norms are replaced" if report.replaced else entry.notes.split(":")[0])
    with torch.no_grad():
        problem = check(original, patched, "rounds other steps" not in entry.notes)
    return (
        f"WRONG: {problem}"
        if problem
        else "replaced" + ", gated" * ("gate" in entry.variant) + ", channels first" * ("dim=" in entry.variant)
    )


def sweep() -> dict[str, list[str]]:
    torch.manual_seed(0)
    outcomes = defaultdict(list)
    for kind in tqdm(list(norm_classes()), unit="class", disable=None):
        outcomes[outcome(kind)].append(kind.__name__)
    return dict(sorted(outcomes.items()))


def main() -> None:
    outcomes = sweep()
    rows = [[len(names), result, ", ".join(names[:3])] for result, names in outcomes.items()]
    print(f"transformers {transformers.__version__}\n{table(['Classes', 'Outcome', 'For example'], rows)}")
    raise SystemExit(any(result.startswith("WRONG") for result in outcomes))


if __name__ == "__main__":
    main()
