"""Collects values to plot, without adding a graph execution or making the training thread wait.

A tensor is only held until the step's own sync computes it; another thread then fetches it. Every core
holds the loss at every step, since a graph with one output more or less would be compiled anew.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable
from numbers import Real
from typing import TYPE_CHECKING, Any

from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e

if TYPE_CHECKING:
    from tpu_magic.worker.seat import Seat

_MOST_LOSSES = 4
# Bounds the memory that is held while the device is stuck.
_BACKLOG = 20_000


# The name, the step, the value, and whether tpu.log gave it. Plain tuples, since each step makes one.
_Point = tuple[str, int, Any, bool]


class Scalars:
    """One core's values, from the moment they are held until they are published."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._waiting: dict[Hashable, _Point] = {}
        self._computed: deque[tuple[_Point, int]] = deque(maxlen=_BACKLOG)
        self._loss_names: dict[Hashable, str] = {}
        self._changed_in_place: set[str] = set()
        self._fetching = threading.Lock()

    @property
    def has_loss(self) -> bool:
        return bool(self._loss_names)

    def hold_loss(self, site: Hashable, loss: Any) -> None:
        """Each place that calls backward() gets a curve, as a GAN needs."""
        name = self._loss_names.get(site)
        if name is None:
            count = len(self._loss_names)
            if count == _MOST_LOSSES:
                return
            name = self._loss_names[site] = f"loss {count + 1}" if count else "loss"
        self._waiting[site] = (name, self._seat.slot[b.STEPS] + 1, loss, False)

    def log(self, name: str, value: Any) -> None:
        if not isinstance(value, Real) and not _has_one_element(value):
            shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
            raise TypeError(
                f"tpu.log({name}=...) takes a number or a tensor with one element, not a "
                f"{type(value).__name__}{shape}. Reduce it first, for example with .mean()."
            )
        # The kernel cannot load a subclass of str that only the cell has.
        name, step = str.__str__(name), self._seat.slot[b.STEPS]
        self._seat.slot[b.TICKS] += 1
        if self._seat.runtime.is_on_device(value):
            held = value.detach().clone() if name in self._changed_in_place else value
            self._waiting[name] = (name, step, held, True)
        else:
            number = value.item() if hasattr(value, "item") else value
            self._computed.append(((name, step, float(number), True), 0))

    def release(self) -> None:
        """Everything that is held has been sent to the device."""
        if self._waiting:
            points, self._waiting = self._waiting, {}
            for point in points.values():
                _, _, value, logged = point
                if logged or self._seat.rank == 0:
                    self._computed.append((point, _version(value)))

    def publish(self) -> None:
        """Waits for the device, so it is not for the training thread until the cell is over."""
        with self._fetching:
            points = []
            for _ in range(len(self._computed)):
                (name, step, value, logged), version = self._computed.popleft()
                if _version(value) == version:
                    points.append((name, step, value, logged))
                else:
                    self._changed_in_place.add(name)
            numbers = self._seat.runtime.fetch_computed([value for _, _, value, _ in points])
            fetched = zip(points, numbers, strict=True)
            rows = [(name, step, number, logged) for (name, step, _, logged), number in fetched if number is not None]
            if rows:
                self._seat.emit(e.Plotted(rows))


def _has_one_element(value: Any) -> bool:
    return hasattr(value, "item") and all(length == 1 for length in getattr(value, "shape", (0,)))


def _version(value: Any) -> int:
    try:
        return 0 if type(value) is float else int(value._version)
    except RuntimeError:  # a tensor from inference mode
        return 0
