"""Why a function cannot run as one kernel, and the limits on one that can."""

MOST_OPS, MOST_OPERANDS, MOST_OUTPUTS, MOST_PARTS = 160, 16, 6, 4
MOST_NORMS, MOST_REDUCTIONS = 3, 6  # These hold for each shape of rows.
MOST_UNROLLED = 8  # An axis of up to this size is short.
MOST_READS = 1024  # This counts reads from closures, globals and attributes.


class FusionError(RuntimeError):
    """A function cannot run as one kernel. The message names the op or the limit."""


class UnknownOp(FusionError):
    """The function calls an op that no kernel computes, whatever its tensors are."""


class FusionValueError(FusionError, ValueError):
    """The kernels refuse a call's tensors. It keeps the type that the plain functions raise for them."""


class FusionTypeError(FusionError, TypeError):
    """The kernels refuse a call's dtypes. It keeps the type that the plain functions raise for them."""


class Unfollowed(Exception):
    """The code does or reads something that a trace would miss, so only running it gives the right result."""


class NeedsSizes(Exception):
    """The code depends on the size of an axis that was traced as ANY_SIZE."""


class Unsupported(Exception):
    """Says what is wrong with the op that is being translated, to a caller that knows the op's name."""


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise FusionError(f"fuse takes at most {limit} {what}, and the function has more")
