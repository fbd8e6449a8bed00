"""FlashInfer's `fused_qk_rmsnorm_rope`: Wan's norm across heads, with angles from a token's place in a video."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..api.recipes import Inputs, Order, recipe, run
from ..api.rope import rotated
from ..formula import steps
from ..formula.definition import Output
from ..formula.dtypes import dtype_name
from ..formula.pairing import Pairing
from ..ops.checks import ShapeError, check_number, check_required, whole_number
from ..ops.direct_path import is_plain_call
from .destinations import destination

KEPT_TABLES = 4  # A pair takes 39 MB for 81 frames at 720p.
WEIGHTS = {"q_weight?": "column", "k_weight?": "column"}


class Grid(NamedTuple):
    sizes: tuple[int, ...]  # These are the frames, the height and the width, in patches.
    channels: tuple[int, ...]  # Each of those sizes turns this many of a head's channels.
    base: float
    factor: float  # This is YaRN's factor. The pairs at which its ramp starts and ends follow.
    low: float
    high: float


def angle_tables(grid: Grid, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns cos and sin, with a row for each token and a column for each pair."""
    angles = []
    for axis, (size, channels) in enumerate(zip(grid.sizes, grid.channels, strict=True)):
        pairs, places = (torch.arange(count, dtype=torch.float64, device=device) for count in (channels // 2, size))
        ramp = ((pairs - grid.low) / (grid.high - grid.low or 0.001)).clamp(0, 1)
        frequencies = grid.base ** (-2 * pairs / channels) * (ramp / grid.factor + 1 - ramp)
        angles.append(places.view(size, *[1] * (3 - axis)) * frequencies)
    cos, sin = (
        torch.cat([function(each).float().expand(*grid.sizes, -1) for each in angles], -1).flatten(0, 2)
        for function in (torch.cos, torch.sin)
    )
    return cos, sin


@lru_cache(maxsize=KEPT_TABLES)
def kept_tables(grid: Grid, device: torch.device, stream: object) -> tuple[Tensor, Tensor]:
    """Returns cached tables of angles. Each stream has its own, since only that stream waits for them to be filled."""
    with torch.inference_mode(False):
        return angle_tables(grid, device)


def tables_for(grid: Grid, qkv: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the tables of angles for a call. A graph makes its own, as it may outlive the cached ones."""
    if is_compiling() or not is_plain_call([qkv]) or (qkv.is_cuda and torch.cuda.is_current_stream_capturing()):
        return angle_tables(grid, qkv.device)
    return kept_tables(grid, qkv.device, torch.cuda.current_stream(qkv.device) if qkv.is_cuda else None)


@recipe({"qkv": "element", "qkv's k": "element"} | WEIGHTS | {"cos": "table", "sin": "table"}, ("eps", "gain"))
def q_and_k_in_grid(given: Inputs, head: int, widths: tuple[int, int], interleave: bool, dtype: str) -> list[Output]:
    pairing, outputs = Pairing(head, 0, head, int(interleave)), []
    for name, x, width in zip("qk", (given["qkv"], given["qkv's k"]), widths, strict=True):
        n = steps.rms(x, given["eps"]) * given[f"{name}_weight"] if f"{name}_weight" in given else x
        n = steps.rounded(n, dtype) if dtype == x.dtype else n
        y = rotated(n, (given["cos"], given["sin"]), width, head // 2, pairing) * given["gain"]
        outputs.append(Output(f"{name}_out", y, dtype, part=int(name == "k")))
    return outputs


@recipe({"qkv": "element"}, ("v_quant_scale",))
def copied(given: Inputs, dtype: str) -> list[Output]:
    return [Output("v_out", given["qkv"] * given["v_quant_scale"], dtype)]


def counts(least: int, **named: int) -> tuple[int, ...]:
    for name, value in named.items():
        if whole_number(name, value) < least:
            raise ValueError(f"{name} must be at least {least}, not {value}")
    return tuple([whole_number(name, value) for name, value in named.items()])


def fused_qk_rmsnorm_rope(
    qkv: Tensor, q_weight: Tensor, k_weight: Tensor, *, ppf: int, pph: int, ppw: int, num_frame_channels: int,
    num_height_channels: int, num_width_channels: int, num_heads_q: int, num_heads_k: int, num_heads_v: int,
    head_dim: int, eps: float = 1e-6, base: float = 10000.0, interleave: bool = True, factor: float = 1.0,
    low: float = 0.0, high: float = 0.0, attention_factor: float = 1.0, is_qk_norm: bool = True,
    output_fp8: bool = False, output_quant_scale: float = 1.0, v_quant_scale: float = 1.0,
    q_out: Tensor | None = None, k_out: Tensor | None = None, v_out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns (rope(rmsnorm(q) * q_weight), the same for k, v), each (..., heads, head_dim). FP8 scales multiply."""
    check_required(qkv=qkv, q_weight=q_weight, k_weight=k_weight)
    for name, value in (("base", base), ("factor", factor)):
        check_number(name, value, torch.finfo(torch.float32).tiny)
    for name, value in (("low", low), ("high", high), ("attention_factor", attention_factor)):
        check_number(name, value)
    check_number("output_quant_scale", output_quant_scale)
    check_number("v_quant_scale", v_quant_scale)
    head, *heads = counts(
        1, head_dim=head_dim, num_heads_q=num_heads_q, num_heads_k=num_heads_k, num_heads_v=num_heads_v
    )
    channels = counts(
        0, num_frame_channels=num_frame_channels, num_height_channels=num_height_channels,
        num_width_channels=num_width_channels,
    )  # fmt: skip
    if sum(channels) != head or any(count % 2 for count in channels):
        raise ValueError(f"num_frame_channels and the other two must be even and add up to head_dim, not {channels}")
    grid = Grid(counts(1, ppf=ppf, pph=pph, ppw=ppw), channels, base, factor, low, high)
    tokens, widths = ppf * pph * ppw, [count * head for count in heads]
    has_tokens = qkv.shape[1] == tokens if qkv.dim() == 3 else qkv.dim() == 2 and qkv.shape[0] % tokens == 0
    if not has_tokens or qkv.shape[-1] != sum(widths):
        raise ShapeError(f"qkv has shape {tuple(qkv.shape)}, but must hold samples of ({tokens}, {sum(widths)})")

    rows = (qkv if qkv.dim() == 3 else qkv.unflatten(0, (qkv.shape[0] // tokens, tokens))).split(widths, -1)
    dtype, given = torch.float8_e4m3fn if output_fp8 else qkv.dtype, (q_out, k_out, v_out)
    written: list[Tensor | None] = [None] * 3
    if any(each is not None for each in given):
        written = [destination(f"{name}_out", given[i], rows[i].shape, dtype, qkv) for i, name in enumerate("qkv")]
    weights = (q_weight.flatten(), k_weight.flatten()) if is_qk_norm else (None, None)
    gain = attention_factor * (output_quant_scale if output_fp8 else 1.0)
    order = Order(q_and_k_in_grid, (head, (widths[0], widths[1]), bool(interleave), dtype_name(dtype)), (eps, gain))
    results = (
        *run(order, (*rows[:2], *weights, *tables_for(grid, qkv)), written[:2]),
        *run(Order(copied, (dtype_name(dtype),), (v_quant_scale if output_fp8 else 1.0,)), rows[2:], written[2:]),
    )
    q, k, v = (
        result.view(*qkv.shape[:-1], count, head) if own is None else own
        for result, count, own in zip(results, heads, given, strict=True)
    )
    return q, k, v
