"""Drop-ins for flashinfer 0.7.8: `from cutenorm import flashinfer`. As there, they are also in `flashinfer.norm`."""

from . import cute_dsl, diffusion_ops, norm  # noqa: F401
from .norm import *  # noqa: F403

__all__ = norm.__all__
