"""What every kernel does first: it names its parameters, and waits for the kernel before it."""

from cutlass import Numeric, const_expr, cute

from ...specs.target import Target
from ...specs.tiling import Variant
from .coordinates import Arguments
from .values import Predicate, ptx


def named_arguments(variant: Variant, values: tuple[Numeric, ...]) -> Arguments:
    # The compiler may drop unused parameters, and the launcher packs all of them. This costs no instruction.
    ptx("// every parameter is used", read_only_args=list(values))
    return {name: value for (name, _), value in zip(variant.spec.parameters(), values, strict=True)}


@cute.jit
def follow_previous_kernel(target: Target, signal_early: Predicate = True) -> None:
    """Waits until the previous kernel's writes are visible, then lets the next kernel start loading."""
    if const_expr(target.dependent_launch):
        cute.arch.griddepcontrol_wait()
        if signal_early:
            cute.arch.griddepcontrol_launch_dependents()
