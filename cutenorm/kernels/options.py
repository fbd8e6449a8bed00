"""The elementwise options around a norm: weight and bias, and the gate. Both kernels use them."""

import math

from cutlass import cute

from .dsl import Vector, elements, vector_of
from .geometry import Row
from .parts import Part


def effective_weight(part: Part, row: Row, k: int) -> Vector:
    weight = part.read("weight", row, k)
    return weight + part.block.arguments["weight_offset"] if part.block.spec.formula.offset_weight else weight


def affine(part: Part, row: Row, k: int, normalised: Vector) -> Vector:
    spec = part.block.spec
    if spec.has("weight") and spec.has("bias"):
        return cute.math.fma(normalised, effective_weight(part, row, k), part.read("bias", row, k))
    if spec.has("weight"):
        return normalised * effective_weight(part, row, k)
    return normalised + part.read("bias", row, k) if spec.has("bias") else normalised


def sigmoid(values: Vector) -> Vector:
    decays = [cute.math.exp2(power, approx=True, ftz=True) for power in elements(values * -math.log2(math.e))]
    return vector_of([cute.arch.rcp_approx(decay + 1.0) for decay in decays])


def gate_factor(part: Part, row: Row, k: int) -> Vector:
    gate = part.read("gate", row, k)
    return gate * sigmoid(gate) if part.block.spec.formula.gate_activation == "silu" else sigmoid(gate)


def gate_slope(part: Part, row: Row, k: int) -> Vector:
    """The derivative of `gate_factor`."""
    gate = part.read("gate", row, k)
    opened = sigmoid(gate)
    if part.block.spec.formula.gate_activation == "silu":
        return opened * (gate * (1.0 - opened) + 1.0)
    return opened * (1.0 - opened)
