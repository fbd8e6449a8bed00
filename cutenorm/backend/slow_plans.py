"""Finds the launches that would be right, but slower than Inductor's kernels."""

import math
from collections.abc import Iterator, Sequence

from ..planning.axes import Strided
from ..planning.device import Recorder
from ..planning.launches import Launch
from ..planning.operation import Operation
from ..specs.rows import Access, NormSpec, Role
from ..specs.target import Target
from ..specs.tiling import PairSpec
from ..tracing.errors import FusionError
from ..tuning.forward import FEW_ELEMENTS
from ..tuning.groups import SMS

FEWEST_SUMMED_ROWS = 4  # With fewer, the partial sums take about as many bytes as the rows.


def row_specs(launch: Launch) -> list[NormSpec]:
    """Returns the specs of its row kernels. One that fills a pad's thin border does not count."""
    spec = launch.variant.spec
    specs = [each.spec for each in spec.parts] if isinstance(spec, PairSpec) else [spec]
    return [each for each in specs if isinstance(each, NormSpec) and len(each.formula.nodes) > 1]


def faults_of(launch: Launch) -> Iterator[str]:
    for spec in row_specs(launch):
        # LayerNorm at width 20 took 9.0 times a copy, and Inductor's 1.2.
        if any(each.role is Role.FULL_SIZE and each.access is Access.STRIDED for each in spec.operands):
            yield f"its {spec.kernel} kernel would move an element at a time"
        if spec.having(Role.SUM, written=True) and launch.values.get("rows", math.inf) < FEWEST_SUMMED_ROWS:
            yield "its backward kernel would store a partial sum for every few rows"
    # The backward of 16 x 1,000,000 took 15.4 times a copy, and Inductor's 5.4.
    is_reread = launch.variant.tiling and launch.variant.tiling.column_tiles > 1
    if is_reread and (launch.variant.spec.kernel == "backward" or launch.grid[0] < SMS):
        yield "its rows are too long for a cluster of blocks, and Inductor shares each among more"


def refuse_slow_plan(operation: Operation, tensors: Sequence[Strided], target: Target) -> None:
    """Small tensors pass, since only a launch's latency counts for them."""
    if max(math.prod(each.shape) for each in tensors) > FEW_ELEMENTS:
        for launch in operation.schedule(tensors, Recorder(target)).launches:
            if fault := next(faults_of(launch), None):
                raise FusionError(fault)
