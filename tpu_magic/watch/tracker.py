"""Follows one slot of the board over time."""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import Any

from tpu_magic.watch.activity import Reading
from tpu_magic.watch.snapshot import Core, Progress
from tpu_magic.wire import board as b
from tpu_magic.wire.frames import Frame, Stack

_RATE_WINDOW = 10.0
_MOST_BARS = 6


class Rate:
    """How fast a counter has risen lately. A counter that starts again keeps its speed."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque()
        self._last = self._total = 0.0

    def update(self, now: float, count: float) -> None:
        # Only rises are sampled, so neither the start-up nor a hang drags the speed down.
        if count == self._last:
            return
        self._total += count - self._last if count >= self._last else count
        self._last = count
        self._samples.append((now, self._total))
        while len(self._samples) > 2 and self._is_stale(now):
            self._samples.popleft()

    def _is_stale(self, now: float) -> bool:
        age, slow = now - self._samples[0][0], self._total - self._samples[1][1] < 2
        return age > _RATE_WINDOW * (6 if slow else 1)

    @property
    def value(self) -> float:
        if len(self._samples) < 2 or self._samples[-1][0] == self._samples[0][0]:
            return 0.0
        (start, first), (end, last) = self._samples[0], self._samples[-1]
        return (last - first) / (end - start)

    def eta(self, progress: Progress) -> Progress:
        if not progress.total or not self.value:
            return progress
        return replace(progress, eta=max(0, progress.total - progress.done) / self.value)


class Tracker:
    def __init__(self, slot: memoryview) -> None:
        self.slot = slot
        self.moved_at = self.spoke_at = self.active_at = self.beat_at = 0.0
        self._counters: tuple[int, ...] = ()
        self._heartbeat = 0
        self._steps, self._batches = Rate(), Rate()
        self._bars: dict[str, tuple[Progress, Rate]] = {}
        self.reading: Reading | None = None
        self.thread_busy = False
        self.stack: Stack = ()
        self.helper_stacks: tuple[Stack, ...] = ()
        self.dumped: Stack = ()
        self.worker_stacks: tuple[Stack, ...] = ()
        self.last_words: Frame | None = None
        self.peak_ram = 0

    def update(self, now: float, spoke: bool) -> bool:
        """Whether the core has made progress."""
        slot = self.slot
        fields = (b.PID, b.STAGE, b.STEPS, b.TICKS, b.COLLECTIVES, b.COMPILES, b.COMPILING)
        counters = tuple(slot[field] for field in fields)
        moved, self._counters = counters != self._counters, counters
        if moved:
            self.moved_at, self.reading, self.thread_busy = now, None, False
            self.dumped = self.worker_stacks = ()
        if spoke:
            self.spoke_at = now
        if moved or slot[b.HEARTBEAT] != self._heartbeat:
            self._heartbeat, self.beat_at = slot[b.HEARTBEAT], now
        if slot[b.STAGE] == b.Stage.RUNNING:
            self._steps.update(now, slot[b.STEPS])
            self._batches.update(now, slot[b.BATCH])
        return moved or spoke

    def observe(self, reading: Reading) -> None:
        if self.reading:
            self.thread_busy = reading.thread_busy_since(self.reading)
            if reading.active_since(self.reading):
                self.active_at = reading.at
        self.reading = reading

    def update_bar(self, now: float, event: dict[str, Any]) -> None:
        if event.get("closed"):
            self._bars.pop(event["id"], None)
            return
        rate = self._bars[event["id"]][1] if event["id"] in self._bars else Rate()
        rate.update(now, event["done"])
        self._bars[event["id"]] = (
            Progress(event["done"], event["total"], event["label"], event["note"]),
            rate,
        )
        if len(self._bars) > _MOST_BARS:
            del self._bars[next(iter(self._bars))]

    def bars(self) -> list[Progress]:
        return [rate.eta(bar) for bar, rate in self._bars.values()]

    def _progress(self) -> Progress | None:
        slot = self.slot
        if slot[b.TOTAL_STEPS]:
            return self._steps.eta(Progress(slot[b.STEPS], slot[b.TOTAL_STEPS], "step"))
        if slot[b.BATCHES]:
            return self._batches.eta(Progress(slot[b.BATCH], slot[b.BATCHES], "batch"))
        return next((replace(bar, label="") for bar in self.bars() if bar.total), None)

    def view(self, now: float, rank: int | None, **measured: Any) -> Core:
        slot, reading = self.slot, self.reading
        stopped = bool(reading and reading.stopped)
        stack = self.dumped or self.stack
        progress, rate = self._progress(), self._steps.value
        # After a stop, or a pause of several steps, a forecast would be a guess.
        running = slot[b.STAGE] == b.Stage.RUNNING
        paused = running and now - self.moved_at > max(3, 3 / (rate or 1))
        if progress and (paused or not running):
            progress = replace(progress, eta=None)
        return Core(
            rank=rank,
            pid=slot[b.PID],
            stage=b.Stage(slot[b.STAGE]),
            wait=slot[b.WAIT],
            steps=slot[b.STEPS],
            rate=0 if paused else rate,
            own_step_time=slot[b.OWN_STEP_NS] / 1e9,
            progress=progress,
            compiling=slot[b.COMPILING] > 0,
            patience=slot[b.PATIENCE_MS] / 1000,
            stalled=now - self.moved_at,
            quiet=now - max(self.moved_at, self.spoke_at),
            idle=now - max(self.moved_at, self.spoke_at, self.active_at),
            thread_busy=self.thread_busy,
            silent_heart=now - self.beat_at,
            stopped=stopped,
            waits_for_lock=bool(reading and reading.waits_for_lock),
            collectives=slot[b.COLLECTIVES],
            stack=(self.last_words,) if stopped and self.last_words else stack,
            helper_stacks=self.worker_stacks + self.helper_stacks,
            peak_ram=self.peak_ram,
            workers=slot[b.LOADER_WORKERS],
            hbm_used=slot[b.HBM_USED],
            hbm_limit=slot[b.HBM_LIMIT],
            **measured,
        )
