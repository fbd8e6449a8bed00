"""Runs the real plans and the real PTX of any architecture on CPU tensors, so that CI checks what the kernels compute.

All threads of a launch advance together, as numpy arrays with one entry a thread. That order would hide a missing
barrier, so shared memory remembers who touched each cell, and an access that no barrier orders is a `KernelFault`.
Timing, registers and the machine code that ptxas makes are not modelled.
"""

from .card import interpreted
from .memory import KernelFault

__all__ = ["KernelFault", "interpreted"]
