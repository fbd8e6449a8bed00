"""Pickles name a function or a class by its module, so the public ones report the module that users import them from.

Releases 0.1 and 0.2 reported the files that defined them. Those names stay importable, wherever the code now is.
"""

import sys
from importlib import import_module
from types import ModuleType

# Each module that an old pickle may name and that is gone, with the one that has its contents.
FORMER_MODULES = {"cutenorm.functional": "cutenorm"}


def publish(module: ModuleType) -> None:
    for name in module.__all__:
        value = getattr(module, name)
        if isinstance(value, ModuleType):
            publish(value)
        else:
            value.__module__ = module.__name__


def restore_former_modules() -> None:
    for former, present in FORMER_MODULES.items():
        sys.modules[former] = import_module(present)
