"""Follows one slot of the board over time."""

import operator
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.protocol.frames import Frame, Stack
from tpu_magic.protocol.report import Reading, SlotReport
from tpu_magic.protocol.snapshot import Call, Core, EarlyRead, Progress, TimeSpent
from tpu_magic.watch.speech import Speech

_NO_TIME = TimeSpent()
_progress_of = operator.itemgetter(*b.PROGRESS)
_RATE_WINDOW = 10.0
_STALE_COMPILE = 5.0
_MOST_BARS = 6
_MOST_EARLY_READS = 256
# Shares of one CPU. A whole process needs more, since the runtime's own threads may poll.
_BUSY_THREAD = 0.025
_BUSY_PROCESS = 0.15
# Above what our own agent writes.
_PROCESS_BYTES_PER_SECOND = 16 * 1024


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
    """What the reports so far say about one slot. Times are those of the Monitor."""

    def __init__(self) -> None:
        self.latest = SlotReport((0,) * b.LEDGER)
        self.ledger: Sequence[int] = ()
        self.moved_at = self.spoke_at = self.active_at = self.beat_at = 0.0
        self._counters: tuple[int, ...] = ()
        self._heartbeat = 0
        self._steps, self._batches, self._samples = Rate(), Rate(), Rate()
        self._bars: dict[str, tuple[Progress, Rate]] = {}
        self.reading: Reading | None = None
        self.thread_busy = False
        self.stack: Stack = ()
        self.helper_stacks: tuple[Stack, ...] = ()
        self.dumped = e.StacksDumped()
        self.last_words: Frame | None = None
        self.peak_ram = 0
        self.speech = Speech()
        self.early_reads: tuple[EarlyRead, ...] = ()
        self.clash: Call | None = None
        # Whether two readings have been compared since its last progress.
        self._is_measured = False

    @property
    def slot(self) -> Sequence[int]:
        return self.latest.counters

    def update(self, now: float, report: SlotReport) -> bool:
        """Whether the core has made progress, or printed what counts as that."""
        self.latest, slot = report, report.counters
        counters = _progress_of(slot)
        moved, self._counters = counters != self._counters, counters
        if moved:
            self.moved_at, self.reading, self.thread_busy = now, None, False
            self.dumped, self.ledger, self._is_measured = e.StacksDumped(), (), False
        if is_beating := moved or slot[b.HEARTBEAT] != self._heartbeat:
            self._heartbeat, self.beat_at = slot[b.HEARTBEAT], now
        if slot[b.STAGE] == b.Stage.RUNNING:
            self._steps.update(now, slot[b.STEPS])
            self._batches.update(now, slot[b.BATCH])
            self._samples.update(now, slot[b.TRAINED_SAMPLES if slot[b.STEPS] else b.SAMPLES])
        if report.reading:
            self.observe(now, report.reading)
        self.speech.update(now, report, is_beating)
        has_worked = self.active_at > self.spoke_at or not self._is_measured
        if spoke := self.speech.has_news or (self.speech.has_repeated and has_worked):
            self.spoke_at = now
        self.ledger, self.peak_ram = report.ledger or self.ledger, max(self.peak_ram, report.ram)
        return moved or spoke

    def observe(self, now: float, reading: Reading) -> None:
        if earlier := self.reading:
            span, self._is_measured = reading.at - earlier.at, True
            self.thread_busy = reading.thread_cpu - earlier.thread_cpu > _BUSY_THREAD * span
            # A helper that only keeps a log says nothing about a core that is not waiting for it.
            by_programs = abs(reading.program_bytes - earlier.program_bytes)
            is_awaited = reading.waits_for_program or reading.polls != earlier.polls
            if (
                self.thread_busy
                or by_programs > (0 if is_awaited else _PROCESS_BYTES_PER_SECOND * span)
                or reading.thread_bytes > earlier.thread_bytes
                or reading.marks != earlier.marks
                or reading.children_cpu - earlier.children_cpu > _BUSY_THREAD * span
                or reading.process_cpu - earlier.process_cpu > _BUSY_PROCESS * span
                or reading.process_bytes - earlier.process_bytes > _PROCESS_BYTES_PER_SECOND * span
            ):
                self.active_at = now
            # It dips while a line is counted and not yet written.
            reading = replace(reading, thread_bytes=max(reading.thread_bytes, earlier.thread_bytes))
            # A thread that waits for the GIL wakes 200 times a second, so being awake alone ends no wait.
            if reading.waits_for_lock is None and not self.thread_busy:
                reading = replace(reading, waits_for_lock=earlier.waits_for_lock)
        self.reading = reading

    def note_read(self, read: EarlyRead) -> None:
        self.early_reads = (*self.early_reads, read)[-_MOST_EARLY_READS:]

    def update_bar(self, now: float, name: str, progress: Progress | None) -> None:
        if progress is None:
            self._bars.pop(name, None)
            return
        rate = self._bars[name][1] if name in self._bars else Rate()
        rate.update(now, progress.done)
        self._bars[name] = (progress, rate)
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

    def view(
        self,
        now: float,
        rank: int | None,
        ledger: tuple[Call, ...] = (),
        status: str = "",
        spent: TimeSpent = _NO_TIME,
        host: int | None = None,
    ) -> Core:
        slot, reading = self.slot, self.reading
        stopped = bool(reading and reading.stopped)
        stack = self.dumped.own or self.stack
        progress, rate = self._progress(), self._steps.value
        # After a stop, or a pause of several steps, a forecast would be a guess.
        running = slot[b.STAGE] == b.Stage.RUNNING
        paused = running and now - self.moved_at > max(3, 3 / (rate or 1))
        if progress and (paused or not running):
            progress = replace(progress, eta=None)
        return Core(
            rank=rank,
            pid=slot[b.PID],
            host=host,
            time_spent=spent,
            stage=b.Stage(slot[b.STAGE]),
            wait=slot[b.WAIT],
            steps=slot[b.STEPS],
            rate=0 if paused else rate,
            sample_rate=0 if paused else self._samples.value,
            own_step_time=slot[b.OWN_STEP_NS] / 1e9,
            progress=progress,
            # A frozen agent cannot say that a compile is over. Then it lasts as long as there is work.
            compiling=slot[b.COMPILING] > 0 and now - max(self.beat_at, self.active_at) < _STALE_COMPILE,
            patience=slot[b.PATIENCE_MS] / 1000,
            since_progress=now - self.moved_at,
            since_output=now - max(self.moved_at, self.spoke_at),
            since_activity=now - max(self.moved_at, self.spoke_at, self.active_at),
            thread_busy=self.thread_busy,
            since_heartbeat=now - self.beat_at,
            stopped=stopped,
            is_paused=bool(slot[b.PAUSED]),
            waits_for_lock=bool(reading and reading.waits_for_lock),
            batches=slot[b.BATCHES],
            split_rows=slot[b.SPLIT_ROWS],
            calls=slot[b.CALLS],
            collectives=slot[b.COLLECTIVES],
            reruns=slot[b.RERUNS],
            doubts=slot[b.DOUBTS],
            early_reads=self.early_reads,
            clash=self.clash,
            stack=(self.last_words,) if stopped and self.last_words else stack,
            helper_stacks=self.dumped.workers + self.helper_stacks,
            peak_ram=self.peak_ram,
            workers=slot[b.LOADER_WORKERS],
            hbm_used=slot[b.HBM_USED],
            hbm_limit=slot[b.HBM_LIMIT],
            ledger=ledger,
            status=status,
            ram=self.latest.ram,
            worker_ram=self.latest.children_ram,
        )
