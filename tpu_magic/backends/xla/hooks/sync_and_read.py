"""Follows the places where a core launches a graph or waits for its device: syncs and reads.

It also reads the values to plot, such as the loss. Each is held until the step's own sync and then read by another
thread, so that there is no extra graph, and no wait in the training thread.
"""

import contextlib
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch_xla.runtime as xr
from torch._dynamo.eval_frame import skip_code

from tpu_magic.backends.xla.hooks.collectives import Executions
from tpu_magic.backends.xla.hooks.slow_code_warnings import Advisor
from tpu_magic.backends.xla.native import native, pending_among, unwatched
from tpu_magic.backends.xla.operators.range_checks import RangeChecks
from tpu_magic.backends.xla.single.reading import Joined, is_split
from tpu_magic.backends.xla.speed.graphs import Graphs
from tpu_magic.patching import CALLER, OPTIONAL, Feature, wrap
from tpu_magic.protocol import counters as c
from tpu_magic.worker.commands import Commands
from tpu_magic.worker.core import Core, current, local_cores
from tpu_magic.worker.debugging.debugger import Debugger
from tpu_magic.worker.reporting.stacks import wait_for_sampler
from tpu_magic.worker.reporting.step_hooks import after_sync
from tpu_magic.worker.speed.recording import Recompiles

# Not the fakes that torch.compile traces with.
_REAL = (torch.Tensor, torch.nn.Parameter)


class Fetcher:
    """Reads one core's computed values from another thread, and hands any error back to the core.

    torch_xla raises a failed graph's error once, in whichever thread next takes the device's lock.
    """

    def __init__(self, _: Core) -> None:
        self._taking_the_lock = threading.Lock()
        self._error: Exception | None = None

    def raise_what_it_took(self) -> None:
        """Raises the error that a fetch has met. Call it before using the device, whose empty buffers would crash."""
        with self._taking_the_lock:
            error, self._error = self._error, None
        if error:
            raise error

    def fetch(self, values: list[Any]) -> list[float | None]:
        # In few calls, since each one hands the GIL to the training thread and back.
        pending = set(map(id, pending_among(values)))
        tensors = [value for value in values if not isinstance(value, float) and id(value) not in pending]
        alike: dict[Any, dict[int, Any]] = defaultdict(dict)
        for tensor, copy in zip(tensors, self._copy(tensors), strict=False):
            alike[copy.dtype, copy.shape][id(tensor)] = copy
        fetched: dict[int, float] = {}
        for copies in alike.values():
            fetched.update(zip(copies, map(float, torch.stack([*copies.values()]).flatten().tolist()), strict=True))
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
    """Returns a second tensor on a computed one's buffer, safe from changes in place. A clone would be a graph node."""
    if xr.is_spmd():  # there it would crash while the launch is under way
        unwatched.sync_multi([tensor], [], wait=False, sync_xla_data=False)
    with contextlib.suppress(RuntimeError):  # older releases, while the launch is under way
        _, buffers = native._get_tensors_xla_device_data_node([tensor])
        # One that has been read early still has its whole graph.
        if len(buffers) == 1 and "%1 =" not in native._get_xla_tensors_text([tensor]):
            return buffers[0]
    return tensor


def install() -> None:
    wrap("torch_xla:_XLAC._xla_step_marker", _step_marker, Feature.WATCHING)
    wrap("torch_xla:_XLAC._xla_wait_device_ops", _wait_for_device, Feature.TWO_CORES_A_PROCESS)
    wrap("torch_xla:_XLAC._clear_pending_irs", _clear_pending, OPTIONAL)
    wrap("torch_xla:_XLAC._xla_sync_multi", _read_several, Feature.WATCHING)
    wrap("torch_xla:_XLAC._xla_get_cpu_tensors", _copy_several, Feature.WATCHING)
    for name in ("item", "tolist", "cpu", "__float__", "__int__", "__bool__", "__index__"):
        wrap(f"torch:Tensor.{name}", _read, Feature.WATCHING)
    wrap("torch:Tensor.to", _move, Feature.WATCHING)
    # After a graph break, torch.compile would try to compile these frames, and warn. All patches share the first.
    for function in (torch.Tensor.to, _read, _move):
        skip_code(function.__code__)


