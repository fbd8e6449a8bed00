"""`enable`, `disable` and `explain`. Importing this module does not import Dynamo or Inductor, which take seconds."""

from functools import partial
from importlib import import_module
from types import TracebackType
from typing import Any

import torch

from ..torch_private import frame_locals, uncompiled
from .report import NO_MODULE, Explanation, log_entries, module_name


def inductor_pass() -> Any:
    return import_module(".inductor_pass", __package__)


class Enabled:
    """What `enable` returns. At the end of a `with` block it restores the state from before that call."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier

    def __enter__(self) -> None:
        """`enable` has done the work already."""

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        inductor_pass().switch(self.earlier)


def enable(*, rewrite_gemms: bool = False) -> Enabled:
    """Makes every later compile with Inductor, in any thread, fuse the norms of CUDA tensors with their neighbours.

    It can also be used as a context manager. What is compiled already stays as it is, until `torch.compiler.reset()`.
    With `rewrite_gemms`, inference also reshapes the product before a norm, which may change that product's last bit.
    """
    if not isinstance(rewrite_gemms, bool):
        raise TypeError(f"rewrite_gemms must be True or False, not {rewrite_gemms!r}")
    module = inductor_pass()
    return Enabled(module.switch(module.PassOptions(module.ENABLED_DEVICES, rewrite_gemms)))


def disable() -> None:
    """Undoes `enable` for later compiles."""
    inductor_pass().switch(None)


def explain(model: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Runs `model` once, and reports what the compile pass does with each of its norms. The report prints as a table.

    Like torch's own `explain`, it resets Dynamo before and after, so compiled code compiles again at its next call.
    """
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
    model, explanation = uncompiled(model), Explanation()
    owner = getattr(model, "__self__", model)
    modules = owner.named_modules() if isinstance(owner, torch.nn.Module) else ()
    names = {str(id(module)): name.replace("_orig_mod.", "") or NO_MODULE for name, module in modules}

    def name_for(frame_owner: object, node: torch.fx.Node) -> str:
        """Returns the name of a node's module within the whole model.

        After a graph break, the sources in a graph start at some module inside the model.
        """
        key = next(reversed(node.meta.get("nn_module_stack", {})), str(id(frame_owner)))
        return names.get(key.partition("@")[0]) or module_name(node)

    def analyse(graph: torch.fx.GraphModule, _: Any) -> Any:
        fusing = import_module(".fusing", __package__)
        entries = fusing.fuse_module(graph, fusing.ALL_DEVICES, partial(name_for, frame_locals().get("self")))
        log_entries(entries)
        explanation.entries += entries
        return graph

    torch.compiler.reset()
    try:
        torch.compile(model, backend=analyse, dynamic=False)(*args, **kwargs)
    finally:
        torch.compiler.reset()
    return explanation
