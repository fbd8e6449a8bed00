"""torch.ops.cutenorm: schemas, checks, fakes, autograd, batching, sharding, and the CPU implementation."""

from . import batching, calls, transpose, wrapper_calls  # noqa: F401  (Each registers its ops' rules.)
