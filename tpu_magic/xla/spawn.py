"""Puts every xmp.spawn, the user's or ours, under watch. The real one still starts the cores."""

from __future__ import annotations

import multiprocessing.context
import random
import threading
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import Any

import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla._internal import pjrt

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.wire import board as b
from tpu_magic.wire.exchange import Exchange
from tpu_magic.worker.agent import start_agent
from tpu_magic.worker.core import move_in
from tpu_magic.worker.exiting import exiting_like_python
from tpu_magic.worker.failure import reporting_failure
from tpu_magic.worker.seat import Seat, current, seats
from tpu_magic.worker.spawned import SpawnedFunction
from tpu_magic.xla import runtime

_START_METHOD = "tpu_magic"
_real_spawn = pjrt.spawn
_real_initialize = pjrt.initialize_multiprocess


@dataclass
class _Launch:
    body: Seat
    run: Callable[[Seat], None]
    prepare: Callable[[list[Seat]], None]
    exchange: Exchange | None = None
    # A fork reseeds Python's generator, though not NumPy's or torch's.
    random_state: Any = field(default_factory=random.getstate)


# The cores get it by fork, so that nothing of the user's has to be importable or picklable.
_launch: _Launch
_processes: set[_CoreProcess] = set()
_reporting = threading.Lock()


class _CoreProcess(multiprocessing.context.ForkProcess):
    def start(self) -> None:
        super().start()
        _processes.add(self)

    def run(self) -> None:
        with exiting_like_python():
            super().run()

    def terminate(self) -> None:
        """When one core dies the pool ends the rest, and the first could no longer be told from them."""


class _CoreContext(multiprocessing.context.ForkContext):
    Process = _CoreProcess


def install() -> None:
    multiprocessing.context._concrete_contexts[_START_METHOD] = _CoreContext()  # type: ignore[attr-defined]
    # xmp.spawn looks these up at each call, so every alias of it is covered.
    pjrt.spawn = _watched_spawn
    pjrt.initialize_multiprocess = _initialize_process


def spawn_cores(body: Seat, run: Callable[[Seat], None]) -> None:
    xmp.spawn(_Launch(body, run, lambda _: None))


def _watched_spawn(fn: Any, nprocs: int | None = None, start_method: str = "", args: Any = ()) -> None:
    if isinstance(fn, _Launch):
        return _start(fn, alone=False)
    body, layout = current(), current().job.layout
    if xr.is_spmd():
        raise RunError(finding("spmd-with-spawn"))
    if not body.is_body:
        once = body.job.mode == "once"
        raise RunError(finding("nested-spawn", fix="launch from the cell alone, not from a core." * once))
    if nprocs not in (None, 1, layout.cores):
        body.notify(f"The cell asks for nprocs={nprocs}; it runs on what there is, {layout}.")
    spawned = SpawnedFunction(body, fn, args, forks=nprocs != 1 and layout.cores > 1)
    _start(_Launch(body, spawned.run, spawned.prepare), alone=nprocs == 1)
    spawned.collect()


def _start(launch: _Launch, alone: bool) -> None:
    global _launch
    _launch, body = launch, launch.body
    count = 1 if alone else body.job.layout.cores
    if count > 1 and runtime.is_started():
        raise RunError(finding("runtime-initialized"))
    slots = body.attempt.board.slots[:count]
    for index, slot in enumerate(slots):
        slot[b.STAGE], slot[b.PID], slot[b.RANK] = b.Stage.STARTING, 0, index
        slot[b.POSTED] = slot[b.HAS_PROGRAM] = 0
    body.emit("spawn", cores=count)
    body.enter(b.Stage.SPAWNING)
    if count == 1:
        _run_here(launch)
    else:
        launch.exchange = Exchange(count)
        if body.job.layout.virtual:
            from tpu_magic.xla import virtual

            virtual.plug_in(body.job.layout)
        try:
            _real_spawn(_run_core, None, _START_METHOD)
        except BrokenProcessPool:
            if body.slot[b.ORDER] == b.UNWIND:  # the kernel has ended the cores, and now it is the cell's turn
                body.enter(b.Stage.RUNNING)
                raise KeyboardInterrupt from None
            # The kernel ends a process that lingers after its cores are done.
            if any(slot[b.STAGE] != b.Stage.DONE for slot in slots):
                report_exits()
                raise
        report_exits()  # now, while the slots still speak of these processes
        launch.exchange.close()
    body.enter(b.Stage.RUNNING)


def _run_here(launch: _Launch) -> None:
    """With nprocs=1, torch_xla calls the function in the calling process."""
    seat = launch.body.attempt.seat(0)
    launch.prepare([seat])
    move_in([seat])
    try:
        with reporting_failure(seat, *_passing(seat)):
            _real_spawn(_run_core, 1)
    finally:
        move_in([launch.body])
        launch.body.enter(b.Stage.RUNNING)


def _passing(seat: Seat) -> list[type[BaseException]]:
    """In the cell's own process, an interrupt goes on to the cell's own handlers."""
    return [KeyboardInterrupt] if seat.job.mode == "once" and _launch.exchange is None else []


def _initialize_process(local_rank: int, processes: int) -> None:
    launch, layout = _launch, _launch.body.job.layout
    first = local_rank * layout.threads
    own = [launch.body.attempt.seat(index) for index in range(first, first + layout.threads)]
    with reporting_failure(own[0]):
        launch.prepare(own)
        move_in(own)
        start_agent()
        random.setstate(launch.random_state)
        if processes != layout.processes:
            message = f"Expected {layout.processes} processes, but torch_xla started {processes}."
            raise RunError(finding("topology-env", message))
        runtime.use_compile_cache(launch.body.job, f"process-{local_rank}")
        _real_initialize(local_rank, processes)


def _run_core(rank: int) -> None:
    seat = seats()[runtime.device_index() if len(seats()) > 1 else 0]
    seat.occupy()
    with reporting_failure(seat, *_passing(seat)):
        seat.rank = seat.slot[b.RANK] = rank
        seat.exchange = _launch.exchange
        if seat.exchange:
            seat.world_size = xr.world_size()
            runtime.check_devices(seat.job.layout, seat.world_size)
        elif seat.job.layout.cores == 1:
            runtime.check_devices(seat.job.layout, 1)
        seat.enter(b.Stage.LOADING)
        _launch.run(seat)


def report_exits() -> None:
    """Only the parent learns a process's exit code, so the job passes it on."""
    with _reporting:
        for process in [process for process in list(_processes) if process.exitcode is not None]:
            _processes.discard(process)
            slots = [slot for slot in _launch.body.attempt.board.slots if slot[b.PID] == process.pid]
            # A crash on the way out, after the work is done, costs nothing.
            if not slots or any(slot[b.STAGE] != b.Stage.DONE for slot in slots):
                _launch.body.emit("exit", pid=process.pid, code=process.exitcode)
