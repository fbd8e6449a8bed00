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
from ..fusion.assembly import Program
from ..fusion.fused import TENSOR, run_with_views
from ..fusion.tracing import quietly
from ..fusion.views import take_views
from ..integrations.patching import patch, unpatch
from ..integrations.probe import ANY_WIDTH, Shape, blank, guesses, tensor_counts
from ..integrations.stand_in import StandIn, unfit_program
from ..ops.evaluation import WHERE_IT_PAYS, evaluation

CUDA = torch.device("cuda", 0)


def model_on_meta(config: dict[str, Any]) -> nn.Module:
    """From transformers' own classes. Code that a model ships is never run."""
    import transformers

    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {transformers.__version__} has no model_type {config.get('model_type')!r}")
    with TemporaryDirectory() as folder:  # transformers reads plain UTF-8 alone
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    classes = [getattr(transformers, name) for name in settings.architectures or () if hasattr(transformers, name)]
    with torch.device("meta"), quietly():
        return nn.ModuleList([kind(settings) for kind in classes] or [transformers.AutoModel.from_config(settings)])


class FoundNorm:
    def __init__(self, name: str, module: nn.Module) -> None:
        self.name, self.module, self.stand_in = name, module, StandIn(type(module).forward)
        state, behaviour = self.stand_in.refresh(module)
        self.tensors = [read() for read in state.tensors]
        self.key = behaviour, *(each.shape for each in self.tensors)

    def traces(self, x: Shape, dtype: torch.dtype, weight_dtype: torch.dtype) -> list[tuple[Program, list[Any]]]:
        """With and without an optional second tensor. Each comes with the dtypes and shapes of its tensors."""
        own = [(tuple(each.shape), weight_dtype if each.is_floating_point() else each.dtype) for each in self.tensors]
        found = []
        for count in tensor_counts(self.stand_in.forward):
            tensors = [*[(x, dtype)] * count, *own]
            described = tuple(blank(*each, CUDA) for each in tensors)
            try:
                with quietly():
                    program = self.stand_in.traced(self.module, ((TENSOR,) * count, (), None, ()), described, "")
            except Exception:  # the module takes no such input
                continue
            found += [(program, tensors)] if program and not unfit_program(program) else []
        return found

    def usual_traces(self, x: Shape) -> list[tuple[Program, list[Any]]]:
        return self.traces(x, torch.bfloat16, torch.bfloat16)

    def input_shape(self) -> Shape | None:
        own = [tuple(each.shape) for each in self.tensors]
        shapes = (x for x, tensors in guesses(self.module, self.tensors) if tensors == own)
        return next(filter(self.usual_traces, shapes), None)

    def calls(self, x: Shape, dtypes: Sequence[torch.dtype], weights: Sequence[torch.dtype]) -> Iterator[partial[Any]]:
        for dtype, weight_dtype in product(dtypes, weights):
            for program, tensors in self.traces(x, dtype, weight_dtype):
                yield partial(run_program, program, *on_meta(tensors))


def on_meta(tensors: Sequence[tuple[Shape, torch.dtype]]) -> list[Tensor]:
    return [torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in tensors]


def run_program(program: Program, *tensors: Tensor) -> Any:
    return run_with_views(program, list(tensors))


def row_widths(program: Program, tensors: Sequence[tuple[Shape, torch.dtype]]) -> set[int]:
    given, operation = on_meta(tensors), evaluation(WHERE_IT_PAYS, program.formula, program.numbers)
    shapes = [take_views(given[index], views).shape for index, views in program.operands]
    return {full[-1] for full in operation.part_shapes(shapes)}


@dataclass
class Survey:
    widths: set[int] = field(default_factory=set)
    sized: list[tuple[FoundNorm, Shape]] = field(default_factory=list)  # each with the shape of an input
    any_width: list[FoundNorm] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on all that the model does not settle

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
        norm = FoundNorm(entry.name.partition(".")[2], model.get_submodule(entry.name))
        norms.setdefault(norm.key, norm)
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
