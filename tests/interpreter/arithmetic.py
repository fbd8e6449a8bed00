"""PTX's arithmetic on numpy arrays. An approximate instruction is computed exactly."""

import operator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

TYPES = {"pred": np.bool_, "f16": np.float16, "f32": np.float32}
TYPES |= {f"{kind}{bits}": np.dtype(f"uint{bits}").type for kind in "bu" for bits in (8, 16, 32, 64)}
TYPES |= {f"s{bits}": np.dtype(f"int{bits}").type for bits in (8, 16, 32, 64)}
NARROW = {"bf16": torch.bfloat16, "f16": torch.float16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SMALLEST_NORMAL = np.finfo(np.float32).tiny
HARMLESS = {"rn", "approx", "full", "lo", "NaN", "wrap"}  # These modifiers describe what the forms below do anyway.


class Form(NamedTuple):
    result: str  # a key of TYPES, as each of the inputs is
    inputs: tuple[str, ...]
    function: object


def rounded(exact, mode):
    """Rounds float64 values to fp32: to the nearest, down ("rm") or towards zero ("rz")."""
    nearest = exact.astype(np.float32)
    if mode == "rm":
        return np.where(nearest > exact, np.nextafter(nearest, np.float32(-np.inf)), nearest)
    if mode == "rz":
        return np.where(abs(nearest) > abs(exact), np.nextafter(nearest, np.float32(0)), nearest)
    return nearest


def flushed(values):
    return np.where(abs(values) < SMALLEST_NORMAL, values * 0, values)


FLOAT = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
    "neg": operator.neg,
    "abs": abs,
    "rcp": lambda a: 1 / a,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
    "max": np.fmax,
    "min": np.fmin,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "cvt": lambda a: a,
}


def float_form(name, modifiers):
    function = {"max": np.maximum, "min": np.minimum}[name] if "NaN" in modifiers else FLOAT[name]
    if set(modifiers) - HARMLESS - {"rm", "rz", "ftz", "sat"}:
        raise KeyError(modifiers)
    mode = next((each for each in modifiers if each in ("rm", "rz")), "rn")
    flush = flushed if "ftz" in modifiers else lambda values: values

    def compute(*inputs):
        result = flush(rounded(function(*(flush(each).astype(np.float64) for each in inputs)), mode))
        return np.fmin(np.fmax(result, 0), 1) if "sat" in modifiers else result

    return Form("f32", ("f32",) * 3, compute)


def on_both_floats(function, *pairs):
    return function(*(each.view(np.float32).reshape(-1, 2) for each in pairs)).ravel().view(np.uint64)


def widened(values):
    return values.astype(f"{values.dtype.kind}{2 * values.itemsize}")


def high_half(a, b):
    if a.itemsize == 8:
        return ((a.astype(object) * b.astype(object)) >> 64).astype(a.dtype)
    return (widened(a) * widened(b)) >> (8 * a.itemsize)


def quotient(a, b):
    return (a - np.fmod(a, b)) // b


def shift(direction, a, amount):
    """numpy, like PTX, shifts everything out when the amount passes the width."""
    return direction(a, np.minimum(amount, 8 * a.itemsize).astype(a.dtype))


def permuted(a, b, selector):
    both, result = widened(b) << 32 | a, 0
    for place in range(4):
        nibble = selector >> (4 * place)
        byte = (both >> (8 * (nibble & 7))) & 255
        result = result | np.where(nibble & 8, 255 * (byte >> 7), byte) << (8 * place)
    return result


def looked_up(a, b, c, table):
    result = 0
    for row in range(8):
        if table[0] >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    return result


def bit_field(a, start, length):
    bits = 8 * a.itemsize
    return shift(operator.rshift, shift(operator.lshift, a, bits - start - length), bits - length)


def narrowed(values, kind):
    """Returns the bits of fp32 values in a narrower format. The formats of one byte or less saturate."""
    if kind == "e2m1":
        size, middles = np.nan_to_num(abs(values), nan=6.0), (E2M1[1:] + E2M1[:-1]) / 2
        below, above = (np.searchsorted(middles, size, side) for side in ("left", "right"))
        return (np.where(below % 2, above, below) + 8 * np.signbit(values)).astype(np.uint32)
    dtype, tensor = NARROW[kind], torch.tensor(values)
    if dtype.itemsize == 2:
        return tensor.to(dtype).view(torch.uint16).numpy().astype(np.uint32)
    codes = tensor.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype).view(torch.uint8).numpy()
    return np.where(np.isnan(values), 0x7F, codes).astype(np.uint32)


def half_at(words, place, kind):
    bits = (words >> place).astype(np.uint16)
    return bits.view(np.float16) if kind == "f16" else (bits.astype(np.uint32) << 16).view(np.float32)


