"""Warns of a core that holds the others back, and of faults in the values that the cores send to be plotted."""

import math
from collections import Counter
from collections.abc import Iterator

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.protocol import events as e
from tpu_magic.protocol.report import Report
from tpu_magic.protocol.snapshot import Snapshot, doing, ranks

_TIMES_SLOWER = 2
# Below this, a difference is the scheduler's doing as likely as the code's.
_SECONDS_SLOWER = 0.08


def find_straggler(snapshot: Snapshot) -> Diagnosis | None:
    """Finds a slow core. All make the same steps a second, so this compares the time that each spends not waiting."""
    paces = sorted(core.own_step_time for core in snapshot.cores)
    if len(paces) < 2 or not paces[0]:
        return None
    usual = paces[(len(paces) - 1) // 2]
    slow = [core for core in snapshot.cores if core.own_step_time > max(usual * _TIMES_SLOWER, usual + _SECONDS_SLOWER)]
    if not slow:
        return None
    message = (
        f"{doing(slow, 'needs', 'need')} {paces[-1] * 1000:.0f} ms of its own for each step, "
        f"where the others need {usual * 1000:.0f} ms and then wait."
    )
    return finding("straggler", message, cores=ranks(slow))


class PlotWatch:
    """Watches one cell's plotted values for a loss that is not finite, and for names that only some cores log."""

    def __init__(self) -> None:
        self._has_warned = False
        self._cores_logging: Counter[str] = Counter()

    def update(self, report: Report) -> Iterator[e.Event]:
        for _, event in report.events:
            if isinstance(event, e.LoggedPending):
                self._cores_logging[event.name] += 1
            for name, step, value, logged in event.points if isinstance(event, e.Plotted) else ():
                # Other names, such as `best_loss`, may well start at infinity.
                if not math.isfinite(value) and (name == "loss" or not logged) and not self._has_warned:
                    self._has_warned = True
                    yield e.Warned(finding("nan-loss", f"The {name} was first {value} at step {step:,}."))

    def closing_remarks(self, cores: int) -> Iterator[e.Event]:
        if names := [name for name, count in self._cores_logging.items() if count < cores]:
            yield e.Notice(
                f"Only some cores gave tpu.log {', '.join(names)} before the step's sync. A value that is computed "
                "just for the log gives those cores a graph of their own; log it on every core."
            )
