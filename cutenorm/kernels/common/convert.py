"""Conversions between fp32 values and the 32-bit words in which every dtype is moved."""

import operator
import struct
from functools import reduce
from itertools import pairwise

from cutlass import Float32, Int32, Uint32, cute

from ...formula.dtypes import E8M0, FP4, MASK, QUANT_MAX
from ...formula.graph import Node
from ...specs.target import Target
from .values import Vector, Words, elements, ptx, select, vector_of

# Written in PTX so that the compiler cannot move a conversion into the branch that holds its load,
# where it would wait for that load before the next one is issued.
UNPACK = {
    "float32": "mov.b32 {$w0}, {$r0};",
    "bfloat16": "shl.b32 {$w0}, {$r0}, 16; and.b32 {$w1}, {$r0}, 0xffff0000;",
    "float16": "{ .reg .b16 a, b; mov.b32 {a, b}, {$r0}; cvt.f32.f16 {$w0}, a; cvt.f32.f16 {$w1}, b; }",
}
FP8_PACK = (
    "{ .reg .b16 a, b; cvt.rn.satfinite.FORMATx2.f32 a, {$r1}, {$r0}; cvt.rn.satfinite.FORMATx2.f32 b, {$r3}, {$r2};"
    " mov.b32 {$w0}, {a, b}; }"
)
PACK = {
    "bfloat16": "cvt.rn.bf16x2.f32 {$w0}, {$r1}, {$r0};",
    "float16": "cvt.rn.f16x2.f32 {$w0}, {$r1}, {$r0};",
    "float8_e4m3fn": FP8_PACK.replace("FORMAT", "e4m3"),
    "float8_e5m2": FP8_PACK.replace("FORMAT", "e5m2"),
    "int8": (
        "{ .reg .s32 a, b, c, d; cvt.rni.s32.f32 a, {$r0}; cvt.rni.s32.f32 b, {$r1}; cvt.rni.s32.f32 c, {$r2};"
        " cvt.rni.s32.f32 d, {$r3}; cvt.pack.sat.s8.s32.b32 c, d, c, 0; cvt.pack.sat.s8.s32.b32 {$w0}, b, a, c; }"
    ),
}
FP4_PACK = "{ .reg .b8 b<4>; CONVERSIONS mov.b32 {$w0}, {b0, b1, b2, b3}; }".replace(
    "CONVERSIONS", " ".join(f"cvt.rn.satfinite.e2m1x2.f32 b{i}, {{$r{2 * i + 1}}}, {{$r{2 * i}}};" for i in range(4))
)
FP8_MANTISSA_AND_BIAS = {"float8_e4m3fn": (3, 7), "float8_e5m2": (2, 15)}


def unpack_word(word: Int32, dtype: str) -> list[Float32]:
    if dtype == MASK:
        return [select((word >> 8 * byte) & 0xFF != 0, Float32(1), 0.0) for byte in range(4)]
    if dtype == "float32":
        return [ptx(UNPACK[dtype], write_only_types=[Float32], read_only_args=[word])]
    return list(ptx(UNPACK[dtype], write_only_types=[Float32, Float32], read_only_args=[word]))


def unpack(words: Words, dtype: str) -> Vector:
    return vector_of([value for word in words for value in unpack_word(word, dtype)])


def pack(values: Vector, dtype: str, target: Target | None = None) -> list[Int32]:
    """Rounds values to nearest even, and packs them into words.

    Codes saturate. With no target, it takes only the instructions that all cards have.
    """
    if dtype == "float32":
        return elements(values.bitcast(Int32))
    if dtype == E8M0:  # Only powers of two come here.
        return joined([(bits >> 23) & 0xFF for bits in elements(values.bitcast(Int32))], 1)
    if dtype == FP4:
        return [fp4_word([*elements(values), *[Float32(0)] * 4][:8], target)]
    if dtype in FP8_MANTISSA_AND_BIAS and not (target and target.fp8_convert):
        return joined([fp8_code(value, dtype) for value in elements(values)], 1)
    scalars, per_word = elements(values), 4 if dtype in QUANT_MAX else 2
    return [
        ptx(PACK[dtype], write_only_types=[Int32], read_only_args=scalars[first : first + per_word])
        for first in range(0, len(scalars), per_word)
    ]


def is_exact_in(dtype: str, term: Node | float) -> bool:
    """Tests whether a 16-bit dtype holds all the values that a term can have. Eighths up to 16 fit in either."""
    if isinstance(term, Node) and term.op != "literal":
        return term.dtype == dtype
    value = float(term.name) if isinstance(term, Node) else term
    return abs(value) <= 16 and (8 * value).is_integer()


def packed_fma(a: Int32, b: Int32, c: Int32, dtype: str) -> Int32:
    # An input may be a constant, and the instruction takes only registers.
    moves = "{ .reg .b32 a, b, c; mov.b32 a, {$r0}; mov.b32 b, {$r1}; mov.b32 c, {$r2};"
    text = f"{moves} fma.rn.{'bf16' if dtype == 'bfloat16' else 'f16'}x2 {{$w0}}, a, b, c; }}"
    return ptx(text, write_only_types=[Int32], read_only_args=[a, b, c])


