"""Remarks on the values that the cores send to be plotted. Pure."""

import math
from collections import Counter
from collections.abc import Iterator

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.protocol import events as e
from tpu_magic.protocol.report import Report


class PlotWatch:
    """Follows one cell's."""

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