def _waiting(core: Core, wait: int, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    slot = core.slot
    outer, start = slot[c.WAIT], time.monotonic_ns()
    is_shown = outer in (c.NOT_WAITING, c.FOR_DATA) and core.is_foreground()
    if is_shown:
        slot[c.WAIT] = wait
    try:
        core.lasting_state(Fetcher).raise_what_it_took()
        return call(*args, **kwargs)
    finally:
        if is_shown:
            slot[c.WAIT] = outer
            core.state(Advisor).waited_ns += time.monotonic_ns() - start


def _step_marker(marker: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    core = current()
    slot = core.slot
    if slot[c.PAUSED] and core.state(Executions).has_traced():
        core.state(Debugger).before_needing_the_others()
    if core.scalars.is_at_risk():
        _waiting(core, c.IN_SYNC, core.scalars.publish, (), {})
    core.state(Executions).before_sync()
    if not (is_foreground := core.is_foreground()):
        with contextlib.suppress(RuntimeError):  # the core is in a sync of its own
            core.background_graphs += any(native._check_device_tensor_need_materialization(str(core.runtime.device())))
    wait_for_sampler()
    _waiting(core, c.IN_SYNC, marker, args, kwargs)
    core.scalars.release()
    core.fault_guard.call("looking for slow code", core.state(Advisor).after_sync, is_foreground)
    if core.is_own_thread():
        core.state(Graphs).after_sync()
        core.state(Recompiles).after_graph()
        core.state(RangeChecks).after_sync()
        after_sync(core)
    if slot[c.SEND_RESULTS] and core.is_own_thread() and slot[c.STAGE] == c.Stage.RUNNING:
        core.state(Commands).at_safe_point()


def _wait_for_device(wait: Callable[..., None], devices: list[str]) -> None:
    # Waiting for all of a process's devices locks the other core out of its own, though ours may be waiting for it.
    if not devices and len(local_cores()) > 1:
        devices = native._xla_real_devices([str(current().runtime.device())])
    _waiting(current(), c.IN_SYNC, wait, (devices,), {})


def _clear_pending(clear: Callable[[str], None], device: str) -> None:
    executions = current().state(Executions)
    executions.token = executions.pins_layout = None
    current().state(RangeChecks).forget_pending(also_for_training=True)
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


def _copy_several(original: Callable[..., Any], tensors: list[Any]) -> Any:
    if current().job.mode == "single" and any(own.is_xla and is_split(own) for own in tensors):
        return [own.cpu() for own in tensors]  # torch_xla would gather them all on each chip
    return _read_several(original, tensors)


@torch.compiler.disable
def _reading(
    tensors: list[Any],
    caller: FrameType | None,
    read: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    core, pending = current(), pending_among(tensors)
    cuts_a_step = bool(pending) and core.state(Graphs).is_mid_step()
    # torch_xla's own reads of several tensors, as in a save, may be in the middle of its work on them.
    if pending and (caller or core.job.mode == "single") and core.state(Graphs).before_read():
        pending = pending_among(tensors)
    if core.slot[c.PAUSED]:
        core.state(Debugger).before_read(bool(pending) and core.state(Executions).runs_collectives(pending))
    advisor = core.state(Advisor)
    # An f-string reads through torch's own Python.
    if caller and caller.f_code.co_name == "__format__":
        caller = caller.f_back
    if caller and (pending or cuts_a_step or advisor.would_be_pending):
        advisor.before_early_read(caller)
    if not pending:
        if caller and core.job.mode == "single" and core.job.layout.hosts == 1 and is_split(args[0]):
            args = (_waiting(core, c.IN_READ, Joined.apply, args[:1], {}), *args[1:])
        return _waiting(core, c.IN_READ, read, args, kwargs)
    core.background_graphs += not core.is_foreground()
    core.state(RangeChecks).note_early_read()
    wait = c.IN_EARLY_READ if core.state(Executions).before_read(pending) else c.IN_READ
    value = _waiting(core, wait, read, args, kwargs)
    if core.is_own_thread():
        core.state(Recompiles).after_graph()
    advisor.after_early_read()
    return value
