"""What the compile pass did with each norm of a model."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.fx import Node

from ..tables import table

log = logging.getLogger("cutenorm")
NO_MODULE = "(the model)"
NOT_NAMES = ("_modules", "_orig_mod", "__dict__")  # Dynamo passes through these on the way to a submodule.


class Stop(NamedTuple):
    op: str
    reason: str


@dataclass(frozen=True)
class Outcome:
    name: str  # This is the innermost module that computes the norm, named as in `named_modules()`.
    ops: tuple[str, ...]  # Its kernel computes these. There are none if the norm is left to Inductor.
    stopped_by: str  # The kernel stops at this op, or this op keeps the norm out.
    reason: str

    @property
    def cells(self) -> tuple[str, str, str, str]:
        return self.name, ", ".join(self.ops) or "left to Inductor", self.stopped_by, self.reason


@dataclass
class Explanation:
    """The report that `explain` returns. It prints as a table, with a row for each norm."""

    entries: list[Outcome] = field(default_factory=list)

    @property
    def fused(self) -> list[Outcome]:
        return [entry for entry in self.entries if entry.ops]

    @property
    def left(self) -> list[Outcome]:
        return [entry for entry in self.entries if not entry.ops]

    def __repr__(self) -> str:
        rows = table(["Norm", "One kernel computes", "Stopped by", "Why"], [each.cells for each in self.entries])
        return f"{rows}\n{len(self.fused)} fused, {len(self.left)} left to Inductor"


def log_entries(entries: Iterable[Outcome]) -> None:
    for entry in entries:
        log.info("The norm in %s: %s. Stopped by %s: %s.", *entry.cells)


def module_name(node: Node) -> str:
    """Turns Dynamo's source of the node's module, such as `L['self'].layers[0].norm`, into `layers.0.norm`."""
    source, _ = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
    path = re.sub(r"^(?:getattr\()*[LG]\[[^]]*\]", "", source)
    return ".".join(word for word in re.findall(r"\w+", path) if word not in NOT_NAMES) or NO_MODULE
