"""Builds a bundle that serves some calls at any row count.

--record takes the calls that a run made, whatever their formulas. --config takes a model's norms, as `patch` runs them.
For the widths of --config and --width, it also takes the families in --calls: plain (both norms, with and without
weight, bias and residual; the torch.nn drop-ins), llama and gemma (their rounding and their weight offset), flashinfer
(its nine plain norms), quant (static, token and block scales), gated, adaln, transpose.
"""

import shlex
import sys
from argparse import Namespace
from typing import Any

from ..cubins import sources
from ..cubins.bundle import Bundle, write_bundle
from ..specs.rows import MAX_WIDTH
from ..specs.target import Target
from .bundle_contents import variants_for
from .model_config import read_config
from .model_norms import Survey, model_on_meta, survey
from .parallel import on_all_cores


def surveyed(settings: dict[str, Any]) -> Survey:
    try:
        model = model_on_meta(settings)
    except Exception as error:  # transformers is missing, or raises what it likes.
        cause = " ".join(str(error).split())
        advice = "The widths come from the config's usual keys, and a norm may have another. Use --width or --record."
        return Survey(notes=[f"The model could not be built ({cause}). {advice}"])
    return survey(model)


def run(arguments: Namespace) -> None:
    output, architectures = arguments.output.expanduser(), list(dict.fromkeys(arguments.arch or ["sm_90"]))
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"--output must name a file in a folder that exists, not {output}")
    if any(output.resolve() == path.expanduser().resolve() for path in arguments.record):
        raise ValueError(f"--output would overwrite the record {output}")
    settings, named, dtypes = read_config(arguments.config) if arguments.config else ({}, [], [])
    model = surveyed(settings) if arguments.config else Survey()
    widths, dtypes = sorted({*named, *model.widths, *arguments.width}), arguments.dtype or dtypes or ["bfloat16"]
    if not all(1 <= width <= MAX_WIDTH for width in widths):
        raise ValueError(f"--width takes numbers from 1 to {MAX_WIDTH}")
    if arguments.config and not widths:
        raise ValueError(" ".join([f"{arguments.config} names no width; pass --width.", *model.notes]))
    if not widths and (not arguments.record or arguments.calls or arguments.dtype or arguments.training):
        raise ValueError("compile needs --record, --config or --width; --calls, --dtype and --training need a width")
    if widths:
        print(f"Widths {', '.join(map(str, widths))}; {', '.join(dtypes)}; {', '.join(architectures)}", flush=True)
    for note in model.notes:
        print(f"cutenorm: {note}", file=sys.stderr)
    targets = map(Target.named, architectures)
    variants = [each for target in targets for each in variants_for(target, widths, dtypes, arguments, model)]
    cubins = on_all_cores(sources.compiled, variants)
    write_bundle(output, cubins, shlex.join(["python", "-m", "cutenorm", *sys.argv[1:]]))
    print(f"Wrote {len(cubins)} kernels to {output}. Set CUTENORM_BUNDLE to its path.")
    print(f"It needs a driver for CUDA {Bundle(output).cuda_major} or newer.")
