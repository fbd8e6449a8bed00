"""The arguments of a call that are not tensors. They are named tuples because each call hashes one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..runtime.layout import dtype_name
from ..spec import Formula


class Options(NamedTuple):
    """All but the last two fields are the arguments of torch.ops.cutenorm._norm_forward, in order."""

    center: bool
    eps: float
    weight_offset: float = 0.0
    round_to: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    residual_dtype: torch.dtype | None = None
    gate_activation: str = "silu"
    gate_first: bool = False
    order: tuple[int, ...] | None = None  # y's axes as they lie in memory, outermost first; None follows x
    statistics: bool = False
    scaling: str | None = None  # where out_dtype is an 8-bit one: "number", "tensor", "token" or "block"
    scale_number: float = 1.0  # the static scale, or the smallest peak from which a dynamic one is made
    round_sum: bool = True
    dependent_launch: bool | None = None  # None leaves it to the plan

    @staticmethod
    def from_op(arguments: Sequence[Any]) -> "Options":
        """The dispatcher hands over a list where a tuple went in, and a list cannot be hashed."""
        options = Options(*arguments)
        return options if options.order is None else options._replace(order=tuple(options.order))


OP_OPTIONS = Options._fields.index("round_sum")


class GradientOptions(NamedTuple):
    """The arguments of torch.ops.cutenorm._norm_backward. A gradient whose dtype is None is not computed."""

    bias_axes: int  # bit i is set if the bias spans the axis i + 1 places before the normalised one
    weight_offset: float
    round_to: torch.dtype | None
    gate_activation: str
    gate_first: bool
    dx: torch.dtype | None
    dresidual: torch.dtype | None
    dweight: torch.dtype | None
    dbias: torch.dtype | None
    dgate: torch.dtype | None


def formula_of(options: Options | GradientOptions, center: bool, gated: bool) -> Formula:
    return Formula(
        center=bool(center),
        offset_weight=options.weight_offset != 0,
        round_to=None if options.round_to in (None, torch.float32) else dtype_name(options.round_to),
        gate_activation=options.gate_activation if gated else None,
        gate_first=gated and bool(options.gate_first),
    )
