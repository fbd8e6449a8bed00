"""The kernels that a bundle gets: recorded, listed and found calls are made on meta tensors, and planned."""

import itertools
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..cubins.bundle import BundleError
from ..formula.text import from_text
from ..ops import transpose
from ..ops.evaluation import WHERE_IT_PAYS
from ..ops.operations import evaluation
from ..planning.device import Recorder
from ..planning.execution import Unplanned, recording
from ..planning.operation import Operation
from ..planning.records import RECORD_AGAIN, bad_record, calls_in
from ..specs.target import Target
from ..specs.tiling import Variant
from .call_families import FAMILIES, FP32, USUAL_FAMILIES, Example
from .model_norms import Survey
from .row_counts import plan_every_row_count

# Per-head norms are this narrow, and read their rows from a slice of the QKV projection.
WIDEST_HEAD = 256
WITHOUT_GRADIENTS = ("flashinfer", "quant")


def distinct(*names: Any) -> list[torch.dtype]:
    return list(dict.fromkeys(getattr(torch, name) if isinstance(name, str) else name for name in names))


def examples(width: int, dtype: torch.dtype, arguments: Namespace) -> Iterator[Example]:
    def new(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    weights = [new(width, dtype=each) for each in distinct(dtype, FP32, *arguments.weight_dtype)]
    heads = [new(3, 3, width)[:, :2]] if width <= WIDEST_HEAD else []
    for x in [new(3, width), *heads]:
        residuals = [new(*x.shape, dtype=each) for each in distinct(dtype, *arguments.residual_dtype)]
        yield Example(x, weights, residuals, distinct(*arguments.quant_dtype or ["float8_e4m3fn"]))


def run_backward_passes(call: partial[Any]) -> None:
    """Runs a call's backward with any of its tensors frozen, and with a loss on any of its outputs."""
    values, split = [*call.args, *call.keywords.values()], len(call.args)
    floats = [at for at, each in enumerate(values) if isinstance(each, Tensor) and each.is_floating_point()]
    for trained in subsets(floats):
        given = [each.detach().requires_grad_() if at in trained else each for at, each in enumerate(values)]
        outputs = call.func(*given[:split], **dict(zip(call.keywords, given[split:], strict=True)))
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        for used in subsets([each for each in outputs if each is not None and each.requires_grad]):
            torch.autograd.backward(used, [*map(torch.empty_like, used)], retain_graph=True)


def subsets(items: Sequence[Any]) -> list[tuple[Any, ...]]:
    return [each for size in range(len(items)) for each in itertools.combinations(items, size + 1)]


def make_listed_calls(widths: Sequence[int], dtypes: Sequence[str], model: Survey, arguments: Namespace) -> None:
    calls = [
        (call, family not in WITHOUT_GRADIENTS)
        for width, dtype, family in itertools.product(widths, dtypes, arguments.calls or USUAL_FAMILIES)
        for example in examples(width, getattr(torch, dtype), arguments)
        for call in FAMILIES[family](example)
    ]
    for (norm, shape), dtype in itertools.product(model.norms_at(widths), dtypes):
        inputs, weights = distinct(dtype, *arguments.residual_dtype), distinct(dtype, FP32, *arguments.weight_dtype)
        calls += [(call, True) for call in norm.calls(shape, inputs, weights)]
    for call, has_gradients in calls:
        call()
        if arguments.training and has_gradients:
            run_backward_passes(call)


def make_recorded_calls(path: Path) -> None:
    if not (calls := calls_in(path)):
        raise BundleError(f"{path} records no call. {RECORD_AGAIN}.")
    for (formula, tensors), place in calls.items():
        try:
            operation: Operation = transpose.OPERATION
            if formula is not None:
                operation = evaluation(WHERE_IT_PAYS, formula, (0.0,) * len(from_text(formula).numbers))
            Unplanned(operation).run(None, [each.on_meta() for each in tensors])
        except (ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
            raise bad_record(place, error) from error


def variants_for(
    target: Target, widths: Sequence[int], dtypes: Sequence[str], arguments: Namespace, model: Survey | None = None
) -> list[Variant]:
    """Makes the calls on meta tensors. Each gives its fastest variants, and a general one for all other layouts."""
    with recording(target) as seen:
        for path in arguments.record:
            make_recorded_calls(path.expanduser())
        make_listed_calls(widths, dtypes, model or Survey(), arguments)
    recorder = Recorder(target)
    for operation, tensors in seen.calls:
        plan_every_row_count(operation, tensors, recorder)
    return list(recorder.fastest | recorder.general)
