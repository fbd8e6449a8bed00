"""Checks and times the norms. `compile` builds a bundle of cubins, and `info` shows what is installed and cached."""

import argparse
import sys
from functools import partial
from pathlib import Path

from . import __version__
from .commands import info, precompile, self_test
from .commands.call_families import FAMILIES, USUAL_FAMILIES
from .cubins.bundle import BundleError
from .formula.dtypes import KERNEL_FLOATS, QUANT_MAX
from .specs.target import SHARED_MEMORY_KIB

SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}


def dtype_name(text: str) -> str:
    return SHORT_NAMES.get(text.lower(), text.lower().removeprefix("torch."))


def arch_name(text: str) -> str:
    return "sm_" + text.lower().removeprefix("sm").lstrip("_").removesuffix("a").replace(".", "")


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser("python -m cutenorm", description=__doc__)
    main.add_argument("--version", action="version", version=f"cutenorm {__version__}")
    main.set_defaults(run=self_test.run)
    commands = main.add_subparsers(title="commands")
    show = commands.add_parser("info", help="print the card, the versions, the cache and the bundle")
    show.set_defaults(run=info.run)
    build = commands.add_parser("compile", help="build a bundle; needs no GPU", description=precompile.__doc__)
    build.set_defaults(run=precompile.run)
    several = partial(build.add_argument, nargs="+", action="extend", default=[])
    architectures = [f"sm_{capability}" for capability in SHARED_MEMORY_KIB]
    several("--record", type=Path, help="files that runs wrote, with CUTENORM_RECORD set to their paths")
    build.add_argument("--config", type=Path, help="a Hugging Face config.json or its folder, for the model's norms")
    several("--width", type=int, help="widths of the normalised axis")
    several("--dtype", type=dtype_name, choices=KERNEL_FLOATS, help="of x (default: the config's, or bfloat16)")
    several("--weight-dtype", type=dtype_name, choices=KERNEL_FLOATS, help="more weight dtypes, beside x's and float32")
    several("--residual-dtype", type=dtype_name, choices=KERNEL_FLOATS, help="more residual dtypes, beside x's")
    several("--quant-dtype", type=dtype_name, choices=list(QUANT_MAX), help="(default: float8_e4m3fn)")
    several("--arch", type=arch_name, choices=architectures, help="(default: sm_90)")
    several("--calls", choices=list(FAMILIES), help=f"(default: {' '.join(USUAL_FAMILIES)})")
    build.add_argument("--training", action="store_true", help="add the backward pass, and its forward")
    build.add_argument("--output", type=Path, default=Path("kernels.zip"), help="(default: kernels.zip)")
    return main


def main() -> None:
    arguments = parser().parse_args()
    try:
        arguments.run(arguments)
    except (BundleError, ModuleNotFoundError, OSError, ValueError) as error:
        sys.exit(f"cutenorm: {error}")


if __name__ == "__main__":
    main()