def packed_constant(value: float, dtype: str) -> Int32:
    half = struct.pack("<e", value) if dtype == "float16" else struct.pack("<f", value)[2:]
    return Int32(int.from_bytes(2 * half, "little", signed=True))


def joined(parts: Words, itemsize: int) -> list[Int32]:
    """Returns words from zero-extended elements, lowest address first."""
    per_word, words = 4 // itemsize, []
    for first in range(0, len(parts), per_word):
        shifted = [parts[first + index] << (8 * itemsize * index) for index in range(1, per_word)]
        words.append(reduce(operator.or_, shifted, parts[first]))
    return words


def element_bits(words: Words, index: int, itemsize: int) -> Int32:
    """Returns a word whose low bytes are element `index`."""
    word, byte = divmod(index * itemsize, 4)
    return words[word] >> (8 * byte) if byte else words[word]


def funnelled(words: Words, bits: Int32, itemsize: int) -> list[Int32]:
    """Shifts a run of words down by `bits` modulo 32, which leaves one word fewer."""
    if itemsize == 4:
        return list(words[:-1])
    shift = "shf.r.wrap.b32 {$w0}, {$r0}, {$r1}, {$r2};"
    return [ptx(shift, write_only_types=[Int32], read_only_args=[low, high, bits]) for low, high in pairwise(words)]


def interleave(first: Int32, second: Int32, selector: int) -> Int32:
    return ptx(
        f"prmt.b32 {{$w0}}, {{$r0}}, {{$r1}}, {selector};", write_only_types=[Int32], read_only_args=[first, second]
    )


def transpose_words(words: list[Int32]) -> list[Int32]:
    """Transposes the 1x1, 2x2 or 4x4 elements that one word from each of as many rows holds."""
    if len(words) == 1:
        return words
    if len(words) == 2:
        return [interleave(words[0], words[1], selector) for selector in (0x5410, 0x7632)]
    upper, lower = ([interleave(a, b, selector) for selector in (0x5140, 0x7362)] for a, b in (words[:2], words[2:]))
    return [word for pair in zip(upper, lower, strict=True) for word in transpose_words(list(pair))]


def fp4_word(values: list[Float32], target: Target | None) -> Int32:
    """Packs eight e2m1 codes into a word.

    Before Blackwell, the conversion to e5m2 does the rounding and the saturation.
    """
    if target and target.fp4_convert:
        return ptx(FP4_PACK, write_only_types=[Int32], read_only_args=values)
    even, odd = (
        pack(vector_of([*map(among_last_e5m2, values[first::2])]), "float8_e5m2", target)[0] for first in (0, 1)
    )
    # Each byte is now a sign, and 0x74 plus the code.
    sizes, signs = merged(0x0F0F0F0F, even, odd << 4), merged(0x0F0F0F0F, even >> 4, odd)
    return merged(0x77777777, sizes ^ 0x44444444, signs)


def among_last_e5m2(value: Float32) -> Float32:
    """Maps e2m1's eight magnitudes to the last eight of e5m2, and all that lies between them likewise.

    Scaled down until the two formats' subnormals line up, a float's bits are the code, with a fraction after it. Moved
    one place down, they have their point where e5m2's is. The bits that this drops are kept at the end, for ties.
    """
    scaled = ptx(
        "mul.rz.sat.f32 {$w0}, {$r0}, 0f00800000;", write_only_types=[Float32], read_only_args=[cute.math.abs(value)]
    )
    moved = Int32(scaled.bitcast(Uint32) >> 1) + 0x46800000
    return (moved | (value.bitcast(Int32) & (7 - 2**31))).bitcast(Float32)


def merged(mask: int, chosen: Int32, otherwise: Int32) -> Int32:
    return ptx(
        f"lop3.b32 {{$w0}}, {{$r0}}, {{$r1}}, {mask}, 0xE4;",
        write_only_types=[Int32],
        read_only_args=[chosen, otherwise],
    )


def fp8_code(value: Float32, dtype: str) -> Int32:
    """Returns what cvt.rn.satfinite gives, in integer arithmetic, for cards that lack the instruction."""
    mantissa, bias = FP8_MANTISSA_AND_BIAS[dtype]
    dropped = 23 - mantissa
    size = cute.math.abs(value)
    size = select(size > QUANT_MAX[dtype], QUANT_MAX[dtype], size)
    bits = size.bitcast(Int32)
    ties_to_even = ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)
    normal = ((bits + ties_to_even) >> dropped) - ((127 - bias) << mantissa)
    # Adding a number whose last bit is worth one subnormal step makes the adder do the rounding.
    subnormal = (size + 2.0 ** (dropped + 1 - bias)).bitcast(Int32) & 0x7F
    code = select(size < 2.0 ** (1 - bias), subnormal, normal)
    return select(bits > 0x7F800000, 0x7F, code) | ((value.bitcast(Int32) >> 24) & 0x80)
