"""Follows the places where a core launches a graph or waits for its device: syncs and reads."""

import contextlib
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

from tpu_magic.backends.xla.advice import Advisor
from tpu_magic.backends.xla.executions import Executions
from tpu_magic.backends.xla.fetching import Fetcher
from tpu_magic.backends.xla.native import native, pending_among
from tpu_magic.backends.xla.single.graphs import Graphs
from tpu_magic.backends.xla.single.reading import Joined, is_split
from tpu_magic.patching import CALLER, OPTIONAL, Feature, wrap
from tpu_magic.protocol import board as b
from tpu_magic.protocol.frames import is_library
from tpu_magic.worker.debugger import Debugger
from tpu_magic.worker.hooks import after_sync
from tpu_magic.worker.orders import Orders
from tpu_magic.worker.seat import Seat, current, seats
from tpu_magic.worker.stacks import wait_for_sampler

# Not the fakes that torch.compile traces with.
_REAL = (torch.Tensor, torch.nn.Parameter)


def install() -> None:
    wrap("torch_xla:_XLAC._xla_step_marker", _step_marker, Feature.WATCHING)
    wrap("torch_xla:_XLAC._xla_wait_device_ops", _wait_for_device, Feature.TWO_CORES_A_PROCESS)
    wrap("torch_xla:_XLAC._clear_pending_irs", _clear_pending, OPTIONAL)
    for name in ("_xla_sync_multi", "_xla_get_cpu_tensors"):
        wrap(f"torch_xla:_XLAC.{name}", _read_several, Feature.WATCHING)
    for name in ("item", "tolist", "cpu", "__float__", "__int__", "__bool__", "__index__"):
        wrap(f"torch:Tensor.{name}", _read, Feature.WATCHING)
    wrap("torch:Tensor.to", _move, Feature.WATCHING)
    # After a graph break, torch.compile would try to compile these frames, and warn. All patches share the first.
    for function in (torch.Tensor.to, _read, _move):
        skip_code(function.__code__)


def _waiting(seat: Seat, wait: int, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    slot = seat.slot
    outer, start = slot[b.WAIT], time.monotonic_ns()
    is_shown = outer in (b.NOT_WAITING, b.FOR_DATA) and seat.is_foreground()
    if is_shown:
        slot[b.WAIT] = wait
    try:
        seat.state(Fetcher).raise_what_it_took()
        return call(*args, **kwargs)
    finally:
        if is_shown:
            slot[b.WAIT] = outer
            seat.state(Advisor).waited_ns += time.monotonic_ns() - start


def _step_marker(marker: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    seat = current()
    slot = seat.slot
    if slot[b.PAUSED] and seat.state(Executions).has_traced():
        seat.state(Debugger).before_needing_the_others()
    if seat.scalars.is_at_risk():
        _waiting(seat, b.IN_SYNC, seat.scalars.publish, (), {})
    seat.state(Executions).before_sync()
    if not (is_foreground := seat.is_foreground()):
        with contextlib.suppress(RuntimeError):  # the core is in a sync of its own
            seat.background_graphs += any(native._check_device_tensor_need_materialization(str(seat.runtime.device())))
    wait_for_sampler()
    _waiting(seat, b.IN_SYNC, marker, args, kwargs)
    seat.scalars.release()
    seat.state(Advisor).after_sync(is_foreground)
    if seat.is_own_thread():
        seat.state(Graphs).after_sync()
        after_sync(seat)
    if slot[b.GIVE] and seat.is_own_thread() and slot[b.STAGE] == b.Stage.RUNNING:
        seat.state(Orders).at_safe_point()


def _wait_for_device(wait: Callable[..., None], devices: list[str]) -> None:
    # Waiting for all of a process's devices locks the other core out of its own, though ours may be waiting for it.
    if not devices and len(seats()) > 1:
        devices = native._xla_real_devices([str(current().runtime.device())])
    _waiting(current(), b.IN_SYNC, wait, (devices,), {})


def _clear_pending(clear: Callable[[str], None], device: str) -> None:
    executions = current().state(Executions)
    executions.token = executions.pins_layout = None
    clear(device)


def _read(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and type(self) in _REAL and self.is_xla:
        return _reading([self], sys._getframe(CALLER), original, (self, *args), kwargs)
    return original(self, *args, **kwargs)


def _move(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if not torch.compiler.is_compiling() and type(self) in _REAL and self.is_xla:
        target = args[0] if args else kwargs.get("device")
        if isinstance(target, str | torch.device) and str(target).startswith("cpu"):
            return _reading([self], sys._getframe(CALLER), original, (self, *args), kwargs)
    return original(self, *args, **kwargs)


def _read_several(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _reading(args[0] if args else kwargs["tensors"], None, original, args, kwargs)


@torch.compiler.disable
def _reading(
    tensors: list[Any],
    caller: FrameType | None,
    read: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    seat, pending = current(), pending_among(tensors)
    if seat.job.mode == "single" and seat.state(Graphs).before_read(is_pending=bool(pending)):
        pending = pending_among(tensors)
    if seat.slot[b.PAUSED]:
        seat.state(Debugger).before_read(bool(pending) and seat.state(Executions).runs_collectives(pending))
    advisor = seat.state(Advisor)
    # An f-string reads through torch's own Python.
    if caller and caller.f_code.co_name == "__format__":
        caller = caller.f_back
    if caller and (pending or advisor.would_be_pending) and not is_library(caller.f_code.co_filename):
        advisor.before_early_read(caller)
    if not pending:
        if caller and seat.job.mode == "single" and seat.job.layout.hosts == 1 and is_split(args[0]):
            args = (_waiting(seat, b.IN_READ, Joined.apply, args[:1], {}), *args[1:])
        return _waiting(seat, b.IN_READ, read, args, kwargs)
    seat.background_graphs += not seat.is_foreground()
    wait = b.IN_EARLY_READ if seat.state(Executions).before_read(pending) else b.IN_READ
    value = _waiting(seat, wait, read, args, kwargs)
    advisor.after_early_read()
    return value
