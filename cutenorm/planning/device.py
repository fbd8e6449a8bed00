"""What a plan asks of the card that it is for. A `Recorder` stands in for one while a bundle is made."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import torch

from ..cubins import sources
from ..launch.driver import Kernel
from ..specs.target import Target
from ..specs.tiling import Variant
from ..tuning.pace import Memory


class Device(Protocol):
    target: Target
    memory: Memory
    multiprocessors: int

    def pick(self, candidates: Sequence[Variant]) -> Variant:
        """Returns one of several variants that give the same results, listed fastest first."""

    def resident_clusters(self, variant: Variant, shared_memory: int = 0) -> int:
        """Returns how many clusters (blocks, where there are none) run at once, if each block asks for at least that
        much.
        """


class Card:
    def __init__(self, index: int) -> None:
        if torch.version.hip:
            raise RuntimeError("cutenorm's kernels need an NVIDIA GPU, and this torch is a ROCm build")
        properties = torch.cuda.get_device_properties(index)
        self.target = Target.named(f"sm_{properties.major}{properties.minor}")
        self.multiprocessors: int = properties.multi_processor_count
        kilohertz, bits = properties.memory_clock_rate, properties.memory_bus_width
        # The memory makes two transfers in each clock cycle.
        self.memory = Memory(2 * kilohertz * bits / 8e6, properties.L2_cache_size)
        self.kernels: dict[Variant, Kernel] = {}
        self.picked: dict[Variant, Variant] = {}
        self.lock = threading.Lock()

    def pick(self, candidates: Sequence[Variant]) -> Variant:
        with self.lock:
            if self.picked.get(candidates[0]) not in candidates:
                variant, cubin = sources.find(candidates)
                if variant not in self.kernels:
                    self.kernels[variant] = Kernel(cubin, variant.threads, variant.cluster, self.target.shared_memory)
                self.picked[candidates[0]] = variant
            return self.picked[candidates[0]]

    def resident_clusters(self, variant: Variant, shared_memory: int = 0) -> int:
        return self.kernels[variant].resident_clusters(self.multiprocessors, shared_memory)


card = cache(Card)


class Recorder:
    """Notes the variants that calls on meta tensors would run on `target`, and those that could replace them."""

    def __init__(self, target: Target) -> None:
        self.target, self.memory, self.multiprocessors = target, Memory(0.0, 0), 1
        self.fastest: dict[Variant, None] = {}  # Dicts keep the order of first use.
        self.general: dict[Variant, None] = {}
        self.calls: dict[Any, None] = {}  # (an operation, its inputs and outputs)

    def pick(self, candidates: Sequence[Variant]) -> Variant:
        self.fastest[candidates[0]] = self.general[candidates[-1]] = None
        return candidates[0]

    def resident_clusters(self, variant: Variant, shared_memory: int = 0) -> int:
        return 1