def paired_fma(kind, *words):
    halves = []
    for place in (0, 16):
        a, b, c = (half_at(each, place, kind).astype(np.float64) for each in words)
        exact = a * b + c
        cut = rounded(exact, "rz")  # A sticky last bit keeps the rounding to fp32 from making a tie.
        halves.append(narrowed((cut.view(np.uint32) | (cut != exact)).view(np.float32), kind) << place)
    return halves[0] | halves[1]


def packed_bytes(high, low, rest):
    high, low = (each.clip(-128, 127).astype(np.uint8).astype(np.uint32) for each in (high, low))
    return rest << 16 | high << 8 | low


def conversion(modifiers, target, source):
    if target.endswith("x2") and source == "f32" and set(modifiers) <= {"rn", "satfinite"}:
        kind = target.removesuffix("x2")
        bits = 4 if kind == "e2m1" else 8 * NARROW[kind].itemsize
        return Form(f"b{2 * bits}", ("f32", "f32"), lambda a, b: narrowed(a, kind) << bits | narrowed(b, kind))
    if target == source == "f32":
        return float_form("cvt", modifiers)
    if source == "f32":
        whole, limits = {("rni",): np.rint, ("rzi",): np.trunc}[tuple(modifiers)], np.iinfo(TYPES[target])
        return Form(target, (source,), lambda a: np.nan_to_num(whole(a).astype(float)).clip(limits.min, limits.max))
    if set(modifiers) - {"rn"} or target not in TYPES or source not in TYPES:
        raise KeyError(modifiers)
    return Form(target, (source,), lambda a: a)


COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
COMPARISONS |= {"ne": lambda a, b: (a < b) | (a > b), "nan": lambda a, b: (a != a) | (b != b)}
COMPARISONS |= {"num": lambda a, b: (a == a) & (b == b)}
COMPARISONS |= {
    f"{name}u": lambda a, b, ordered=ordered: ordered(a, b) | (a != a) | (b != b)
    for name, ordered in COMPARISONS.items()
}
INTEGER = {
    **{name: getattr(operator, name) for name in ("add", "sub", "neg", "abs", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "min": np.minimum,
    "max": np.maximum,
    "div": quotient,
    "rem": np.fmod,
    "mul.lo": operator.mul,
    "mul.hi": high_half,
    "mad.lo": lambda a, b, c: a * b + c,
}
WORDS = ("b32",) * 4
SPECIAL = {
    "prmt.b32": Form("b32", WORDS, permuted),
    "lop3.b32": Form("b32", WORDS, looked_up),
    "shf.r.wrap.b32": Form("b32", WORDS, lambda low, high, by: (widened(high) << 32 | low) >> (by & 31)),
    "shf.l.wrap.b32": Form("b32", WORDS, lambda low, high, by: (widened(high) << 32 | low) << (by & 31) >> 32),
    "dp2a.lo.u32.u32": Form("b32", WORDS, lambda a, b, c: (a & 65535) * (b & 255) + (a >> 16) * (b >> 8 & 255) + c),
    "fma.rn.f16x2": Form("b32", WORDS, partial(paired_fma, "f16")),
    "fma.rn.bf16x2": Form("b32", WORDS, partial(paired_fma, "bf16")),
    "cvt.f32.bf16": Form("b32", ("b16",), lambda a: widened(a) << 16),
    "cvt.pack.sat.s8.s32.b32": Form("b32", ("s32", "s32", "b32"), packed_bytes),
}


def form_of(opcode):
    """Returns how to compute an instruction that touches only registers. An unknown one raises KeyError."""
    name, *modifiers, kind = opcode.split(".")
    if opcode in SPECIAL:
        return SPECIAL[opcode]
    if name == "cvt":
        return conversion(modifiers[:-1], modifiers[-1], kind)
    if name == "setp":
        return Form("pred", (kind, kind), COMPARISONS[".".join(modifiers)])
    if name == "selp":
        return Form(kind, (kind, kind, "pred"), lambda a, b, test: np.where(test, a, b))
    if name in ("mov", "cvta"):
        return Form(kind, (kind,), lambda a: a)
    if kind == "f32":
        return float_form(name, modifiers)
    if kind == "f32x2":
        return Form("b64", ("b64",) * 3, partial(on_both_floats, float_form(name, modifiers).function))
    if name in ("shl", "shr"):
        return Form(kind, (kind, "u32"), partial(shift, operator.lshift if name == "shl" else operator.rshift))
    if name == "bfe":
        return Form(kind, (kind, "u32", "u32"), bit_field)
    if modifiers == ["wide"] and name in ("mul", "mad"):
        wide = f"{kind[0]}{2 * int(kind[1:])}"
        return Form(wide, (kind, kind, wide), lambda a, b, c=0: widened(a) * widened(b) + c)
    if kind not in TYPES:
        raise KeyError(kind)
    return Form(kind, (kind,) * 3, INTEGER[".".join([name, *modifiers])])
