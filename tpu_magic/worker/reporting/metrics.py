"""Collects values to plot, without adding a graph execution or making the training thread wait.

A tensor is only held until the step's own sync computes it; another thread then fetches it. Every core
holds the loss at every step, since a graph with one output more or less would be compiled anew.
"""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Iterator
from numbers import Real
from typing import TYPE_CHECKING, Any

from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e

if TYPE_CHECKING:
    from tpu_magic.worker.core import Core

_MOST_LOSSES = 4
_MOST_NAMES_TOLD = 64
# Bounds the memory that is held while the device is stuck.
_BACKLOG = 20_000


# The name, the step, the value, whether tpu.log gave it, and its version. Plain tuples, since each step makes one.
_Point = tuple[str, int, Any, bool, int]


class Scalars:
    """Keeps one core's values to plot, from the moment they are held until they are published."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._waiting: dict[Hashable, _Point] = {}
        self._computed: deque[_Point] = deque(maxlen=_BACKLOG)
        self._loss_names: dict[Hashable, str] = {}
        self._changed_before_sync: set[str] = set()
        self._logged_pending: set[str] = set()
        # The tensors whose buffers the frozen values share, each with its version at the time.
        self._sources: dict[object, tuple[weakref.ref[Any], int]] = {}
        self._fetching = threading.Lock()
        self._logged: dict[str, float] = {}
        # A framework that accumulates gradients gives backward() so many parts of each step's loss.
        self.parts_of_a_loss, self._part = 1, 0
        self._sums: dict[tuple[str, int], float] = {}
        # The backward passes on the device, and how many of the newest losses in a row were not finite.
        self.backwards = self.non_finite_losses = 0

    @property
    def has_loss(self) -> bool:
        return bool(self._loss_names)

    def hold_loss(self, site: Hashable, loss: Any) -> None:
        """Holds a loss until the next sync. Each place that calls backward() gets a curve, as a GAN needs."""
        name, self.backwards = self._loss_names.get(site), self.backwards + 1
        if name is None:
            count = len(self._loss_names)
            if count == _MOST_LOSSES:
                return
            name = self._loss_names[site] = f"loss {count + 1}" if count else "loss"
        if self.parts_of_a_loss > 1:
            self._part = (self._part + 1) % self.parts_of_a_loss
        self._waiting[site, self._part] = (name, self._core.slot[c.STEPS] + 1, loss, False, 0)

    def log(self, name: str, value: Any) -> None:
        if not isinstance(value, Real) and not _has_one_element(value):
            shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
            raise TypeError(
                f"tpu.log({name}=...) takes a number or a tensor with one element, not a "
                f"{type(value).__name__}{shape}. Reduce it first, for example with .mean()."
            )
        # The kernel cannot load a subclass of str that only the cell has.
        name, step = str.__str__(name), self._core.slot[c.STEPS]
        self._core.slot[c.TICKS] += self._core.is_foreground()
        if not self._core.runtime.is_on_device(value):
            self._computed.append((name, step, float(value.item() if hasattr(value, "item") else value), True, 0))
        elif not self._core.runtime.is_pending(value):
            self._keep(name, step, value)
        else:
            if name not in self._logged_pending and len(self._logged_pending) < _MOST_NAMES_TOLD:
                self._logged_pending.add(name)
                self._core.emit(e.LoggedPending(name))
            held = value.detach().clone() if name in self._changed_before_sync else value
            is_another = name in self._waiting and self._waiting[name][2] is not held and len(self._waiting) < _BACKLOG
            self._waiting[object() if is_another else name] = (name, step, held, True, _version(held))

    def _keep(self, name: str, step: int, value: Any) -> None:
        frozen = self._core.runtime.freeze(value)
        self._computed.append((name, step, frozen, True, _version(frozen)))
        if frozen is not value:
            self._sources[object()] = (weakref.ref(value), _version(value))

    def is_at_risk(self) -> bool:
        """Returns whether the next sync would overwrite a value that is yet to be fetched, as `total += loss` does."""
        for source, version in list(self._sources.values()):
            if (tensor := source()) is not None and _version(tensor) != version:
                return True
        return False

    def release(self) -> None:
        """Queues the held values for fetching. Call it once they have all been sent to the device."""
        if self._waiting:
            points, self._waiting = self._waiting, {}
            for name, step, value, logged, version in points.values():
                if not logged:
                    if self._core.rank == 0:
                        self._computed.append((name, step, value, False, _version(value)))
                elif _version(value) == version:
                    self._keep(name, step, value)
                else:
                    self._changed_before_sync.add(name)

    def publish(self) -> None:
        """Fetches the computed values and sends them to the kernel.

        It waits for the device, so the training thread calls it only if a value is at risk or is needed, or the cell is
        over.
        """
        with self._fetching:
            sources = list(self._sources)
            taken = [self._computed.popleft() for _ in range(len(self._computed))]
            points = [point for point in taken if _version(point[2]) == point[4]]
            try:
                numbers = self._core.runtime.fetch_computed(self._core, [point[2] for point in points])
            finally:
                for key in sources:
                    self._sources.pop(key)
            fetched = zip(points, numbers, strict=True)
            rows = [(name, step, n, logged) for (name, step, _, logged, _), n in fetched if n is not None]
            for _, _, loss, _ in (row for row in rows if not row[3]):
                self.non_finite_losses = 0 if math.isfinite(loss) else self.non_finite_losses + 1
            if self.parts_of_a_loss > 1:
                rows = self._with_whole_losses(rows)
            if rows:
                self._core.emit(e.Plotted(rows))
            if len(self._logged) < _BACKLOG:
                self._logged.update({name: number for name, _, number, logged in rows if logged})

    def publish_numbers(self) -> None:
        """Sends only the values that need no device. After an exception, for one, the device may never answer."""
        if self._fetching.acquire(timeout=0.05):
            try:
                taken = [self._computed.popleft() for _ in range(len(self._computed))]
                self._computed.extendleft(point for point in reversed(taken) if type(point[2]) is not float)
                if rows := [point[:4] for point in taken if type(point[2]) is float]:
                    self._core.emit(e.Plotted(rows))
            finally:
                self._fetching.release()

    def _with_whole_losses(self, rows: list[tuple[str, int, float, bool]]) -> list[tuple[str, int, float, bool]]:
        """Sums the parts of each step's loss. A step's sum is whole once a later step has given a part."""
        for name, step, number, logged in rows:
            if not logged:
                self._sums[name, step] = self._sums.get((name, step), 0) + number
        newest = max((step for _, step in self._sums), default=0)
        whole = [(*key, self._sums.pop(key), False) for key in list(self._sums) if key[1] < newest]
        return whole + [row for row in rows if row[3]]

    @contextlib.contextmanager
    def accumulating(self, parts: int) -> Iterator[None]:
        self.publish()
        self.parts_of_a_loss = parts
        try:
            yield
            self.publish()
        finally:
            with self._fetching:
                rest, self._sums, self.parts_of_a_loss, self._part = self._sums, {}, 1, 0
        if rest:
            self._core.emit(e.Plotted([(*key, total, False) for key, total in rest.items()]))

    def take_logged(self) -> dict[str, float]:
        """Returns the last computed value of each name that was logged since the call before."""
        self.publish()
        with self._fetching:
            logged, self._logged = self._logged, {}
        return logged


def _has_one_element(value: Any) -> bool:
    return hasattr(value, "item") and all(length == 1 for length in getattr(value, "shape", (0,)))


def _version(value: Any) -> int:
    try:
        return 0 if type(value) is float else int(value._version)
    except RuntimeError:  # a tensor from inference mode
        return 0
