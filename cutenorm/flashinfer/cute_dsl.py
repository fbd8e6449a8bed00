"""The norms that FlashInfer also exports from `flashinfer.cute_dsl`."""

from .norm import add_rmsnorm_fp4quant, rmsnorm_fp4quant

__all__ = ["add_rmsnorm_fp4quant", "rmsnorm_fp4quant"]
