"""Puts the reports of a launch together into snapshots."""

from collections import deque

from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.protocol.job import Layout, Mode
from tpu_magic.protocol.report import Report
from tpu_magic.protocol.snapshot import Call, Core, Snapshot, TimeSpent
from tpu_magic.protocol.traces import Mark
from tpu_magic.watch.curves import Curves
from tpu_magic.watch.forecasts import EndForecast, RamTrend
from tpu_magic.watch.lines import Line
from tpu_magic.watch.output import Output
from tpu_magic.watch.spending import Spending
from tpu_magic.watch.traces import Traces
from tpu_magic.watch.tracker import Tracker

_MOST_CALLS = 100_000


class Picture:
    """All that is known of the cores by now. It judges nothing."""

    def __init__(self, layout: Layout, mode: Mode, traces: Traces) -> None:
        self.layout, self._mode, self._bodies = layout, mode, layout.bodies
        self.trackers = [Tracker() for _ in range(layout.cores + layout.hosts)]
        self.curves, self._traces = Curves(), traces
        traces.begin_attempt()
        self._spending, self._forecast, self._ram = Spending(len(self.trackers)), EndForecast(), RamTrend()
        # Once the cell has its ending. What follows is none of its time.
        self.ended_ns = 0
        self._output = Output(layout.cores, len(self.trackers))
        # On each host.
        self._spawned = layout.host_cores if mode == "cores" else 0
        self._calls: dict[int, Call] = {}
        self._now = self._progress_at = self._longest_gap = 0.0
        self._free: deque[tuple[float, int]] = deque(maxlen=4)

    def rank(self, slot: int) -> int | None:
        if (slot := slot % len(self.trackers)) in self._bodies:
            is_ranked = self._mode == "spmd" or (self._mode == "single" and self.layout.hosts > 1)
            return self.layout.host_of(slot) if is_ranked else None
        counters = self.trackers[slot].slot
        return counters[b.RANK] if counters[b.STAGE] else slot

    def outline(self, slot: int) -> Core:
        """Enough to name it."""
        return Core(self.rank(slot), host=self._host(slot))

    def _host(self, slot: int) -> int | None:
        return self.layout.host_of(slot) if self.layout.hosts > 1 else None

    def _shown_slots(self) -> list[int]:
        spawned = (slot for slot in range(self.layout.cores) if slot % self.layout.host_cores < self._spawned)
        return sorted(spawned, key=lambda slot: self.rank(slot) or 0) or list(self._bodies)

    def update(self, report: Report, now: float) -> None:
        seconds, self._now = now - self._now, now
        # A compile, or a block of tpu.patience, says nothing of how long other pauses may be.
        is_excused = any(
            tracker.slot[b.COMPILING] or tracker.slot[b.PATIENCE_MS] or tracker.slot[b.COMPILES] != new[b.COMPILES]
            for tracker, new in zip(self.trackers, (slot.counters for slot in report.slots), strict=True)
        )
        moved = [tracker.update(now, slot) for tracker, slot in zip(self.trackers, report.slots, strict=True)]
        self._spending.update(seconds, [tracker.slot for tracker in self.trackers], any(moved))
        if any(moved):
            if not is_excused and any(tracker.slot[b.STEPS] for tracker in self.trackers):
                self._longest_gap = max(self._longest_gap, now - self._progress_at)
            self._progress_at = now
        if not report.sees_activity:  # a core that may be working is not taken for asleep
            for tracker in self.trackers:
                tracker.active_at = now
        for slot, event in report.events:
            self._absorb(self.trackers[slot], event)

    def _absorb(self, tracker: Tracker, event: e.Event) -> None:
        match event:
            case e.CallNamed() if len(self._calls) < _MOST_CALLS:
                self._calls[event.id] = event.call
            case e.ReadEarly():
                tracker.note_read(event.read)
            case e.Clashed():
                tracker.clash = event.call
            case e.StacksSeen():
                tracker.stack, tracker.helper_stacks = event.own, event.helpers
            case e.StacksDumped():
                tracker.dumped = event
            case e.BarMoved():
                tracker.update_bar(self._now, event.id, event.progress)
            case e.LookedAhead():
                compiling = tracker.slot[b.COMPILE_NS] / self.layout.threads / 1e9
                self._forecast.update(self._now - compiling - self._spending.hung, event.outlook)
            case e.LastWords():
                tracker.last_words = event.site
            case e.RamUsed():
                tracker.peak_ram = max(tracker.peak_ram, event.size)
            case e.Spawned():
                self._spawned = max(self._spawned, event.cores)
                for core in self.trackers:
                    core.early_reads = ()

    def note_hang(self) -> None:
        """It lasts from the last progress to the next."""
        self._spending.is_hung = True
        steps = max(tracker.slot[b.STEPS] + tracker.slot[b.RESUMED_STEPS] for tracker in self.trackers)
        self._traces.mark(Mark(steps, "alarm"))

    def plot(self, report: Report) -> list[tuple[str, int, float, bool]]:
        """Returns core 0's new points."""
        added = []
        if stepping := next((slot.counters for slot in report.slots if slot.counters[b.STEPS]), None):
            self._traces.note_training_from(stepping[b.RESUMED_STEPS])
        for slot, event in report.events:
            resumed = report.slots[slot].counters[b.RESUMED_STEPS]
            if isinstance(event, e.Checkpointed) and not event.is_resumed:
                self._traces.mark(Mark(resumed + event.own_steps, "checkpoint"))
            elif isinstance(event, e.Plotted):
                rank = self.rank(slot) or 0
                for name, step, value, logged in event.points:
                    self._traces.add(rank, name, resumed + step, value, logged)
                    if self.curves.add(rank, name, step, value, logged) and rank == 0:
                        added.append((name, step, value, logged))
        return added

    def read_output(self, report: Report, final: bool) -> None:
        for slot, written in enumerate(report.slots):
            self._output.feed(slot, self.rank(slot), written, self._now, final)

    def take_lines(self, final: bool) -> dict[str, list[Line]]:
        cores = [rank for slot in self._shown_slots() if (rank := self.rank(slot)) is not None]
        is_over = all(self.trackers[body].slot[b.STAGE] != b.Stage.SPAWNING for body in self._bodies)
        return self._output.take(self._now, cores, cores_over=final or is_over)

    def snapshot(self, report: Report) -> Snapshot:
        free = report.memory.available if report.memory else 0
        self._free.append((self._now, free))
        span = self._now - self._free[0][0]
        shown = self._shown_slots()
        first = self.trackers[shown[0]].slot
        now_ns = self.ended_ns or report.now_ns
        spent = self._time_spent(shown, now_ns)
        is_still = all(self._now - tracker.moved_at > 0.5 for tracker in self.trackers)
        views = {slot: self._view(slot, spent.get(slot, TimeSpent()), is_still) for slot in {*shown, *self._bodies}}
        body, *other_bodies = (views[slot] for slot in self._bodies)
        self._ram.update(self._now, report.ram)
        bars = next(filter(None, (self.trackers[slot].bars() for slot in (*shown, *self._bodies))), [])
        return Snapshot(
            elapsed=self._now,
            cores=tuple(views[slot] for slot in shown),
            body=body,
            other_bodies=tuple(other_bodies),
            ram=report.ram,
            memory=report.memory,
            ram_growth=max(0, self._free[0][1] - free) / span if span else 0,
            longest_gap=self._longest_gap,
            ram_trend=self._ram.growth,
            ram_trace=self._ram.trace,
            traces=self._traces.all(),
            marks=tuple(self._traces.marks),
            outlook=self._forecast.outlook(),
            bars=tuple(bars),
            start_up=(min(first[b.STARTED_NS] or now_ns, now_ns) - report.launched_ns) / 1e9,
            compiles=first[b.COMPILES],
            cache_hits=first[b.CACHE_HITS],
        )

    def _time_spent(self, shown: list[int], now_ns: int) -> dict[int, TimeSpent]:
        slots = {at: self.trackers[at].slot for at in shown}
        running = {at: max(0, now_ns - (slot[b.STARTED_NS] or now_ns)) / 1e9 for at, slot in slots.items()}
        # Cores of one process compile at the same time, and share one timer.
        compiling = {at: slot[b.COMPILE_NS] / self.layout.threads / 1e9 for at, slot in slots.items()}
        return self._spending.of(running, compiling)

    def _view(self, slot: int, spent: TimeSpent, is_still: bool) -> Core:
        tracker, ledger = self.trackers[slot], tuple[Call, ...]()
        if is_still and self._calls.keys() >= {*tracker.ledger}:
            ledger = tuple(map(self._calls.__getitem__, tracker.ledger))
        return tracker.view(self._now, self.rank(slot), ledger, self._output.status(slot), spent, self._host(slot))
