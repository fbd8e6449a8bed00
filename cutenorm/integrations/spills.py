"""Whether a formula's kernels fit in their registers, found by compiling them."""

from collections.abc import Sequence

import torch

from ..fusion.assembly import Program
from ..fusion.fused import describe_given
from ..fusion.views import take_views
from ..ops.calls import call
from ..ops.dropout import draw_keys
from ..runtime import sources
from ..runtime.execution import recording
from ..runtime.resources import registers_and_spills
from ..spec import Target

Layout = tuple[list[int], list[int], torch.dtype, bool]  # shape, strides, dtype, and whether it needs a gradient


def spilled_bytes(program: Program, layouts: Sequence[Layout], target: Target) -> int:
    """The most of any kernel, forward or backward."""
    tensors = [
        torch.empty_strided(shape, strides, dtype=dtype, device="meta", requires_grad=trained)
        for shape, strides, dtype, trained in layouts
    ]
    operands = [take_views(tensors[index], views) for index, views in program.operands]
    operands += [key for index in program.masks for key in draw_keys(operands[index])]
    with recording(target) as recorder:
        outputs = call(describe_given, (program.formula, program.numbers), operands)
        if trained := [each for each in outputs if each.requires_grad]:
            torch.autograd.backward(trained, [torch.empty_like(each) for each in trained])
    return max(registers_and_spills(sources.compiled(variant).image)[1] for variant in recorder.fastest)
