"""torch.ops.cutenorm: schemas, checks, fakes, autograd, batching, sharding, and the CPU implementation."""
