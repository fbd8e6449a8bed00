"""How fast the backward kernel's blocks may ask for rows.

A saturated memory system is unfair. At 16384 x 4096 on an H100, a quarter of the blocks ended after 112 us and the last
after 138, and DRAM is slower on rows that have drifted apart. Holding all of them to what DRAM can deliver took that
case from 1.07 to 1.01, and from 1.03 to 1.00 on an H200. A smaller ring or fewer blocks help too, but their best values
differ with the card and the width.
"""

from typing import NamedTuple

# Of the peak bandwidth. On an H200, 0.885 took 1.016, 0.895 1.005, 0.905 0.996, 0.915 1.029, and no limit 1.11.
SHARE = 0.905
# DRAM serves more tensors at once more slowly. A gate took 1.02, and 1.05 at 0.905; adaLN 1.12, and 1.15.
SHARE_WITH_MANY_TENSORS = 0.885


class Memory(NamedTuple):
    peak_bytes_per_nanosecond: float  # It is 0 where it is unknown.
    l2_bytes: int


def least_nanoseconds(read_bytes: int, written_bytes: int, many_tensors: bool, memory: Memory) -> float:
    """Returns the time over which a launch spreads its reads. It is 0 where they could all come from the L2 cache."""
    rate = memory.peak_bytes_per_nanosecond * (SHARE_WITH_MANY_TENSORS if many_tensors else SHARE)
    return (read_bytes + written_bytes) / rate if rate and read_bytes > memory.l2_bytes else 0.0
