"""Durations, sizes and lists of cores, as people type and read them."""

import re
from collections.abc import Iterable

MIB = 2**20
GIB = 2**30

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_BYTES = {
    **{f"{prefix}b": 1000 ** (power + 1) for power, prefix in enumerate("kmgt")},
    **{f"{prefix}ib": 1024 ** (power + 1) for power, prefix in enumerate("kmgt")},
}


def _quantity(text: str, units: dict[str, int], expected: str) -> float:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in units or float(match[1]) == 0:
        raise ValueError(f"{text!r} is not {expected}")
    return float(match[1]) * units[match[2]]


def parse_duration(value: str | float) -> float:
    return _quantity(str(value), _SECONDS, "a duration above zero, such as 90, 90s, 5m or 8h")


def parse_size(text: str) -> int:
    return int(_quantity(text, _BYTES, "a size above zero, such as 500MB or 2GiB"))


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if not minutes:
        return f"{rest} s"
    if minutes < 60:
        return f"{minutes} min {rest} s" if rest else f"{minutes} min"
    return f"{minutes // 60} h {minutes % 60} min"


def size(count: float) -> str:
    if count >= GIB:
        return f"{count / GIB:.1f} GiB"
    return f"{count / MIB:.0f} MiB" if count >= MIB else f"{count / 1024:.0f} KiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def core_list(ranks: Iterable[int]) -> str:
    """For example 'core 3', or 'cores 0-2, 4-7'."""
    ordered = sorted(set(ranks))
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    text = ", ".join(str(low) if low == high else f"{low}-{high}" for low, high in spans)
    return f"core {text}" if len(ordered) == 1 else f"cores {text}"
