"""MXFP8, MXFP4 and NVFP4 from their definitions: tables of values, searched in float64. It shares no code with ours."""

import torch

E4M3, E5M2, E8M0, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2


def magnitudes(mantissa_bits, bias, count):
    """Of the codes from 0 up."""
    fields = [divmod(code, 2**mantissa_bits) for code in range(count)]
    values = [((high > 0) + low / 2**mantissa_bits) * 2.0 ** (max(high, 1) - bias) for high, low in fields]
    return torch.tensor(values, dtype=torch.float64)


TABLES = {FP4: magnitudes(1, 1, 8), E4M3: magnitudes(3, 7, 127), E5M2: magnitudes(2, 15, 124)}
TABLES[E8M0] = torch.tensor([2.0 ** (code - 127) for code in range(255)], dtype=torch.float64)
FORMATS = {"mxfp8": (E4M3, E8M0, 32), "mxfp4": (FP4, E8M0, 32), "nvfp4": (FP4, E4M3, 16)}


def nearest(values, dtype):
    """Ties go to the even code, and whatever is too large to the last."""
    table, sizes = TABLES[dtype], values.abs().contiguous()
    upper = torch.searchsorted(table, sizes).clamp(1, len(table) - 1)
    middle = (table[upper] + table[upper - 1]) / 2
    codes = torch.where((sizes > middle) | ((sizes == middle) & (upper % 2 == 0)), upper, upper - 1)
    return table[codes].copysign(values)


def decoded(tensor):
    codes = tensor.view(torch.uint8).cpu().long()
    if tensor.dtype == E8M0:
        return TABLES[E8M0][codes]
    codes, sign = (torch.stack([codes % 16, codes // 16], -1).flatten(-2), 8) if tensor.dtype == FP4 else (codes, 128)
    return TABLES[tensor.dtype][codes % sign] * (1 - 2 * (codes // sign))


def unswizzled(scales, rows, blocks):
    """Each matrix's (rows, blocks). All else in it must be zero."""
    row, block, tiles = torch.arange(rows)[:, None], torch.arange(blocks), -(-blocks // 4)
    offsets = row // 128 * tiles * 512 + block // 4 * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4
    raw = scales.view(torch.uint8).cpu()
    assert raw.shape[-1] == -(-rows // 128) * tiles * 512
    assert not raw.index_fill(-1, offsets.flatten(), 0).any(), "the padding is not zero"
    return raw[..., offsets].view(scales.dtype)


def scales_for(peaks, codes, scales, global_scale=1.0):
    wanted = (peaks * global_scale / TABLES[codes][-1]).contiguous()
    return nearest(wanted, E4M3) if scales == E4M3 else TABLES[E8M0][torch.searchsorted(TABLES[E8M0], wanted)]


def assert_block_scaled(q, scales, y, margin=0.0, global_scale=1.0):
    """`scales` are plain. Each of them, and each code, is the nearest to a value within `margin` of the exact one."""
    found, codes = decoded(scales), decoded(q).reshape(*scales.shape, -1)
    assert codes.numel() == y.numel()
    y, margin = (each.double().cpu().reshape(codes.shape) for each in (y, margin + torch.zeros_like(y)))
    low, high = (
        scales_for((y.abs() + side * margin).clamp(min=0).amax(-1), q.dtype, scales.dtype, global_scale)
        for side in (-1, 1)
    )
    assert ((low <= found) & (found <= high)).all(), "a scale is wrong"
    divisor = found[..., None].where(found[..., None] > 0, torch.inf)
    low, high = (nearest((y + side * margin) * global_scale / divisor, q.dtype) for side in (-1, 1))
    assert ((low <= codes) & (codes <= high)).all(), "a code is wrong"
