"""Dtypes by name, for the layers that do not import torch."""

ITEMSIZE = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1, "int8": 1}
# An FP4 item is two codes, with the first in the low bits.
E4M3, E8M0, FP4 = "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2"
MASK = "bool"  # A step sees its elements as 0 and 1.
ITEMSIZE |= {MASK: 1, "int32": 4, "int64": 8, E8M0: 1, FP4: 1}
INDICES = ("int32", "int64")
HALVES = ("float16", "bfloat16")
KERNEL_FLOATS = (*HALVES, "float32")
FLOATS = (*KERNEL_FLOATS, "float64")  # The CPU implementation also takes float64, for gradcheck.
QUANT_MAX = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0}
CODE_MAX = QUANT_MAX | {FP4: 6.0}
QUANT_BLOCK = 128  # A block has this many columns where no other size is named.
BLOCK_SIZES = (16, 32, 64, QUANT_BLOCK)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def holds_exactly(wide: str, narrow: str | None) -> bool:
    """Tests whether every value of `narrow` is one of `wide`."""
    return narrow is not None and (narrow == wide or ITEMSIZE[narrow] < ITEMSIZE[wide])
