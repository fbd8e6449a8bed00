"""Plans a program on meta tensors, forward and backward, so that what would fail or be slow is refused now."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..cubins import sources
from ..cubins.resources import registers_and_spills
from ..formula.text import from_text, to_text
from ..planning.device import Recorder
from ..planning.execution import recording
from ..specs.target import Target
from ..specs.tiling import Variant
from ..torch_private import without_modes
from ..tracing.assembly import Program
from ..tracing.errors import FusionError
from ..tracing.programs import run_program
from .slow_plans import refuse_slow_plan


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class KernelFinder(Recorder):
    """Finds each kernel as a card would: in a bundle, in the cache, or from the compiler."""

    def pick(self, candidates: Sequence[Variant]) -> Variant:
        variant, cubin = sources.find(candidates)
        if variant == candidates[0] and (spilled := registers_and_spills(cubin.image)[1]):
            raise FusionError(f"its {variant.spec.kernel} kernel would spill {spilled} bytes of registers")
        return variant


def following_layout(program: Program) -> Program:
    """Gives a GroupNorm's results the layout of its input, as our lowering does whatever strides the graph shows."""
    formula = from_text(program.formula)
    if formula.windows or not formula.groups:
        return program
    first = [each.is_full_size for each in formula.operands].index(True)
    outputs = tuple(replace(output, like=first, order=None) for output in formula.outputs)
    return program._replace(formula=to_text(replace(formula, outputs=outputs)))


def dry_run(program: Program, layouts: Sequence[Layout], target: Target | None) -> list[Tensor]:
    """Returns the program's results as the graph will show them. `target` is None for the CPU."""
    with (
        without_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(same, same),
    ):
        tensors = [
            torch.empty_strided(
                each.shape, each.strides, dtype=each.dtype, device="meta", requires_grad=each.requires_grad
            )
            for each in layouts
        ]
        with recording(target or Target.named("sm_90")) as recorder:
            results = run_program(following_layout(program), tensors)
            if trained := [each for each in results if each.requires_grad]:
                torch.autograd.backward(trained, [torch.empty_like(each) for each in trained])
        for operation, strided in recorder.calls:
            refuse_slow_plan(operation, strided, recorder.target)
        for operation, strided in recorder.calls if target else ():
            operation.schedule(strided, KernelFinder(recorder.target))
        return run_program(program, tensors)


def same(tensor: Tensor) -> Tensor:
    """Returns its argument. As a hook for saved tensors, it hides the caller's hooks."""
    return tensor
