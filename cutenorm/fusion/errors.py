"""What `fuse` raises, and its limits."""

MOST_OPS, MOST_NORMS, MOST_REDUCTIONS, MOST_OPERANDS, MOST_OUTPUTS = 64, 2, 4, 8, 4
MOST_WATCHED = 1024  # values that the function could read from closures, globals and attributes


class FusionError(RuntimeError):
    """A function cannot run as one kernel. The message names the op or the limit."""


class Unsupported(Exception):
    """Says what is wrong with the op that is being translated, to a caller that knows its name."""


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise FusionError(f"fuse takes at most {limit} {what}, and the function has more")
