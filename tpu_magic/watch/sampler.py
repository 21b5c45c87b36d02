"""Reads an attempt's board, events, output and processes, and makes snapshots of them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from tpu_magic.host.dumps import can_dump, request_dump
from tpu_magic.host.memory import MemoryGauge
from tpu_magic.watch.activity import read_activity
from tpu_magic.watch.lines import Line
from tpu_magic.watch.output import OutputReader
from tpu_magic.watch.series import Curves
from tpu_magic.watch.snapshot import Call, Core, Snapshot
from tpu_magic.watch.tracker import Tracker
from tpu_magic.watch.tree import ProcessTree
from tpu_magic.wire import board as b
from tpu_magic.wire.channels import DUMP_SIGNAL, Channels, EventReader, Tail
from tpu_magic.wire.frames import Frame, Stack, as_stack, user_line
from tpu_magic.wire.job import Job

_RAM_EVERY = 0.5
_ACTIVITY_EVERY = 1.0
_CHART_POINTS = 150
_MOST_CALLS = 100_000


class Sampler:
    def __init__(self, job: Job, channels: Channels, log: Callable[[int | None, bytes], None]) -> None:
        self._job, self._created_ns = job, time.monotonic_ns()
        self.board = b.Board(channels.board)
        self._events = EventReader(channels.events)
        self._dumps = [Tail(streams.dumps) for streams in channels.streams]
        self.output = OutputReader(channels, log)
        self.trackers = [Tracker(slot) for slot in self.board.slots]
        self.curves = Curves()
        self.gauge = MemoryGauge()
        self._tree: ProcessTree | None = None
        self._body = job.layout.cores
        self._spawned = job.layout.cores if job.mode == "cores" else 0
        self._calls: dict[int, Call] = {}
        self._now = self._progress_at = self._longest_gap = 0.0
        self._ram_at = self._activity_at = 0.0
        self._free: deque[tuple[float, int]] = deque(maxlen=4)

    def follow(self, job_pid: int) -> None:
        self._tree = ProcessTree(job_pid)

    def rank(self, slot: int) -> int | None:
        if slot == self._body:
            return 0 if self._job.mode == "spmd" else None
        return self.board.slots[slot][b.RANK] if self.board.slots[slot][b.STAGE] else slot

    def shown_slots(self) -> list[int]:
        return sorted(range(self._spawned), key=lambda slot: self.rank(slot) or 0) or [self._body]

    def read_events(self) -> list[dict[str, Any]]:
        return self._events.read()

    def poll(self, now: float, *, final: bool = False) -> None:
        self._now = now
        moved = [
            tracker.update(now, self.output.read(slot, self.rank(slot), now, final))
            for slot, tracker in enumerate(self.trackers)
        ]
        if any(moved):
            if any(tracker.slot[b.STEPS] for tracker in self.trackers):
                self._longest_gap = max(self._longest_gap, now - self._progress_at)
            self._progress_at = now
        if self._tree and not final:
            if now - self._ram_at >= _RAM_EVERY:
                self.measure_ram()
            if now - self._activity_at >= _ACTIVITY_EVERY:
                self._measure_activity()

    def absorb(self, event: dict[str, Any]) -> bool:
        """Whether the event was the sampler's business."""
        tracker = self.trackers[event["slot"]]
        match event["kind"]:
            case "scalars":
                for point in event["points"]:
                    self.curves.add(self.rank(event["slot"]) or 0, *point)
            case "call":
                if len(self._calls) < _MOST_CALLS:
                    self._calls[event["id"]] = Call(event["what"], event["site"] and Frame(*event["site"]))
            case "stack":
                tracker.stack = as_stack(event["stack"])
                tracker.helper_stacks = tuple(map(as_stack, event["helpers"]))
            case "bar":
                tracker.update_bar(self._now, event)
            case "last-words":
                tracker.last_words = event["site"] and Frame(*event["site"])
            case "ram":
                tracker.peak_ram = max(tracker.peak_ram, event["size"])
            case "spawn":
                self._spawned = max(self._spawned, event["cores"])
            case _:
                return False
        return True

    def take_lines(self, *, final: bool = False) -> dict[str, list[Line]]:
        cores = [rank for slot in self.shown_slots() if (rank := self.rank(slot)) is not None]
        over = self.board.slots[self._body][b.STAGE] != b.Stage.SPAWNING
        return self.output.take(self._now, cores, cores_over=final or over)

    def pids(self) -> set[int]:
        """The job's living descendants."""
        return set(self._tree.children(self.board.slots[self._body][b.PID])) if self._tree else set()

    def _children(self, slot: int) -> list[int]:
        pids = {other[b.PID] for other in self.board.slots}
        return self._tree.children(self.board.slots[slot][b.PID], pids) if self._tree else []

    def _ram(self, slot: int) -> tuple[int, int]:
        """Of the process with its children, and of the children alone."""
        if not self._tree or not self.board.slots[slot][b.PID]:
            return 0, 0
        children = self._tree.ram(self._children(slot))
        return self._tree.ram([self.board.slots[slot][b.PID]]) + children, children

    def measure_ram(self, *, exact: bool = False) -> None:
        if self._tree:
            self._ram_at = self._now
            self._tree.refresh(self._now, exact=exact)
            for slot, tracker in enumerate(self.trackers):
                tracker.peak_ram = max(tracker.peak_ram, self._ram(slot)[0])

    def _measure_activity(self) -> None:
        self._activity_at = self._now
        for index, tracker in enumerate(self.trackers):
            slot = tracker.slot
            if slot[b.PID] and self._now - tracker.moved_at > 0.3:
                process = (slot[b.PID], slot[b.THREAD_ID], self._children(index))
                tracker.observe(read_activity(self._now, *process, slot[b.TRANSFERS]).following(tracker.reading))

    def snapshot(self) -> Snapshot:
        memory = self.gauge.read()
        self._free.append((self._now, memory.available))
        span = self._now - self._free[0][0]
        shown = self.shown_slots()
        first = self.board.slots[shown[0]]
        views = {slot: self._view(slot) for slot in {*shown, self._body}}
        bars = next(filter(None, (self.trackers[slot].bars() for slot in (*shown, self._body))), [])
        return Snapshot(
            elapsed=self._now,
            cores=tuple(views[slot] for slot in shown),
            body=views[self._body],
            ram=self._tree.ram() if self._tree else 0,
            memory=memory,
            ram_growth=max(0, self._free[0][1] - memory.available) / span if span else 0,
            longest_gap=self._longest_gap,
            metrics=self.curves.points(_CHART_POINTS),
            bars=tuple(bars),
            time_spent=self._time_spent(first),
            compiles=first[b.COMPILES],
            cache_hits=first[b.CACHE_HITS],
        )

    def _time_spent(self, slot: memoryview) -> dict[str, float]:
        now = time.monotonic_ns()
        started = slot[b.STARTED_NS] or now
        # Cores of one process compile at the same time, and share one timer.
        compiling = min(now - started, slot[b.COMPILE_NS] // self._job.layout.threads)
        spent = {"start-up": started - self._created_ns, "compiling": compiling, "waiting for data": slot[b.DATA_NS]}
        spent["training"] = max(0, now - self._created_ns - sum(spent.values()))
        return {name: nanoseconds / 1e9 for name, nanoseconds in spent.items()}

    def _view(self, index: int) -> Core:
        tracker, ledger = self.trackers[index], list[Call]()
        if all(self._now - other.moved_at > 0.5 for other in self.trackers):
            count = tracker.slot[b.COLLECTIVES]
            ids = b.read_ledger(tracker.slot, max(0, count - b.LEDGER_LENGTH), count)
            ledger = [self._calls[call] for call in ids] if self._calls.keys() >= set(ids) else []
        ram, worker_ram = self._ram(index)
        status = self.output.status(index)
        return tracker.view(
            self._now, self.rank(index), ledger=tuple(ledger), ram=ram, worker_ram=worker_ram, status=status
        )

    def dumped_stacks(self, slot: int) -> dict[int, Stack]:
        """What faulthandler has written for the slot's process since the last call."""
        pid = self.board.slots[slot][b.PID]
        tails = [tail for tail, other in zip(self._dumps, self.board.slots, strict=True) if other[b.PID] == pid]
        return self._job.sources.dumped_stacks(b"".join(t.read() for t in tails).decode(errors="replace"))

    def dig(self, heartbeat_limit: float) -> None:
        """Gets by signal the stacks that no agent can send. Only for a hang: a dump can crash a busy process."""
        frozen: dict[int, dict[int, Stack]] = {}
        for index, tracker in enumerate(self.trackers):
            slot = tracker.slot
            if not slot[b.PID] or (tracker.reading and tracker.reading.stopped):
                continue
            if self._now - tracker.beat_at > heartbeat_limit:
                if slot[b.PID] not in frozen:
                    frozen[slot[b.PID]] = self._ask(slot[b.PID], index)
                tracker.dumped = frozen[slot[b.PID]].get(slot[b.THREAD_IDENT], ())
            elif slot[b.WAIT] == b.FOR_DATA and self._now - tracker.active_at > _ACTIVITY_EVERY:
                stacks = [
                    self._ask(pid, index).get(0, ()) for pid in self._children(index)[:8] if can_dump(pid, DUMP_SIGNAL)
                ]
                tracker.worker_stacks = tuple(filter(user_line, stacks))

    def _ask(self, pid: int, slot: int) -> dict[int, Stack]:
        request_dump(pid, DUMP_SIGNAL, lambda: any(tail.has_news() for tail in self._dumps))
        return self.dumped_stacks(slot)

    def close(self) -> None:
        self.board.close()
