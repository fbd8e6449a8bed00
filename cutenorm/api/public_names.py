"""Pickles name a function or a class by its module, so the public ones report the module that users import them from.

Releases 0.1 and 0.2 reported the files that defined them. Those names stay importable, wherever the code now is.
"""

import sys
from importlib import import_module
from types import ModuleType

# Each module that an old pickle may name and that is gone, with the ones that have its contents.
FORMER_MODULES = {
    "functional": [""],
    "named_functions": [""],
    "quantising": [""],
    "rope": [""],
    "channel_groups": [""],
    "ops.matrix_swap": [""],
    "runtime": [],
    "runtime.bundle": [""],
    "fusion": [],
    "fusion.errors": [""],
    "fusion.fused": [""],
    "integrations": [],
    "integrations.patching": ["", ".patching.subclassing"],
    "integrations.report": [".patching.report"],
    "integrations.backend": [".backend.backend_name"],  # An earlier install's entry point names it.
}


def publish(module: ModuleType) -> None:
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            publish(value)
        else:
            value.__module__ = module.__name__


def restore_former_modules() -> None:
    for former, homes in FORMER_MODULES.items():
        sys.modules[f"cutenorm.{former}"] = module = ModuleType(f"cutenorm.{former}")
        for home in homes:
            contents = vars(import_module(f"cutenorm{home}"))
            vars(module).update({name: value for name, value in contents.items() if not name.startswith("__")})
