"""Passes a run's metrics, and the calls that core 0 forwards, on to trackers. None of them can hold up the run."""

import functools
import importlib.util
import itertools
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from tpu_magic.errors import BadUsage
from tpu_magic.protocol import events as e
from tpu_magic.protocol.outcome import Run
from tpu_magic.run.trackers import TRACKERS, Tracker
from tpu_magic.transfer.remote import WANDB, replay
from tpu_magic.watch.monitor import Decision

_MOST_WAITING = 100_000


def check_trackers(names: list[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise BadUsage(f"--log-to {name} needs that package. Run `%pip install {name}` first.")


class _Courier:
    """A thread for one recipient."""

    def __init__(self, recipient: str, notices: deque[str]) -> None:
        self._recipient, self._notices = recipient, notices
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._has_failed = False
        self._thread = threading.Thread(target=self._work, name="tpu_magic-relay", daemon=True)
        self._thread.start()

    def _fail(self, why: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            self._notices.append(f"Not everything reached {self._recipient}, and the run went on. {why}")

    def add(self, task: Callable[..., None], *args: Any) -> None:
        if self._tasks.qsize() < _MOST_WAITING:
            self._tasks.put(functools.partial(task, *args))
        else:
            self._fail("It does not keep up.")

    def _work(self) -> None:
        while task := self._tasks.get():
            try:
                task()
            except Exception as error:  # whatever another library raises
                self._fail(f"{type(error).__name__}: {error}")

    def close(self, has_waited_enough: Callable[[], bool]) -> None:
        self._tasks.put(None)
        while self._thread.is_alive() and not has_waited_enough():
            self._thread.join(0.1)
        if self._thread.is_alive():
            self._fail("It had not finished when the run ended.")


class Relay:
    """One run's. What it has to say for the summary is in `notices`."""

    def __init__(
        self, run: Run, remote: Mapping[Hashable, Any], namespace: Mapping[str, Any], mask: Callable[[str], str]
    ) -> None:
        self._run, self._remote, self._namespace, self._mask = run, remote, namespace, mask
        self.notices: deque[str] = deque()
        self._couriers: dict[str, _Courier] = {}
        self._names: list[str] = []
        self._open: dict[str, Tracker] = {}
        self._sent: set[str] = set()
        # The steps that earlier attempts and runs have made.
        self._offset = 0

    def _courier(self, recipient: str) -> _Courier:
        if recipient not in self._couriers:
            self._couriers[recipient] = _Courier(recipient, self.notices)
        return self._couriers[recipient]

    def open(self, names: list[str], *, is_an_item: bool) -> None:
        def open_one(name: str) -> None:
            self._open[name] = tracker = TRACKERS[name](self._run, is_an_item=is_an_item)
            self.notices.append(f"The metrics go to {tracker.place}.")

        self._names = list(dict.fromkeys(names))
        for name in self._names:
            self._courier(name).add(open_one, name)

    def absorb(self, decision: Decision) -> None:
        for _, event in decision.events:
            if isinstance(event, e.Forwarded):
                self._courier("the notebook's tracker or trial").add(self._replay, event)
            elif isinstance(event, e.Checkpointed) and event.is_resumed:
                self._offset += event.series_steps
        self._send([point[:3] for point in decision.points])

    def end_attempt(self) -> None:
        """What only another core has logged is known to be the one curve of its name only now."""
        self._send([(n, *p) for n, points in self._run.metrics.items() if n not in self._sent for p in points])
        self._offset, self._sent = 0, set()

    def _send(self, points: list[tuple[str, int, float]]) -> None:
        if self._names and points:
            self._sent.update(name for name, _, _ in points)
            points = [(self._mask(name), step, value) for name, step, value in points]
            for name in self._names:
                self._courier(name).add(self._log, name, points, self._offset)

    def _log(self, tracker: str, points: list[tuple[str, int, float]], offset: int) -> None:
        for step, same in itertools.groupby(points, key=lambda point: point[1]):
            values: dict[str, float] = {}
            for name, _, value in same:
                if name in values:  # logged again with no step between
                    self._open[tracker].log(step + offset, values)
                    values = {}
                values[name] = value
            self._open[tracker].log(step + offset, values)

    def _replay(self, event: e.Forwarded) -> None:
        target = sys.modules[WANDB] if event.target == WANDB else self._remote[event.target]
        replay(target, event.method, *event.arguments.open(self._namespace))

    def close(self, has_waited_enough: Callable[[], bool]) -> None:
        for name in self._names:
            self._courier(name).add(lambda name: self._open[name].close(self._run.status), name)
        for courier in self._couriers.values():
            courier.close(has_waited_enough)
