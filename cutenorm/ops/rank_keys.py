"""Keeps a graph that was compiled for one rank from being run by another.

Tracing a sharded call fixes the rank and the size of its group in the graph. torch's caches on disk are shared by the
ranks of a machine and by later jobs, and their keys hold neither number.
"""

import zlib
from collections.abc import Sequence

import torch
import torch.distributed as dist

from ..torch_private import constant_under_dynamo, process_group_named


@constant_under_dynamo
def place_number(*names: str) -> int:
    """Returns a number for this process's place in the job, and in the process groups with these names."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0
    groups = [None, *map(process_group_named, names)]
    places = [(dist.get_rank(each), dist.get_world_size(each), str(dist.get_backend(each))) for each in groups]
    return zlib.crc32(repr(places).encode()) // 2


def key_graph_by_rank(names: Sequence[str] = ()) -> None:
    """Leaves an unused tensor in the graph that Dynamo is tracing. Its shape enters the caches' keys."""
    torch.empty(0, place_number(*names))
