"""Counts steps, syncs, collectives and batches with no change to the user's code.

These run at every step: they never touch the device, and a usual step makes no system call.
"""

import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tpu_magic.backends.xla.advice import Advisor
from tpu_magic.backends.xla.native import native
from tpu_magic.patching import CALLER, wrap
from tpu_magic.protocol import board as b
from tpu_magic.protocol.frames import is_library
from tpu_magic.worker.failure import TimeUp
from tpu_magic.worker.orders import Orders
from tpu_magic.worker.seat import Seat, current, seats
from tpu_magic.worker.stacks import wait_for_sampler

# By name: the positions and keywords of the tensor and of `groups`. All other collectives call these.
_COLLECTIVES = {
    "all_reduce": ((1, "inputs"), 3),
    "all_gather": ((0, "value"), 2),
    "reduce_scatter": ((1, "input"), 5),
    "all_to_all": ((0, "value"), 4),
    "collective_permute": (None, None),
    "xla_rendezvous": (None, None),
}
# What each of them really does. Virtual cores put their own versions here.
implementations: dict[str, Callable[..., Any]] = {}
_wraps_another: dict[type, bool] = {}
_met: weakref.WeakSet[Any] = weakref.WeakSet()


def install() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_begin_step))
    register_optimizer_step_post_hook(torch.compiler.disable(_count_step))
    wrap("torch_xla:_XLAC._xla_step_marker", _step_marker)
    wrap("torch:Tensor.backward", _backward)
    for name in ("item", "tolist", "cpu", "__float__", "__int__", "__bool__", "__format__"):
        wrap(f"torch:Tensor.{name}", _read)
    for name in _COLLECTIVES:
        implementations[name] = getattr(xm, name)
        wrap(f"torch_xla.core.xla_model:{name}", _watch_collective(name))
    wrap("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", _next_from_host)
    wrap("torch_xla.distributed.parallel_loader:ParallelLoader.__init__", _start_prefetching)
    wrap("torch_xla.distributed.parallel_loader:ParallelLoader.next_item", _next_from_device)


def _begin_step(optimizer: Any, *_: Any) -> None:
    if not seats():
        return
    seat = current()
    if seat.slot[b.OUT_OF_TIME]:
        raise TimeUp
    if seat.slot[b.GIVE]:
        seat.state(Orders).at_safe_point()
    if optimizer not in _met:
        _met.add(optimizer)
        _move_state_to_the_device(optimizer)
        seat.state(Orders).optimizer = weakref.ref(optimizer)
    seat.slot[b.IN_STEP] = 1


def _move_state_to_the_device(optimizer: Any) -> None:
    """An optimizer from the notebook has its state on the CPU, and moving its model does not move that."""
    for group in optimizer.param_groups:
        for parameter in filter(lambda parameter: parameter.is_xla, group["params"]):
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, torch.Tensor) and value.is_cpu and (key != "step" or group.get("capturable")):
                    state[key] = value.to(parameter.device)


def _count_step(optimizer: Any, *_: Any) -> None:
    if not seats():
        return
    seat = current()
    slot = seat.slot
    slot[b.IN_STEP] = 0
    # An optimizer that wraps another, as ZeRO and Lookahead do, makes one update and not two.
    if (kind := type(optimizer)) not in _wraps_another:
        _wraps_another[kind] = any(isinstance(value, torch.optim.Optimizer) for value in vars(optimizer).values())
    if not _wraps_another[kind]:
        slot[b.STEPS] += 1
        seat.state(Advisor).after_step(optimizer)
        if native._get_use_eager_mode():
            seat.scalars.release()
    if slot[b.ORDER]:
        seat.state(Orders).at_safe_point()


