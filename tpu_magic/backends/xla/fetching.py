"""Reads values to plot from another thread, with no effect on the core's graphs or on its errors."""

import contextlib
import threading
from typing import Any

import torch_xla.runtime as xr

from tpu_magic.backends.xla.native import native, pending_among, unwatched
from tpu_magic.worker.seat import Seat


class Fetcher:
    """One core's. torch_xla raises a failed launch once, in whichever thread next takes the device's lock."""

    is_lasting = True

    def __init__(self, _: Seat) -> None:
        self._taking_the_lock = threading.Lock()
        self._error: Exception | None = None

    def raise_what_it_took(self) -> None:
        """Before the core uses the device. After a failed launch its buffers are empty, and that would crash."""
        with self._taking_the_lock:
            error, self._error = self._error, None
        if error:
            raise error

    def fetch(self, values: list[Any]) -> list[float | None]:
        tensors = [value for value in values if not isinstance(value, float) and not pending_among([value])]
        fetched = {id(tensor): float(copy.item()) for tensor, copy in zip(tensors, self._copy(tensors), strict=False)}
        return [value if isinstance(value, float) else fetched.get(id(value)) for value in values]

    def _copy(self, tensors: list[Any]) -> list[Any]:
        with self._taking_the_lock:
            if self._error or not tensors:
                return []
            try:
                unwatched.sync_multi(tensors[:1], [], wait=False, sync_xla_data=False)  # only takes the lock
            except RuntimeError as error:
                self._error = error.with_traceback(None)
                return []
        # This waits for the device, so the core must be free to go on meanwhile.
        try:
            return unwatched.get_cpu_tensors(tensors)
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            self._error = error.with_traceback(None)
            return []


def freeze(tensor: Any) -> Any:
    """A second tensor on a computed one's buffer, which changes in place do not reach. A clone would be a node."""
    if xr.is_spmd():  # there it would crash while the launch is under way
        unwatched.sync_multi([tensor], [], wait=False, sync_xla_data=False)
    with contextlib.suppress(RuntimeError):  # older releases, while the launch is under way
        _, buffers = native._get_tensors_xla_device_data_node([tensor])
        # One that has been read early still has its whole graph.
        if len(buffers) == 1 and "%1 =" not in native._get_xla_tensors_text([tensor]):
            return buffers[0]
    return tensor
