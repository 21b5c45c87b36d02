"""Moves a loader's batches to the device on the core's own thread."""

from collections.abc import Iterator
from typing import Any

from tpu_magic.worker.core import current
from tpu_magic.worker.reporting.step_hooks import begin_pass, count_batch, fetch_batch
from tpu_magic.worker.training.placement import map_batch

_END = object()


class OnDevice:
    """Yields a loader's batches on the device.

    No other thread is needed: the host runs ahead of its device, and loads while that computes.
    """

    def __init__(self, loader: Any, device: Any) -> None:
        self._loader, self._device = loader, device

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        begin_pass(current(), self._loader)
        return self._batches(iter(self._loader))

    def _batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        core = current()
        while (batch := fetch_batch(core, next, batches, _END)) is not _END:
            count_batch(core)
            yield map_batch(batch, lambda part: part.to(self._device))
