"""Drop-ins for torch.nn's norms."""

from . import functional
from .modules import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm", "functional"]
