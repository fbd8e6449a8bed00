"""The compile pass without its rule for what is worth taking, which `perf.models --check-rule` times beside it."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

from torch.fx import Graph, GraphModule

from cutenorm.backend.backend_name import compile_backend


class OwnCacheKey:
    """A pass that changes nothing. It keeps Inductor from answering with the graph that the rule gave."""

    def __call__(self, graph: Graph) -> None:
        """Only the uuid matters."""

    def uuid(self) -> str:
        return "every norm"


def take_every_norm(module: GraphModule, inputs: Sequence[Any], mode: str | None = None) -> Any:
    with mock.patch("cutenorm.backend.regions.Neighbourhood.excess_traffic", lambda *_: 0):
        return compile_backend(module, inputs, mode, {"pre_grad_custom_pass": OwnCacheKey()})
