"""The keys of a dropout mask. torch draws them, so masks follow its generator, in graphs and checkpoints too."""

import torch
from torch import Tensor

from .direct_path import is_dtensor


def draw_keys(x: Tensor, dim: int = -1) -> tuple[Tensor, ...]:
    """Draws two dropout keys for each row of x along `dim`, with 24 random bits each.

    They are sharded or batched as x is.
    """
    if is_dtensor(x) and any(each.is_shard(dim % x.dim()) for each in x.placements):
        # A DTensor's first column could only be had by gathering its rows.
        first_column = x.new_empty([1 if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)])
    else:
        first_column = x.detach().narrow(dim, 0, 1)
    both = first_column.expand(2, *first_column.shape)
    return torch.rand_like(both, dtype=torch.float32, memory_format=torch.contiguous_format).unbind()
