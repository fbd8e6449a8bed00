"""Which of a run's calls go into the record that CUTENORM_RECORD names."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path

from torch import Tensor

from ..formula.text import from_text
from ..specs.target import Target
from .device import Recorder
from .operation import Operation
from .plan import strided
from .records import Outline, RecordedCall, add_call

recorded_kinds: set[Hashable] = set()


def plan_on(recorder: Recorder, operation: Operation, tensors: Sequence[Tensor]) -> None:
    layouts = tuple(map(strided, tensors))
    operation.schedule(layouts, recorder)
    recorder.calls[operation, layouts] = None


def record_path() -> str | None:
    return os.environ.get("CUTENORM_RECORD")


def record_call(path: Path, operation: Operation, tensors: Sequence[Tensor]) -> None:
    """Adds a line if the call has a kernel that no earlier one had, or shows more of how its tensors broadcast."""
    call, recorder = RecordedCall(operation.text, tuple(map(Outline.of, tensors))), Recorder(Target.named("sm_90"))
    blanks = [each.on_meta() for each in call.tensors]
    plan_on(recorder, operation, (*blanks[: len(operation.input_names)], *operation.outputs_for(blanks)))
    # Two image sizes that share GroupNorm's kernels on one architecture need not on another.
    image = tensors[0].shape[1:] if operation.text and from_text(operation.text).groups else None
    kind = path, *recorder.fastest, image, *(tuple(size == 1 for size in each.shape) for each in tensors)
    if kind not in recorded_kinds:
        add_call(path, call)
        recorded_kinds.add(kind)
