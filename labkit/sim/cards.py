"""The GPUs that the simulator can stand for, by name or by architecture."""

import re
from typing import NamedTuple

WARP = 32  # threads
SECTOR = 32  # bytes: the unit in which a GPU moves global memory
CACHE_LINE = 128  # bytes: four sectors, which a cache looks up at once


class Card(NamedTuple):
    """The limits are the architecture's own. Memory sizes and clock rates are round figures."""

    name: str  # with its article, as in "an H100"
    arch: int  # 90 for sm_90
    sms: int
    warps: int  # that one SM can hold
    programs: int  # that one SM can hold
    shared_kib: int  # of one SM
    memory_gib: int
    l2_mib: int
    clock_mhz: int
    memory_clock_mhz: int
    bus_bits: int
    reserved_shared: int = 1024  # bytes of shared memory that the driver keeps for each program
    shared_unit: int = 128  # a program's shared memory is rounded up to so many bytes

    @property
    def model(self) -> str:
        return self.name.partition(" ")[2]

    @property
    def l1_kib(self) -> int:
        """Of one SM, with the part that programs take as shared memory."""
        return self.shared_kib + (32 if self.arch == 75 else 28)

    @property
    def shared_per_program(self) -> int:
        """The most bytes of shared memory that one program can have."""
        return 1024 * self.shared_kib - self.reserved_shared


# The first card of each architecture is the one that a name such as "sm_90" stands for.
MODELS = (
    Card("a T4", 75, 40, 32, 16, 64, 15, 4, 1590, 5001, 256, reserved_shared=0, shared_unit=256),
    Card("an A100", 80, 108, 64, 32, 164, 80, 40, 1410, 1593, 5120),
    Card("an RTX 3090", 86, 82, 48, 16, 100, 24, 6, 1695, 9751, 384),
    Card("an A10", 86, 72, 48, 16, 100, 24, 6, 1695, 6251, 384),
    Card("a Jetson AGX Orin", 87, 16, 48, 16, 164, 64, 4, 1300, 3200, 256),
    Card("an RTX 4090", 89, 128, 48, 24, 100, 24, 72, 2520, 10501, 384),
    Card("an L4", 89, 58, 48, 24, 100, 24, 48, 2040, 6251, 192),
    Card("an L40S", 89, 142, 48, 24, 100, 48, 96, 2520, 9001, 384),
    Card("an H100", 90, 132, 64, 32, 228, 80, 50, 1980, 2619, 5120),
    Card("an H200", 90, 132, 64, 32, 228, 141, 50, 1980, 3201, 6016),
    Card("a B200", 100, 148, 64, 32, 228, 180, 126, 1965, 3996, 7680),
    Card("a B300", 103, 148, 64, 32, 228, 270, 126, 2032, 3996, 7680),
    Card("an RTX 5090", 120, 170, 48, 24, 100, 32, 96, 2407, 14001, 512),
    Card("a GB10", 121, 48, 48, 24, 100, 120, 24, 2418, 4266, 256),
)
CARDS = dict(sorted({card.arch: card for card in reversed(MODELS)}.items()))
CHOICES = ", ".join([*(card.model for card in MODELS), *(f"sm_{arch}" for arch in CARDS)])


def _key(name: str) -> str:
    """The same for "RTX 4090", "rtx-4090" and "NVIDIA GeForce RTX 4090"."""
    return re.sub(r"nvidia|geforce|tesla|rtx|[ _-]", "", name.lower())


_BY_KEY = {_key(card.model): card for card in MODELS} | {
    f"sm{arch}{suffix}": card for arch, card in CARDS.items() for suffix in ("", "a")
}


def card_of(arch: str, parameter: str = "arch") -> Card:
    """The card for a name such as "L4" or "sm_90". LLVM would abort on an unknown architecture."""
    if not isinstance(arch, str) or (key := _key(arch)) not in _BY_KEY:
        raise ValueError(f"{parameter}={arch!r} must be one of {CHOICES}")
    return _BY_KEY[key]
