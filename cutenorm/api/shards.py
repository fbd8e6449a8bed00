"""Takes a call off its DTensors, where its row is several axes of which one is sharded.

DTensor could join those axes only by gathering them, unless the first alone is sharded, and evenly.
"""

from typing import Any

from torch import Tensor

from ..ops.direct_path import is_dtensor


def has_split_axes(x: Any, count: int) -> bool:
    """Tests for a DTensor that is sharded along one of its last `count` axes, and that is nowhere partial."""
    placements: Any = x.placements if is_dtensor(x) else ()
    is_usual = all(type(each).__name__ in ("Shard", "Replicate") for each in placements)
    return is_usual and any(each.is_shard() and each.dim >= x.dim() - count for each in placements)


def replicated(tensor: Any) -> Any:
    from torch.distributed.tensor import Replicate

    if all(each.is_replicate() for each in tensor.placements):  # The backward would add up a partial gradient.
        return tensor
    return tensor.redistribute(placements=[Replicate() for _ in tensor.placements])


class LocalCall:
    """Gives this rank's shards of the tensors that broadcast against `x`, and makes DTensors of the results."""

    def __init__(self, x: Any, count: int) -> None:
        self.x, self.count, self.mesh = x, count, x.device_mesh
        split = [at for at, each in enumerate(x.placements) if each.is_shard() and each.dim >= x.dim() - count]
        self.groups = [self.mesh.get_group(at) for at in split]

    def check(self, name: str, tensor: Any) -> None:
        if not is_dtensor(tensor) or tensor.device_mesh != self.mesh:
            raise TypeError(f"{name} must be a DTensor on the same mesh as the tensor that is normalised")

    def shard(self, name: str, tensor: Any, missing_axes: int = 0) -> Any:
        """With `missing_axes`, the tensor lines up with x as if it had that many more axes at its end.

        It is then a table, of which only the axes before the row's can be sharded.
        """
        from torch.distributed.tensor import Partial, Replicate, Shard

        if tensor is None:
            return None
        self.check(name, tensor)
        wanted: list[Any] = []
        for each in self.x.placements:
            axis = each.dim - (self.x.dim() - missing_axes - tensor.dim()) if each.is_shard() else -1
            has_axis = axis >= 0 and not (missing_axes and each.dim >= self.x.dim() - self.count)
            wanted.append(Shard(axis) if has_axis and tensor.shape[axis] == self.x.shape[each.dim] else Replicate())
        if all(each.is_replicate() for each in tensor.placements):  # Cut here, its gradient needs no collective.
            shares = [Partial() if each.is_shard() else each for each in self.x.placements]
            return self.cut(tensor.to_local(grad_placements=shares), wanted)
        pairs = zip(wanted, self.x.placements, strict=True)
        shares = [Partial() if theirs.is_shard() and own.is_replicate() else own for own, theirs in pairs]
        return tensor.redistribute(placements=wanted).to_local(grad_placements=shares)

    def cut(self, tensor: Tensor, placements: list[Any]) -> Tensor:
        for at, each in enumerate(placements):
            if each.is_shard():
                size = tensor.shape[each.dim]
                chunk, rank = -(-size // self.mesh.size(at)), self.mesh.get_local_rank(at)
                start = min(size, rank * chunk)
                tensor = tensor.narrow(each.dim, start, min(chunk, size - start))
        return tensor

    def like(self, x: Any, shard: Tensor) -> Any:
        """Returns the contiguous DTensor with x's shape and placements of which this is a shard."""
        from torch.distributed.tensor import DTensor

        strides = [1]
        for size in x.shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return DTensor.from_local(shard.contiguous(), self.mesh, x.placements, shape=x.shape, stride=tuple(strides))
