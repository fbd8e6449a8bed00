"""The GPU architectures that kernels are compiled for, and what each one offers."""

from dataclasses import dataclass

SHARED_MEMORY_KIB = {
    80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 107: 227, 110: 227, 120: 99, 121: 99,
}  # fmt: skip


@dataclass(frozen=True)
class Target:
    """The architecture to compile for, and the features that kernels may use on it."""

    arch: str
    shared_memory: int  # A block may have at most this many bytes.
    dependent_launch: bool
    clusters: bool
    fp8_convert: bool
    # Whether kernels hold reads back. It is measured on Hopper alone, and older cards' timers are too coarse for it.
    throttled: bool

    @property
    def is_tuned(self) -> bool:
        """Tests whether tilings have been timed on this architecture.

        Elsewhere they leave registers to spare, since a spill costs more.
        """
        return self.throttled

    @property
    def fp4_convert(self) -> bool:
        """Tests whether the architecture converts to FP4 in one instruction.

        The instruction exists only in the `a` form of the architecture, whose cubins run on no other.
        """
        return int(self.arch.removeprefix("sm_")) >= 100

    @staticmethod
    def named(name: str) -> "Target":
        known = {f"sm_{capability}": capability for capability in SHARED_MEMORY_KIB}
        capability = known.get(name.removesuffix("a"))
        if capability is None:
            raise ValueError(f"cutenorm has no kernels for {name}; it needs one of {', '.join(known)}")
        return Target(
            arch=f"sm_{capability}",
            shared_memory=SHARED_MEMORY_KIB[capability] * 1024,
            dependent_launch=capability >= 90,
            clusters=90 <= capability < 120,
            fp8_convert=capability >= 89,
            throttled=capability == 90,
        )
