"""Common GPUs, for which a net can be planned and compiled where they are not."""

from typing import NamedTuple


class Profile(NamedTuple):
    """In the order of the engine's GpuProperties."""

    name: str
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that one block may ask for
    memory_bytes: int
    clock_khz: int
    l2_bytes: int
    gigabytes_per_second: int
    drives_screen: bool


_CARDS = {
    "t4": Profile("T4", 75, 40, 64 << 10, 15 << 30, 1_590_000, 4 << 20, 320, False),
    "rtx3060": Profile("GeForce RTX 3060", 86, 28, 99 << 10, 12 << 30, 1_777_000, 2304 << 10, 360, True),
    "rtx4090": Profile("GeForce RTX 4090", 89, 128, 99 << 10, 24 << 30, 2_520_000, 72 << 20, 1008, True),
    "rtx5090": Profile("GeForce RTX 5090", 120, 170, 99 << 10, 32 << 30, 2_407_000, 96 << 20, 1792, True),
    "a100": Profile("A100", 80, 108, 163 << 10, 40 << 30, 1_410_000, 40 << 20, 1555, False),
}
# With this ending, a name asks for that card's own plan, on as many multiprocessors as it has.
EXACT = "-exact"
PROFILES = _CARDS | {name + EXACT: card for name, card in _CARDS.items()}
