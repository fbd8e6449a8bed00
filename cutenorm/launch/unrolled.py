"""Writes the functions that run at every call. They have no loops, which halves the Python in a launch.

Their source holds only counts and indices: nothing that came from a formula's text.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch  # noqa: F401  (the source names it)
from torch import Tensor

from ..specs.rows import VECTOR_BYTES
from ..torch_private import current_device, current_stream, empty_strided_cuda  # noqa: F401  (the source names them)
from .driver import Launcher, SelectiveLauncher

# (the plan's sizes, the call's tensors) -> the outputs. Or None, with nothing done, if an address is null or is not
# aligned as the plan's were.
Run = Callable[[Any, Sequence[Tensor]], Sequence[Tensor] | None]

SOURCE = """
def make({launchers}):
    def run(sizes, tensors):
        {given} = tensors
        {read_addresses}
        if {bad_addresses}:
            return None
        if current_device() != {device}:
            with torch.cuda.device({device}):
                return run(sizes, tensors)
        ({recipes}), ({settings}), guards = sizes
        for guard in guards:
            guard.check(tensors)
        {allocate}
        stream = current_stream({device})
        {launch}
        return {outputs}
    return run
"""


def listed(prefix: str, indices: Sequence[int]) -> str:
    return "".join(f"{prefix}{index}, " for index in indices)


def addresses(step: int, indices: Any, has_offsets: Any) -> str:
    if not has_offsets:
        return listed("a", indices)
    return "".join(f"a{index} + offsets{step}[{position}], " for position, index in enumerate(indices))


def unrolled_run(
    device: int,
    misalignments: Sequence[int],
    allocations: int,
    outputs: Sequence[int],
    launches: Sequence[tuple[Launcher | SelectiveLauncher, Sequence[int], bool]],
) -> Run:
    """Writes the function that allocates a plan's outputs and launches its kernels.

    Tensors are counted through the given ones and then the allocated ones. A launch comes with those it takes, and
    with whether it has offsets into them. Those follow the launches' settings.
    """
    given = range(len(misalignments))
    made, steps = range(len(given), len(given) + allocations), range(len(launches))
    source = SOURCE.format(
        launchers=listed("launch", steps) + listed("default", steps),
        given=listed("t", given),
        read_addresses="; ".join(f"a{index} = t{index}.data_ptr()" for index in given),
        bad_addresses=" or ".join(f"not a{i} or a{i} % {VECTOR_BYTES} != {misalignments[i]}" for i in given),
        device=device,
        recipes=listed("recipe", made),
        settings=listed("setting", steps) + listed("offsets", [step for step in steps if launches[step][2]]),
        allocate="; ".join(f"t{i} = empty_strided_cuda(*recipe{i}); a{i} = t{i}.data_ptr()" for i in made),
        launch="; ".join(
            f"(launch{step} if stream else default{step})(({addresses(step, *taken)}), setting{step}, stream)"
            for step, (_, *taken) in enumerate(launches)
        ),
        outputs=listed("t", outputs),
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, "<cutenorm run>", "exec"), globals(), namespace)
    return namespace["make"](
        *(each.launch for each, *_ in launches), *(each.uncaptured.launch for each, *_ in launches)
    )


@cache
def present_picker(present: tuple[bool, ...]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Writes a function that returns those of a call's arguments that `present` marks, or nothing if one of the others
    is not None.
    """
    if all(present):
        return tuple
    picked = "".join(f"given[{index}], " for index, flag in enumerate(present) if flag)
    absent = "".join(f"given[{index}] is None and " for index, flag in enumerate(present) if not flag)
    return eval(f"lambda given: ({picked}) if {absent}True else ()")
