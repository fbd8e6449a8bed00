"""Training steps that many models have, at their real sizes."""

from functools import partial

import torch

import cutenorm
from cutenorm.planning.execution import recording
from perf.blocks import BLOCKS, GROUP_NORMS, HELD_OUT_BLOCKS, Block, llama_norm
from perf.cases import Case
from perf.contenders import variants_of

from .helpers import BF16, FP32


def qwen3_rope(q, k, q_weight, k_weight, cos, sin):
    def rotated(x, weight):
        n = llama_norm(x, weight).transpose(1, 2)
        return n * cos[:, None] + torch.cat([-n[..., 64:], n[..., :64]], -1) * sin[:, None]

    return rotated(q, q_weight), rotated(k, k_weight)


def qwen3_variants(weight_dtype, target):
    """Under autocast its weights and tables are fp32."""
    new = partial(torch.empty, device="meta", dtype=weight_dtype)
    leaves = [new(4, 2048, 32, 128, dtype=BF16), new(4, 2048, 8, 128, dtype=BF16), new(128), new(128)]
    with recording(target) as recorder:
        outputs = cutenorm.fuse(qwen3_rope)(*(each.requires_grad_() for each in leaves), *new(2, 1, 2048, 128))
        torch.autograd.grad(outputs, leaves, outputs)
    return list(recorder.fastest)


CASES = [each for each in BLOCKS + GROUP_NORMS + HELD_OUT_BLOCKS if each.backward]
CASES += [Case(op, 8192, width) for op in ("rms_bwd", "ln_bwd", "add_bwd") for width in (768, 4096, 8192, 12288, 16384)]
CASES += [Block("add_bwd", (4096, width)) for width in (7168, 16384)]
# For each, a function from a target to its kernels.
EVERYDAY = {str(case): partial(variants_of, case) for case in CASES}
EVERYDAY |= {"Qwen3's RoPE": partial(qwen3_variants, BF16), "Qwen3's RoPE, autocast": partial(qwen3_variants, FP32)}
