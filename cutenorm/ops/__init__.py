"""torch.ops.cutenorm: schemas, checks, fakes, autograd, batching, sharding, and the CPU implementation."""

from . import batching, calls, matrix_swap, wrapper_calls  # noqa: F401  (each registers its ops' rules)
