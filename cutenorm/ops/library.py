"""The private ops, their kernels and their fakes.

They take a list of tensors and a formula's text, so a new option needs no new schema. Their schemas end up in users'
exported programs, and may only ever gain arguments that have defaults.
"""

import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..planning.execution import execute
from ..torch_private import DYNAMO_REGISTRY, INDUCTOR
from .operations import evaluation

library = torch.library.Library("cutenorm", "DEF")
ops: Any = torch.ops.cutenorm

REQUEST = "int dependent_launch, str formula, float[] numbers"
SIGNATURE = f"(Tensor[] operands, {REQUEST}) -> Tensor[]"
# An operand that is also a destination is passed once. `sources` finds each operand, counting through both lists.
INTO_SIGNATURE = f"(Tensor[] inputs, Tensor(a!)[] destinations, int[] sources, {REQUEST}) -> ()"


def prepare_for_tracing() -> None:
    """Rules for the parts of torch that take a second to import are registered once the program has imported them."""
    if "torch.distributed.tensor" in sys.modules:
        importlib.import_module(".sharding", __package__)
    if DYNAMO_REGISTRY in sys.modules:
        hooks = importlib.import_module(".inductor", __package__)
        hooks.add_source_to_cache_keys()
        if f"{INDUCTOR}.compile_fx" in sys.modules:
            hooks.register_lowerings()


def evaluate(operands: list[Tensor], dependent_launch: int, formula: str, numbers: list[float]) -> list[Tensor]:
    return list(execute(evaluation(dependent_launch, formula, tuple(numbers)), operands))


def evaluate_fake(operands: list[Tensor], dependent_launch: int, formula: str, numbers: list[float]) -> list[Tensor]:
    prepare_for_tracing()
    return list(evaluation(dependent_launch, formula, tuple(numbers)).outputs_for(operands))


def in_formula_order(inputs: list[Tensor], destinations: list[Tensor], sources: list[int]) -> list[Tensor]:
    return [*([*inputs, *destinations][index] for index in sources), *destinations]


def evaluate_into(inputs: list[Tensor], destinations: list[Tensor], sources: list[int], *request: Any) -> None:
    evaluate(in_formula_order(inputs, destinations, sources), *request)
    # A write through a raw pointer leaves a tensor's version alone, and autograd relies on it.
    torch.autograd.graph.increment_version(destinations)


def evaluate_into_fake(inputs: list[Tensor], destinations: list[Tensor], sources: list[int], *request: Any) -> None:
    evaluate_fake(in_formula_order(inputs, destinations, sources), *request)


def define(
    name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any], any_strides: bool = False
) -> None:
    tags = [torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout if any_strides else torch.Tag.needs_exact_strides]
    library.define(name + signature, tags=tags)
    for device in ("CUDA", "CPU"):
        library.impl(name, kernel, device)
    library.impl(name, fake, "Meta")


def define_composite(name: str, signature: str, function: Callable[..., Any]) -> None:
    """Defines an op in terms of the ones above, so that it inherits all of their rules."""
    library.define(name + signature, tags=[torch.Tag.pt2_compliant_tag])
    # torch.func must see the autograd.Function before the op reaches the dispatcher's own transforms.
    for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode", "Batched"):
        library.impl(name, function, key)


define("_evaluate", SIGNATURE, evaluate, evaluate_fake, any_strides=True)  # see inductor_layouts.py
define("_evaluate_into", INTO_SIGNATURE, evaluate_into, evaluate_into_fake)


def is_formula(node: Any) -> bool:
    """Tests whether a node of an ATen graph calls our op."""
    return node.target is ops._evaluate.default


def is_formulas_result(node: Any) -> bool:
    return node.target is operator.getitem and is_formula(node.args[0])
