"""Defines the data that a chart is drawn from. It stays small however long a run is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Point = tuple[int, float]
Axis = Literal["step", "call", "second"]


class Bin(NamedTuple):
    """Sums up all cores' values over a stretch of the axis that ends at `at`. `values` counts the finite ones."""

    at: int
    mean: float
    low: float
    high: float
    values: int
    has_non_finite: bool = False

    @classmethod
    def of(cls, at: int, value: float) -> "Bin":
        return cls(at, value, value, value, 1) if math.isfinite(value) else cls(at, 0, 0, 0, 0, True)

    def joined(self, other: "Bin") -> "Bin":
        at, has_non_finite = max(self.at, other.at), self.has_non_finite or other.has_non_finite
        if not (self.values and other.values):
            return (self if self.values else other)._replace(at=at, has_non_finite=has_non_finite)
        count, low, high = self.values + other.values, min(self.low, other.low), max(self.high, other.high)
        # By shares, since a sum of finite values can be infinite.
        mean = self.mean * (self.values / count) + other.mean * (other.values / count)
        return Bin(at, min(high, max(low, mean)), low, high, count, has_non_finite)


def rebinned(bins: Sequence[Bin], most: int) -> tuple[Bin, ...]:
    """Joins neighbouring bins, so that at most `most` are left."""
    size, fewer = math.ceil(len(bins) / most), list[Bin]()
    for index, part in enumerate(bins):
        fewer.append(fewer.pop().joined(part) if index % size else part)
    return tuple(fewer)


@dataclass(frozen=True)
class Trace:
    """Holds the values of one metric from all cores, in bins."""

    bins: tuple[Bin, ...]
    # By rank, at the newest place that all have reached.
    latest: dict[int, float]
    axis: Axis = "step"
    first_non_finite: int | None = None

    @classmethod
    def of(cls, points: Sequence[Point], axis: Axis = "step") -> "Trace":
        """Builds a trace from one core's points. Values that all have the same step are drawn in their order."""
        if axis == "step" and len(points) > 1 and points[0][0] == points[-1][0]:
            points, axis = [(call, value) for call, (_, value) in enumerate(points, 1)], "call"
        first = next((at for at, value in points if not math.isfinite(value)), None)
        return cls(rebinned([Bin.of(*point) for point in points], 120), {0: points[-1][1]}, axis, first)

    @property
    def last(self) -> float:
        """Returns the mean of the cores' latest values."""
        values = list(self.latest.values())
        return values[0] if min(values) == max(values) else sum(value / len(values) for value in values)

    @property
    def extent(self) -> tuple[float, float] | None:
        finite = [part for part in self.bins if part.values]
        return (min(part.low for part in finite), max(part.high for part in finite)) if finite else None


class Mark(NamedTuple):
    """Marks the step at which a checkpoint, a retry or an alarm happened."""

    step: int
    kind: Literal["checkpoint", "retry", "alarm"]
