"""Passes a run's metrics on to the trackers of `--log-to`, and core 0's calls on to the notebook's own trackers.

Trackers run in the kernel, so each value is logged once. Each has its own thread, so no network call can hold up a core
or the Monitor. Each imports its library only when it is opened.
"""

import functools
import importlib.util
import itertools
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

from tpu_magic.errors import BadUsage
from tpu_magic.machine.platform import home
from tpu_magic.protocol import events as e
from tpu_magic.protocol.outcome import Run
from tpu_magic.transfer.to_cores.tracker_proxies import WANDB, replay
from tpu_magic.watch.monitor import Decision

_MOST_WAITING = 100_000


class Tracker(Protocol):
    """Takes one run's metrics."""

    # Where the metrics go, for the summary.
    place: str

    def __init__(self, run: Run, *, is_an_item: bool) -> None: ...

    def log(self, step: int, values: dict[str, float]) -> None: ...

    def close(self, status: str) -> None: ...


class TensorBoard:
    """Writes metrics as TensorBoard events. The runs of one --name share a folder, and so a curve."""

    def __init__(self, run: Run, *, is_an_item: bool) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self.place = str(home() / "tensorboard" / (run.name or run.id))
        self._writer = EventFileWriter(self.place, flush_secs=5)

    def log(self, step: int, values: dict[str, float]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in values.items()])
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))

    def close(self, status: str) -> None:
        self._writer.close()


class Wandb:
    """Logs to the notebook's wandb run, or to a new one. The step is a metric, since wandb's own may never go back."""

    def __init__(self, run: Run, *, is_an_item: bool) -> None:
        import wandb

        self._is_ours = wandb.run is None or is_an_item
        self._run: Any = wandb.run
        if self._is_ours:
            self._run = wandb.init(name=run.name or run.id, reinit="create_new", settings={"silent": True})
        self._defined: set[str] = set()
        self.place = f"the wandb run {self._run.url or self._run.dir}"

    def log(self, step: int, values: dict[str, float]) -> None:
        for name in values.keys() - self._defined:
            self._run.define_metric(name, step_metric="tpu_step")
            self._defined.add(name)
        self._run.log({**values, "tpu_step": step})

    def close(self, status: str) -> None:
        if self._is_ours:
            self._run.finish(exit_code=int(status in ("failed", "hung")))


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": Wandb}


def check_trackers(names: list[str]) -> None:
    for name in names:
        if importlib.util.find_spec(name) is None:
            raise BadUsage(f"--log-to {name} needs that package. Run `%pip install {name}` first.")


class _TrackerThread:
    """Makes the calls to one tracker in order, and turns its first failure into a notice."""

    def __init__(self, recipient: str, notices: deque[str]) -> None:
        self._recipient, self._notices = recipient, notices
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._has_failed = False
        self._thread = threading.Thread(target=self._work, name="tpu_magic-tracker", daemon=True)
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


class TrackerForwarder:
    """Feeds the trackers of one run. Its lines for the summary are in `notices`."""

    def __init__(
        self, run: Run, remote: Mapping[Hashable, Any], namespace: Mapping[str, Any], mask: Callable[[str], str]
    ) -> None:
        self._run, self._remote, self._namespace, self._mask = run, remote, namespace, mask
        self.notices: deque[str] = deque()
        self._threads: dict[str, _TrackerThread] = {}
        self._names: list[str] = []
        self._open: dict[str, Tracker] = {}
        self._sent: set[str] = set()
        # The steps that earlier attempts and runs have made.
        self._offset = 0

    def _thread(self, recipient: str) -> _TrackerThread:
        if recipient not in self._threads:
            self._threads[recipient] = _TrackerThread(recipient, self.notices)
        return self._threads[recipient]

    def open(self, names: list[str], *, is_an_item: bool) -> None:
        def open_one(name: str) -> None:
            self._open[name] = tracker = TRACKERS[name](self._run, is_an_item=is_an_item)
            self.notices.append(f"The metrics go to {tracker.place}.")

        self._names = list(dict.fromkeys(names))
        for name in self._names:
            self._thread(name).add(open_one, name)

    def absorb(self, decision: Decision) -> None:
        for _, event in decision.events:
            if isinstance(event, e.Forwarded):
                self._thread("the notebook's tracker or trial").add(self._replay, event)
            elif isinstance(event, e.Checkpointed) and event.is_resumed:
                self._offset += event.series_steps
        self._send([point[:3] for point in decision.points])

    def end_attempt(self) -> None:
        """Sends the metrics that core 0 has not logged. Only at the end is it known whose curve counts for them."""
        self._send([(n, *p) for n, points in self._run.metrics.items() if n not in self._sent for p in points])
        self._offset, self._sent = 0, set()

    def _send(self, points: list[tuple[str, int, float]]) -> None:
        if self._names and points:
            self._sent.update(name for name, _, _ in points)
            points = [(self._mask(name), step, value) for name, step, value in points]
            for name in self._names:
                self._thread(name).add(self._log, name, points, self._offset)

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
            self._thread(name).add(lambda name: self._open[name].close(self._run.status), name)
        for thread in self._threads.values():
            thread.close(has_waited_enough)
