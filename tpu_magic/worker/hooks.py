"""Counts steps and batches, and holds the loss, with no change to the user's code.

These run at every step: they never touch the device, and a usual step makes no system call.
"""

import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tpu_magic.patching import CALLER, OPTIONAL, Feature, wrap
from tpu_magic.protocol import board as b
from tpu_magic.protocol.job import Cell
from tpu_magic.worker.cuda.devices import unfuse
from tpu_magic.worker.failure import TimeUp
from tpu_magic.worker.loops import look_ahead
from tpu_magic.worker.missing_patches import check_calling_libraries
from tpu_magic.worker.orders import Orders
from tpu_magic.worker.replicas import Replicas
from tpu_magic.worker.seat import Seat, current, seats
from tpu_magic.worker.spoiled import FiniteWatch, GradientWatch

_wraps_another: dict[type, bool] = {}
# By optimizer, the last cell in which it has stepped.
_met: weakref.WeakKeyDictionary[Any, Cell] = weakref.WeakKeyDictionary()
_ddp_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()


def install_step_hooks(after_step: Callable[[Seat, Any], None]) -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_begin_step))
    register_optimizer_step_post_hook(torch.compiler.disable(lambda optimizer, *_: _count_step(optimizer, after_step)))
    wrap("torch:Tensor.backward", _backward, Feature.WATCHING)
    wrap("torch.nn.parallel.distributed:DistributedDataParallel.__init__", _note_ddp, OPTIONAL)
    wrap("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", _next_from_host, Feature.WATCHING)


def _note_ddp(initialize: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    initialize(wrapper, *args, **kwargs)
    if seats():
        _ddp_wrappers.add(wrapper)


def _inside_ddp() -> set[int]:
    return {id(parameter) for wrapper in _ddp_wrappers for parameter in wrapper.parameters()}


def outside_ddp(parameters: list[Any]) -> list[Any]:
    averaged = _inside_ddp()
    return [parameter for parameter in parameters if id(parameter) not in averaged]


def _begin_step(optimizer: Any, *_: Any) -> None:
    if not seats():
        return
    seat = current()
    if seat.slot[b.OUT_OF_TIME]:
        raise TimeUp
    if seat.slot[b.GIVE]:
        seat.state(Orders).at_safe_point()
    if _met.get(optimizer) is not seat.cell:
        check_calling_libraries(seat, optimizer)
        _met[optimizer] = seat.cell
        _move_state_to_the_device(seat, optimizer)
        seat.state(Orders).optimizer = weakref.ref(optimizer)
        seat.state(FiniteWatch).note(optimizer)
    seat.state(GradientWatch).before_step(optimizer)
    seat.slot[b.IN_STEP] = 1


def _move_state_to_the_device(seat: Seat, optimizer: Any) -> None:
    """An optimizer from the notebook has its state on the CPU, and moving its model does not move that."""
    for group in optimizer.param_groups:
        unfuse(group)
        for parameter in filter(seat.runtime.is_on_device, group["params"]):
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if isinstance(value, torch.Tensor) and value.is_cpu and (key != "step" or group.get("capturable")):
                    state[key] = value.to(parameter.device)


def _count_step(optimizer: Any, after_step: Callable[[Seat, Any], None]) -> None:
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
        slot[b.TRAINED_SAMPLES] += slot[b.UNTRAINED_SAMPLES]
        slot[b.UNTRAINED_SAMPLES] = 0
        seat.state(GradientWatch).after_step(optimizer)
        seat.fuses.call("comparing the cores", seat.state(Replicas).after_step, optimizer, _inside_ddp)
        after_step(seat, optimizer)
        if time.monotonic() >= seat.look_ahead_at:
            seat.fuses.call("reading the loops", look_ahead, seat)
    if slot[b.ORDER]:
        seat.state(Orders).at_safe_point()


def after_sync(seat: Seat) -> None:
    """On the core's thread, when all that it has traced has been sent to the device."""
    seat.state(Replicas).after_sync()
    seat.state(FiniteWatch).after_sync()


def _backward(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if not torch.compiler.is_compiling() and seats() and current().runtime.is_on_device(self) and self.numel() == 1:
        caller = sys._getframe(CALLER)
        # A retained graph would keep its activations alive, and they would become outputs.
        retained = (args or kwargs) and (any(args[1:3]) or kwargs.get("retain_graph") or kwargs.get("create_graph"))
        site = (caller.f_code.co_filename, caller.f_lasti)
        current().scalars.hold_loss(site, loss := self.detach() if retained else self)
        current().state(Replicas).note_loss(loss)


def fetch_batch(seat: Seat, fetch: Callable[..., Any], *args: Any) -> Any:
    if not seat.is_foreground():
        return fetch(*args)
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


def _batch_size(loader: Any) -> int:
    """Of a loader or its iterator; 0 if it does not say."""
    for holder in (loader, getattr(loader, "batch_sampler", None), getattr(loader, "_index_sampler", None)):
        if type(size := getattr(holder, "batch_size", None)) is int and 0 < size < 2**32:
            return size
    return 0


def count_batch(seat: Seat) -> None:
    slot = seat.slot
    slot[b.BATCH] += 1
    slot[b.SAMPLES] += slot[b.BATCH_SIZE]
    slot[b.UNTRAINED_SAMPLES] += slot[b.BATCH_SIZE]


def begin_pass(seat: Seat, loader: Any) -> None:
    seat.slot[b.BATCH] = seat.slot[b.UNTRAINED_SAMPLES] = 0
    seat.slot[b.BATCH_SIZE] = _batch_size(loader)
    seat.state(Replicas).note_pass(loader)
    try:
        seat.slot[b.BATCHES] = len(loader)
    except Exception:  # of unknown length, which datasets say with any error
        seat.slot[b.BATCHES] = 0


def _next_from_host(fetch: Callable[[Any], Any], self: Any) -> Any:
    seat = current()
    seat.slot[b.LOADER_WORKERS] = self._num_workers
    is_prefetched = seat.slot[b.WAIT] == b.FOR_DATA or not seat.is_own_thread()
    if is_prefetched or torch.utils.data.get_worker_info():
        seat.slot[b.TICKS] += seat.slot[b.WAIT] == b.FOR_DATA or seat.is_foreground()
        batch = fetch(self)
        seat.state(Replicas).note_fetch(self._num_workers)
        return batch
    if self._num_yielded == 0:
        begin_pass(seat, self)
    batch = fetch_batch(seat, fetch, self)
    seat.state(Replicas).note_fetch(self._num_workers)
    count_batch(seat)
    seat.slot[b.BATCH] = self._num_yielded
    return batch
