"""The forward operation: its checks and outputs, and how they are computed on each device."""

from dataclasses import replace

import torch
from torch import Tensor

from ..runtime.device import Device
from ..runtime.launches import Schedule, forward_schedule
from ..runtime.plan import Operation, Tensors
from ..spec import QUANT_BLOCK
from . import formulas
from .checks import FLOATS, QUANTISED, check_choice, check_number, check_rows, check_shape, float_dtypes
from .options import Options, formula_of

READ = ("x", "residual", "weight", "bias", "gate")
# Tensors that the caller supplies for outputs, under the names of the drop-ins' arguments.
DESTINATIONS = {"out": "y", "normed_out": "y", "residual_out": "sum", "block_scale": "scale"}


def check(options: Options, given: Tensors) -> None:
    x = given["x"]
    check_rows(given, ("residual", "gate", "normed_out"))
    check_number("eps", options.eps, least=0)
    check_number("weight_offset", options.weight_offset)
    if options.weight_offset != 0 and "weight" not in given:
        raise ValueError("weight_offset is added to the weight, but weight is None")
    check_choice("round_to", options.round_to, (None, *float_dtypes(x)))
    check_choice("residual_dtype", options.residual_dtype, (None, *float_dtypes(x)))
    check_choice("gate_activation", options.gate_activation, ("silu", "sigmoid"))
    if "out" in given:
        check_shape("out", given["out"], x)
        check_choice("out's dtype", given["out"].dtype, QUANTISED if options.scaling else float_dtypes(x))
    elif options.scaling:
        check_choice("dtype", options.out_dtype, QUANTISED)
    else:
        check_choice("out_dtype", options.out_dtype, (None, *float_dtypes(x)))
    if options.scaling:
        check_scale(options, given)


def check_scale(options: Options, given: Tensors) -> None:
    x = given["x"]
    check_number("scale", options.scale_number, least=torch.finfo(torch.float32).tiny)
    if "scale" in given and (given["scale"].numel() != 1 or given["scale"].dtype != torch.float32):
        raise ValueError(f"scale must hold one float32, not {tuple(given['scale'].shape)} of {given['scale'].dtype}")
    if "block_scale" in given:
        check_choice("block_scale's dtype", given["block_scale"].dtype, [torch.float32])
    if options.scaling == "block" and x.shape[-1] % QUANT_BLOCK:
        raise ValueError(f"scale='block' needs a width that is a multiple of {QUANT_BLOCK}, but x's is {x.shape[-1]}")


def new_scales(options: Options, x: Tensor) -> Tensor:
    if options.scaling == "block":
        return x.new_empty((x.shape[-1] // QUANT_BLOCK, *x.shape[:-1]), dtype=torch.float32).movedim(0, -1)
    return x.new_empty((*x.shape[:-1], 1) if options.scaling == "token" else (), dtype=torch.float32)


def statistics_dtype(given: Tensors) -> torch.dtype:
    return torch.float32 if all(given[name].dtype in FLOATS for name in READ if name in given) else torch.float64


def allocate(options: Options, given: Tensors) -> Tensors:
    check(options, given)
    x, made = given["x"], {}
    if options.order:
        made["y"] = torch.empty_permuted(x.shape, options.order, dtype=options.out_dtype or x.dtype, device=x.device)
    elif "out" not in given:
        made["y"] = torch.empty_like(x, dtype=options.out_dtype)
    if "residual" in given and "residual_out" not in given:
        made["sum"] = torch.empty_like(
            x, dtype=options.residual_dtype or torch.promote_types(x.dtype, given["residual"].dtype)
        )
    if options.statistics:
        for name in ("mean", "rstd") if options.center else ("rstd",):
            made[name] = x.new_empty((*x.shape[:-1], 1), dtype=statistics_dtype(given))
    if options.scaling in ("number", "token", "block") and "out" not in given:
        made["scales"] = new_scales(options, x)
    return made


def operand_names(options: Options, given: Tensors, made: Tensors) -> dict[str, str]:
    """For each tensor that the kernel writes, its name in the call."""
    names = {("scale" if name == "scales" else name): name for name in made}
    names |= {operand: name for name, operand in DESTINATIONS.items() if name in given and name != "normed_out"}
    if options.scaling:
        names["q"] = names.pop("y")
    if "normed_out" in given:
        names["y"] = "normed_out"
    return dict(sorted(names.items()))


def compute_on_cpu(options: Options, given: Tensors, made: Tensors) -> None:
    tensors = {**given, **made}
    written = {operand: tensors[name] for operand, name in operand_names(options, given, made).items()}
    sum_dtype = written["sum"].dtype if "sum" in written else None
    results = formulas.forward(options, {name: given[name] for name in READ if name in given}, sum_dtype)
    if options.scaling:
        y = formulas.rounded(results["y"], written["y"].dtype) if "y" in written else results["y"]
        results |= formulas.quantised(y, written["q"].dtype, options, given.get("scale"))
    for name, tensor in written.items():
        tensor.copy_(results[name].view(tensor.shape))


def schedule(options: Options, given: Tensors, made: Tensors, device: Device) -> Schedule:
    tensors, names = {**given, **made}, operand_names(options, given, made)
    formula = replace(
        formula_of(options, options.center, "gate" in given), round_sum=options.round_sum, scaling=options.scaling
    )
    numbers = {"eps": options.eps, "weight_offset": options.weight_offset, "scale_number": options.scale_number}
    read = {name: given[name] for name in (*READ, "scale") if name in given}
    planned = forward_schedule(
        read, {operand: tensors[name] for operand, name in names.items()}, formula, numbers, device
    )
    launches = [
        replace(launch, tensors=[names.get(name, name) for name in launch.tensors]) for launch in planned.launches
    ]
    dependent = planned.dependent_launch if options.dependent_launch is None else options.dependent_launch
    return Schedule(launches, dependent_launch=dependent)


FORWARD = Operation(
    inputs=(*READ, "scale", *DESTINATIONS),
    outputs=("y", "sum", "mean", "rstd", "scales"),
    allocate=allocate,
    compute_on_cpu=compute_on_cpu,
    schedule=schedule,
    empty_value=lambda options: options.scale_number if options.scaling == "number" else 0.0,
    destinations={"out": ["x"], "normed_out": ["x"], "residual_out": ["residual"], "block_scale": []},
)
