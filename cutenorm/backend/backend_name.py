"""Makes torch.compile(backend="cutenorm") work from a checkout, where there is no entry point to find."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from ..torch_private import DYNAMO_REGISTRY as REGISTRY


def compile_backend(
    module: Any, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    return import_module(".inductor_pass", __package__).compile_graph(module, inputs, mode, options)


def register(registry: Any) -> None:
    if not metadata.entry_points(group="torch_dynamo_backends", name="cutenorm"):
        registry.register_backend(compile_backend, "cutenorm")


def run_and_register(run: Callable[[Any], None], registry: Any) -> None:
    run(registry)
    register(registry)


class RegistryWatcher:
    """Registers the backend's name once something else imports Dynamo, because that import takes over a second."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == REGISTRY else None
        if spec:
            spec.loader.exec_module = partial(run_and_register, spec.loader.exec_module)
        return spec


def register_backend_name() -> None:
    if REGISTRY in sys.modules:
        register(sys.modules[REGISTRY])
    else:
        sys.meta_path.insert(0, RegistryWatcher())
