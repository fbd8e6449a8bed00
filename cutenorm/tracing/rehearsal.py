"""Runs a function that cannot be followed, while it checks that a kernel could have computed its ops.

A function whose Python hides something still gives the right result this way, with each of its effects once. One
with an op that no kernel has raises FusionError, just before that op would run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..torch_private import tree_flatten, tree_map_only, without_modes
from .cache import describe_real
from .errors import FusionError, Unfollowed
from .questions import name_of
from .trace import Trace, marked_as_tracing


class Rehearsal(TorchFunctionMode):
    """Makes each of torch's calls twice: on blanks, and then on the real tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.trace, self.is_checking, self.had_gradients = Trace("none"), True, torch.is_grad_enabled()
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}  # each real tensor and its blank

    def blank_of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.pairs:
            with without_modes():
                meta = describe_real("none", [tensor])
            self.pairs[id(tensor)] = tensor, self.trace.blank(f"tensor {len(self.trace.names)}", meta)
        return self.pairs[id(tensor)][1]

    def on_blanks(self, func: Any, args: Any, kwargs: Any) -> Any:
        blank_args, blank_kwargs = tree_map_only(Tensor, self.blank_of, (args, kwargs))
        has_gradients = torch.is_grad_enabled() or not self.had_gradients
        with self.trace.on_blanks(), torch.set_grad_enabled(has_gradients), self.trace.recogniser, self.trace.questions:
            return func(*blank_args, **blank_kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, blanks, failure = kwargs or {}, None, None
        try:
            blanks = self.on_blanks(func, args, kwargs) if self.is_checking else None
        except Unfollowed:
            self.is_checking = False
        except FusionError:
            raise
        except Exception as error:  # If the input is bad, the real call raises the error that the caller should see.
            failure = error
        result = func(*args, **kwargs)
        if failure:
            raise FusionError(f"fuse cannot take {name_of(func)}: {failure}") from failure
        for real, blank in zip(tree_flatten(result)[0], tree_flatten(blanks)[0], strict=False):
            if isinstance(real, Tensor) and isinstance(blank, Tensor):
                self.pairs[id(real)] = real, blank
        return result


def rehearse(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    with marked_as_tracing(), Rehearsal() as rehearsal:
        result = function(*arguments, **keywords)
    try:
        if rehearsal.is_checking:
            rehearsal.trace.program(tree_map_only(Tensor, rehearsal.blank_of, result))
    except Unfollowed:
        pass
    return result
