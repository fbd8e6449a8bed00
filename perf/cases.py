"""The benchmark's cases, and their inputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cutenorm.commands.accuracy import Reference

EPS = 1e-6
FP8_SCALE = 0.05
DECODE_BYTES = 4e6  # a case that moves fewer is decode
SAMPLES, HEADS = 16, 32  # of the adaLN and per-head cases
# Tensors of x's size that each op must read or write, forward and backward.
TRAFFIC = {
    "rms": (2, 3),
    "ln": (2, 3),
    "add": (4, 4),
    "adaln": (2, 3),
    "head": (2, 3),
    "gated": (3, 5),
    "channels": (2, 3),
    "transpose": (2, 2),
}
# RMSNorm with dynamic scales: the keywords of `rmsnorm_quant`, and the bytes written for each element.
QUANTISERS: dict[str, tuple[dict[str, Any], float]] = {
    f"{scale}{'_swizzled' * swizzled}": ({"scale": scale, "swizzled": swizzled}, written)
    for scale, written in (("mxfp8", 1 + 1 / 32), ("mxfp4", 1 / 2 + 1 / 32), ("nvfp4", 1 / 2 + 1 / 16))
    for swizzled in (False, True)
} | {"block64": ({"scale": "block", "block_size": 64}, 1 + 4 / 64), "bounded": ({"scale_ub": 2.0}, 1)}


@dataclass(frozen=True)
class Timed:
    op: str  # a norm's name, with "_bwd" for its backward pass

    @property
    def norm(self) -> str:
        return self.op.removesuffix("_bwd")

    @property
    def backward(self) -> bool:
        return self.op.endswith("_bwd")


@dataclass(frozen=True)
class Case(Timed):
    """Its norm is a key of TRAFFIC or QUANTISERS, or "fp8"."""

    rows: int
    width: int
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return f"{self.op} {self.rows}x{self.width}" + ("" if self.dtype == "bfloat16" else f" {self.dtype}")

    @property
    def center(self) -> bool:
        return self.norm in ("ln", "adaln", "channels")

    @property
    def bytes_moved(self) -> int:
        size = getattr(torch, self.dtype).itemsize
        if self.op in QUANTISERS:
            return int(self.rows * self.width * (size + QUANTISERS[self.op][1]))
        return self.rows * self.width * (size + 1 if self.op == "fp8" else size * TRAFFIC[self.norm][self.backward])

    @property
    def size(self) -> str:
        return "large" if self.bytes_moved > 128e6 else "decode" if self.bytes_moved < DECODE_BYTES else "mid"

    @property
    def group(self) -> str:
        direction = "backward" if self.backward else "forward"
        if self in CORE or self in HELD_OUT:
            return f"{direction}, {self.size}"
        if self.op in QUANTISERS:
            return f"{'FP4' if 'fp4' in self.op else 'FP8'} with dynamic scales, {self.size}"
        if self.width % 8 and self.op != "transpose":
            return f"odd widths, {direction}"
        if self.dtype != "bfloat16" and self.op != "transpose":
            return f"fp16 and fp32, {direction}"
        families = {"channels": "dim=1", "transpose": "transpose", "add": "fused add"}
        return f"{families.get(self.norm, 'adaLN, per-head, gated')}, {direction}"

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of x, and of the weight."""
        rows, width = self.rows, self.width
        special = {
            "adaln": ((SAMPLES, rows // SAMPLES, width), (SAMPLES, 1, width)),
            "head": ((rows // HEADS, HEADS, width), (HEADS, width)),
            "channels": ((128, width, rows // 128), (width,)),
        }
        return special.get(self.norm, ((rows, width), (width,)))

    def inputs(self, device: str = "cuda") -> dict[str, Tensor]:
        dtype, (shape, weight_shape) = getattr(torch, self.dtype), self.shapes()
        if self.op == "transpose":
            return {"x": (8 * torch.randn(shape, device=device)).to(dtype)}
        names = ["x", *{"add": ["residual"], "gated": ["gate"]}.get(self.norm, [])]
        names += (["dy", "dsum"] if self.norm == "add" else ["dy"]) if self.backward else []
        tensors = {name: torch.randn(shape, dtype=dtype, device=device) for name in names}
        for name in ("weight", "bias") if self.center else ("weight",):
            tensors[name] = torch.randn(
                weight_shape, dtype=torch.float32 if self.norm == "ln" else dtype, device=device
            )
        return tensors | ({"scale": torch.full((1,), FP8_SCALE, device=device)} if self.op == "fp8" else {})

    def reference(self) -> Reference:
        return Reference(self.center, EPS, weight_offset=float(self.norm == "adaln"))


def cases(op: str, *shapes: tuple[int, int], dtype: str = "bfloat16") -> list[Case]:
    return [Case(op, rows, width, dtype) for rows, width in shapes]


CORE = [
    *cases("rms", (1, 4096), (16, 7168), (128, 4096), (1024, 4096), (4096, 4096), (524288, 128), (65536, 768)),
    *cases(
        "rms", (32768, 2304), (16384, 4096), (16384, 5120), (8192, 8192), (16384, 4097), (2048, 32768), (256, 262144)
    ),
    *cases("ln", (16, 768), (4096, 768), (65536, 768), (65536, 1152), (16384, 4096), (8192, 8192)),
    *cases("add", (16, 4096), (1024, 4096), (16384, 4096), (8192, 7168)),
    *cases("fp8", (16, 4096), (16384, 4096)),
    *cases("rms_bwd", (1024, 4096), (4096, 4096), (524288, 128), (65536, 768), (32768, 2304), (16384, 4096)),
    *cases("rms_bwd", (8192, 8192), (2048, 32768)),
    *cases("ln_bwd", (4096, 768), (65536, 768), (65536, 1152), (16384, 4096), (8192, 8192)),
]
FEATURES = [
    *cases("add_bwd", (1024, 4096), (16384, 4096), (8192, 7168)),
    *(case for op in ("adaln", "adaln_bwd") for case in cases(op, (65536, 1152), (16384, 3072))),
    *(case for op in ("head", "head_bwd") for case in cases(op, (524288, 128))),
    *(case for op in ("gated", "gated_bwd") for case in cases(op, (524288, 128), (16384, 4096))),
    *cases("channels", (128 * 56 * 56, 96), (128 * 28 * 28, 384), (128 * 24 * 24, 768)),
    *cases("channels_bwd", (128 * 56 * 56, 96)),
    *cases("transpose", (8192, 8192), (65536, 1024), (8191, 8193)),
    *cases("transpose", (8192, 8192), dtype="float32"),
    *cases("transpose", (8192, 16384), dtype="int8"),
    *(Case(op, 16384, 4096, dtype) for dtype in ("float16", "float32") for op in ("rms", "ln", "rms_bwd", "ln_bwd")),
]
ALL = CORE + FEATURES
QUANTISED = [case for op in QUANTISERS for case in cases(op, (16384, 4096), (8192, 7168))]

# The slowest paths: rows that no vector divides, and the backward along dim=1.
AWKWARD = [
    *(
        Case(op, 2**26 // width, width)
        for op in ("ln", "rms_bwd", "ln_bwd")
        for width in (1001, 3001, 4097, 5001, 11111)
    ),
    *cases("channels_bwd", (128 * 56 * 56, 96), (128 * 28 * 28, 384), (128 * 24 * 24, 768)),
]

# No tiling rule was drawn from these widths. Replace any that a rule comes to cite.
HELD_OUT_WIDTHS = [320, 1600, 1920, 2777, 4352, 5632, 9216, 14336, 24576]
HELD_OUT = [
    *(Case("rms", 8, width) for width in HELD_OUT_WIDTHS),
    *(Case(op, 2**26 // width, width) for op in ("rms", "ln", "rms_bwd", "ln_bwd") for width in HELD_OUT_WIDTHS),
]
