"""Forecasts when the run will end, and how fast its RAM grows."""

from collections import deque
from dataclasses import replace

from tpu_magic.protocol.chart_data import Bin, Trace
from tpu_magic.protocol.snapshot import LoopProgress
from tpu_magic.units import MIB
from tpu_magic.watch.metrics import Bins

# The pace is taken over two rounds of the loop, so that it includes what happens between them, or this long.
_PACE_WINDOW = 60.0
_SHORTEST_TREND, _LONGEST_TREND = 15.0, 900.0
_LEAST_GROWTH = 16 * MIB


def _starts_anew(earlier: LoopProgress, loop_progress: LoopProgress) -> bool:
    # One round of a known loop may hold several inner loops, and each counts from that round's start.
    slack = 1 if loop_progress.is_whole and loop_progress.total > 1 else 0
    return loop_progress.total != earlier.total or loop_progress.done < earlier.done - slack


class EndForecast:
    """Estimates the time left from the loops' pace. Its times leave out compiles and hangs, which will not recur."""

    def __init__(self) -> None:
        self._loop_progress: LoopProgress | None = None
        self._samples: deque[tuple[float, float]] = deque()
        self._at = 0.0

    def update(self, now: float, loop_progress: LoopProgress | None) -> None:
        earlier, samples, self._loop_progress, self._at = self._loop_progress, self._samples, loop_progress, now
        if not loop_progress or not earlier or _starts_anew(earlier, loop_progress):
            samples.clear()
        elif not samples or now - samples[-1][0] >= (now - samples[0][0]) / 100:  # the first step is not typical
            samples.append((now, loop_progress.done))
        while (
            loop_progress
            and len(samples) > 2
            and now - samples[1][0] > _PACE_WINDOW
            and loop_progress.done - samples[1][1] > 2
        ):
            samples.popleft()

    def loop_progress(self) -> LoopProgress | None:
        if (loop_progress := self._loop_progress) and self._samples:
            seconds, rounds = self._at - self._samples[0][0], loop_progress.done - self._samples[0][1]
            if seconds > 1 and rounds > 0:
                return replace(loop_progress, eta=(loop_progress.total - loop_progress.done) * seconds / rounds)
        return loop_progress


class RamTrend:
    """Detects a leak, which raises the lowest use of each stretch in turn. A peak does not, and a warm-up ever less."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, int]] = deque()
        self._bins = Bins(120)
        self.trace: Trace | None = None
        # Bytes a second; None until there is enough to go by.
        self.growth: float | None = None

    def update(self, now: float, used: int) -> None:
        recent = self._recent
        if not used or (recent and now - recent[-1][0] < max(1, min(now, _LONGEST_TREND) / 100)):
            return
        recent.append((now, used))
        self._bins.add(Bin.of(round(now), used))
        self.trace = Trace(self._bins.all(), {0: used}, "second")
        while now - recent[0][0] > min(_LONGEST_TREND, max(_SHORTEST_TREND + 2, now / 2)):
            recent.popleft()
        if (span := now - recent[0][0]) >= _SHORTEST_TREND and len(recent) >= 8:
            sizes, count = [size for _, size in recent], len(recent)
            lows = [min(sizes[count * part // 4 : count * (part + 1) // 4]) for part in range(4)]
            rises = [later - earlier for earlier, later in zip(lows, lows[1:], strict=False)]
            is_rising = sum(rises) > _LEAST_GROWTH and min(rises) > sum(rises) / 10 and rises[-1] > rises[0] * 0.7
            self.growth = sum(rises) / (span * 3 / 4) if is_rising else 0
