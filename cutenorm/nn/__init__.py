"""Drop-ins for torch.nn's norms."""

from . import functional
from .modules import GroupNorm, LayerNorm, RMSNorm

__all__ = ["GroupNorm", "LayerNorm", "RMSNorm", "functional"]