def _step_marker(marker: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    seat = current()
    slot = seat.slot
    outer, start = slot[b.WAIT], time.monotonic_ns()
    slot[b.WAIT] = outer or b.IN_SYNC
    wait_for_sampler()
    try:
        marker(*args, **kwargs)
    finally:
        slot[b.WAIT] = outer
        slot[b.TICKS] += 1
    seat.scalars.release()
    advisor = seat.state(Advisor)
    advisor.waited_ns += 0 if outer else time.monotonic_ns() - start
    advisor.after_sync()
    if slot[b.GIVE] and _on_core_thread(seat) and slot[b.STAGE] == b.Stage.RUNNING:
        seat.state(Orders).at_safe_point()


def _read(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.is_xla and not torch.compiler.is_compiling():
        caller = sys._getframe(CALLER)
        if not is_library(caller.f_code.co_filename):
            current().state(Advisor).before_read(self, caller)
    return original(self, *args, **kwargs)


def _backward(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if not torch.compiler.is_compiling() and self.is_xla and self.numel() == 1:
        caller = sys._getframe(CALLER)
        # A retained graph would keep its activations alive, and they would become outputs.
        retained = (args or kwargs) and (any(args[1:3]) or kwargs.get("retain_graph") or kwargs.get("create_graph"))
        site = (caller.f_code.co_filename, caller.f_lasti)
        current().scalars.hold_loss(site, self.detach() if retained else self)


def _watch_collective(name: str) -> Callable[..., Any]:
    tensor_at, groups_at = _COLLECTIVES[name]
    kind, reduces = name.removeprefix("xla_"), "reduce" in name

    def collective(_: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return implementations[name](*args, **kwargs)
        seat = current()
        slot = seat.slot
        outer = slot[b.WAIT]
        if outer == b.IN_COLLECTIVE or seat.world_size == 1:
            return implementations[name](*args, **kwargs)
        groups = _argument(args, kwargs, groups_at, "groups") if groups_at else None
        value: Any = _argument(args, kwargs, *tensor_at) if tensor_at else None
        # Only calls that every core must make can be compared between cores.
        if name != "collective_permute" and (not groups or sum(map(len, groups)) == seat.world_size):
            seat.record_collective(kind, _outline(value))
        advisor, start = seat.state(Advisor), time.monotonic_ns()
        # Reducing a lone number is for the log, and no sign that the gradients are reduced.
        advisor.reductions += reduces and (type(value) is not torch.Tensor or value.numel() > 1)
        advisor.would_be_pending = tensor_at is not None
        slot[b.WAIT] = b.IN_COLLECTIVE
        try:
            return implementations[name](*args, **kwargs)
        finally:
            slot[b.WAIT] = outer
            slot[b.TICKS] += 1
            advisor.waited_ns += time.monotonic_ns() - start

    return collective


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, keyword: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(keyword)


def _outline(value: Any) -> tuple[Any, ...]:
    """Of a list only the ends: the shapes of all gradients would cost more than the rest of the hooks."""
    if type(value) in (list, tuple) and value:
        return "of", len(value), "tensors, from", getattr(value[0], "shape", ""), "to", getattr(value[-1], "shape", "")
    return ("of", value.dtype, value.shape) if isinstance(value, torch.Tensor) else ()


def _fetch_batch(seat: Seat, fetch: Callable[..., Any], *args: Any) -> Any:
    slot = seat.slot
    outer, start = slot[b.WAIT], time.monotonic_ns()
    slot[b.WAIT] = b.FOR_DATA
    try:
        return fetch(*args)
    finally:
        slot[b.WAIT] = outer
        slot[b.TICKS] += 1
        if outer != b.FOR_DATA:
            slot[b.DATA_NS] += time.monotonic_ns() - start


def _on_core_thread(seat: Seat) -> bool:
    return threading.get_ident() == seat.slot[b.THREAD_IDENT] and not torch.utils.data.get_worker_info()


def _begin_pass(seat: Seat, loader: Any) -> None:
    seat.slot[b.BATCH] = 0
    try:
        seat.slot[b.BATCHES] = len(loader)
    except Exception:  # of unknown length, which datasets say with any error
        seat.slot[b.BATCHES] = 0


def _next_from_host(fetch: Callable[[Any], Any], self: Any) -> Any:
    seat = current()
    seat.slot[b.LOADER_WORKERS] = self._num_workers
    if not _on_core_thread(seat):
        seat.slot[b.TICKS] += 1
        return fetch(self)
    if self._num_yielded == 0:
        _begin_pass(seat, self)
    batch = _fetch_batch(seat, fetch, self)
    seat.slot[b.BATCH] = self._num_yielded
    return batch


class _CatchingLoader:
    """torch_xla's prefetching thread only prints an exception, and the epoch then ends early."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.error: BaseException | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._loader
        except GeneratorExit:
            raise
        except BaseException as error:
            self.error = error


def _start_prefetching(start: Callable[..., None], self: Any, cpu_loader: Any, *args: Any, **kwargs: Any) -> None:
    _begin_pass(current(), cpu_loader)
    self._catching = _CatchingLoader(cpu_loader)
    start(self, self._catching, *args, **kwargs)


def _next_from_device(fetch: Callable[..., Any], self: Any, device: Any) -> Any:
    seat = current()
    batch = _fetch_batch(seat, fetch, self, device)
    if batch is not None:
        seat.slot[b.BATCH] += 1
    elif self._catching.error:
        raise self._catching.error
    return batch
