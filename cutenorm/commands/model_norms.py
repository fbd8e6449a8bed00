"""Builds a transformers model on the meta device, finds its norms, and traces them as `patch` would on a GPU."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from ..formula.text import from_text
from ..ops.evaluation import WHERE_IT_PAYS
from ..ops.operations import evaluation
from ..patching.patched_forward import unfit_program
from ..patching.probe import ANY_WIDTH, Guess, Shape, guesses, tensor_counts, trace_guess
from ..patching.selection import patch, unpatch
from ..tracing.assembly import Program
from ..tracing.programs import run_program
from ..tracing.tensor_meta import TensorMeta
from ..tracing.trace import quietly
from ..tracing.views import take_views

CUDA = torch.device("cuda", 0)


def model_on_meta(config: dict[str, Any]) -> nn.Module:
    """Builds a model on the meta device, from transformers' own classes. Code that a model ships is never run."""
    import transformers

    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {transformers.__version__} has no model_type {config.get('model_type')!r}")
    with TemporaryDirectory() as folder:  # transformers reads plain UTF-8 alone.
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    classes = [getattr(transformers, name) for name in settings.architectures or () if hasattr(transformers, name)]
    with torch.device("meta"), quietly():
        return nn.ModuleList([kind(settings) for kind in classes] or [transformers.AutoModel.from_config(settings)])


class FoundNorm:
    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module = name, module

    def traces(self, x: Shape, dtype: torch.dtype, weight_dtype: torch.dtype) -> list[tuple[Program, list[TensorMeta]]]:
        """Returns the programs with and without an optional second tensor, each with its tensors."""
        counts = tensor_counts(type(self.module).forward)
        attempts = [trace_guess(self.module, Guess(x), count, (dtype, weight_dtype), CUDA) for count in counts]
        found = [(each.outcome, each.metas) for each in attempts if isinstance(each.outcome, Program)]
        return [(program, metas) for program, metas in found if not unfit_program(program)]

    def usual_traces(self, x: Shape) -> list[tuple[Program, list[TensorMeta]]]:
        return self.traces(x, torch.bfloat16, torch.bfloat16)

    def input_shape(self) -> Shape | None:
        return next(filter(self.usual_traces, (each.x for each in guesses(self.module) if not each.parameters)), None)

    def calls(self, x: Shape, dtypes: Sequence[torch.dtype], weights: Sequence[torch.dtype]) -> Iterator[partial[Any]]:
        for dtype, weight_dtype in product(dtypes, weights):
            for program, tensors in self.traces(x, dtype, weight_dtype):
                yield partial(run_on, program, *on_meta(tensors))


def on_meta(tensors: Sequence[TensorMeta]) -> list[Tensor]:
    return [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in tensors]


def run_on(program: Program, *tensors: Tensor) -> Any:
    return run_program(program, tensors)


def row_widths(program: Program, tensors: Sequence[TensorMeta]) -> set[int]:
    given, operation = on_meta(tensors), evaluation(WHERE_IT_PAYS, program.formula, program.numbers)
    shapes = [take_views(given[index], views).shape for index, views in program.operands]
    return {full[-1] for full in operation.part_shapes(shapes)}


@dataclass
class Survey:
    widths: set[int] = field(default_factory=set)
    sized: list[tuple[FoundNorm, Shape]] = field(default_factory=list)  # Each comes with the shape of an input.
    any_width: list[FoundNorm] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # They name all that the model does not settle.

    def add(self, norm: FoundNorm) -> None:
        x, label = norm.input_shape(), f"{norm.name} ({type(norm.module).__name__})"
        if x is None or any(from_text(program.formula).groups for program, _ in norm.usual_traces(x)):
            self.notes.append(f"{label} has kernels that depend on its input's size. It is left out; use --record.")
        elif norm.usual_traces((2, 3, ANY_WIDTH)) and norm.usual_traces((2, 3, 2 * ANY_WIDTH)):
            self.any_width.append(norm)
            self.notes.append(f"{label} takes any width, and gets those above. Add another with --width.")
        else:
            self.sized.append((norm, x))
            self.widths.update(*(row_widths(*each) for each in norm.usual_traces(x)))

    def norms_at(self, widths: Sequence[int]) -> list[tuple[FoundNorm, Shape]]:
        return self.sized + [(norm, (2, 3, width)) for norm in self.any_width for width in widths]


def survey(model: nn.Module) -> Survey:
    found, report, norms = Survey(), patch(model), dict[Any, FoundNorm]()
    unpatch(model)
    for entry in report.replaced:
        module = model.get_submodule(entry.name)
        kind = type(module), entry.variant, module.extra_repr(), *(each.shape for each in module.parameters())
        norms.setdefault(kind, FoundNorm(entry.name.partition(".")[2], module))
    for norm in norms.values():
        found.add(norm)
    refused: dict[str, str] = {}
    for entry in report.skipped:
        module = model.get_submodule(entry.name)
        holds_a_norm = any(each.name.startswith(f"{entry.name}.") for each in report.replaced)
        if not holds_a_norm and not hasattr(module, "running_mean"):
            found.widths |= {len(each) for each in module.parameters(recurse=False) if each.dim() == 1}
            note = f"{entry.name.partition('.')[2]} ({entry.module_class}) is left out, as `patch` leaves it"
            refused.setdefault(entry.module_class, f"{note}: {entry.notes}.")
    found.notes += refused.values()
    return found
