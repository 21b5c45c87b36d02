"""Holds each TPU's speed and memory, and the rules by which weights are split over its chips."""

import math
import re
from typing import NamedTuple

from tpu_magic.units import GIB


class Figures(NamedTuple):
    """Describes one device, as PyTorch sees it. A chip of a v2, v3 or 7x is two of them."""

    # In bfloat16, from JAX's table.
    flops_a_second: float
    # What XLA's out-of-memory errors give as the limit. We have seen none from a 7x.
    memory: int


FIGURES = {
    "v2": Figures(23e12, int(7.48 * GIB)),
    "v3": Figures(70e12, int(15.48 * GIB)),
    "v4": Figures(275e12, int(30.75 * GIB)),
    "v5e": Figures(197e12, int(15.75 * GIB)),
    "v5p": Figures(459e12, int(95.74 * GIB)),
    "v6e": Figures(920e12, int(31.25 * GIB)),
    "7x": Figures(1155e12, 95 * GIB),
}
# Virtual cores count as this, and so does an estimate where there is no TPU.
USUAL_CHIP = "v5e"
# The number in their names counts cores, of which two make one device.
_TWO_CORES_A_DEVICE = ("v4", "v5p")
_SPELLINGS = {"v5litepod": "v5e", "v5lite": "v5e", "v7x": "7x"}
_MOST_CHIPS = 16_384


class Tpu(NamedTuple):
    """Names a TPU by its generation and its number of devices."""

    chip: str
    devices: int

    def __str__(self) -> str:
        return f"{self.chip}-{self.devices * (2 if self.chip in _TWO_CORES_A_DEVICE else 1)}"


def figures_of(chip: str) -> Figures:
    return FIGURES.get(chip, FIGURES[USUAL_CHIP])


def parse_tpu(text: str) -> Tpu:
    match = re.fullmatch(r"(?:tpu[ _-]?)?([a-z\d]+)(?:[ _–-]+([1-9]\d{0,4}))?", text.strip().lower())
    chip = _SPELLINGS.get(match[1], match[1]) if match else ""
    if not match or chip not in FIGURES:
        raise ValueError(f"{text!r} is not a TPU such as v5e-8 or v6e-1. The generations are {', '.join(FIGURES)}")
    if not match[2]:
        raise ValueError(f"{text!r} does not say how large the TPU is. Write for example {chip}-8")
    devices, is_odd = divmod(int(match[2]), 2 if chip in _TWO_CORES_A_DEVICE else 1)
    if is_odd or devices > _MOST_CHIPS:
        raise ValueError(f"there is no TPU {chip}-{match[2]}. Write for example {chip}-8")
    return Tpu(chip, devices)


def state_to_expect(size: int, *, is_trained: bool) -> int:
    """Returns the bytes that a weight will need. It moves before its optimizer exists, so this assumes Adam."""
    return size * (4 if is_trained else 1)


def needs_sharding(expected_state: int, chip: str) -> bool:
    return expected_state > figures_of(chip).memory / 2


def shard_counts(shape: tuple[int, ...], chips: int) -> tuple[int, ...]:
    """Returns into how many parts each axis of a weight is cut. They are equal, since XLA aborts on some others."""
    counts = [1] * len(shape)
    for axis in sorted(range(len(shape)), key=lambda at: (-math.gcd(shape[at], chips), -shape[at])):
        counts[axis] = math.gcd(shape[axis], chips // math.prod(counts)) if shape[axis] else 1
    return tuple(counts)
