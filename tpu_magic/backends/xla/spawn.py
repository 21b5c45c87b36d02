"""Puts every xmp.spawn, the user's or ours, under watch. The real one still starts the cores."""

from __future__ import annotations

import multiprocessing.context
import os
import random
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from typing import Any

import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla._internal import pjrt

from tpu_magic.backends.xla.native import native
from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.patching import Feature, substitute, wrap
from tpu_magic.protocol import board as b
from tpu_magic.protocol.job import Job, Layout
from tpu_magic.worker.agent import start_agent
from tpu_magic.worker.core import take_over_process
from tpu_magic.worker.core_processes import CoreProcess, begin_spawn, report_exits
from tpu_magic.worker.cpu_threads import share_cpu_threads
from tpu_magic.worker.failure import reporting_failure
from tpu_magic.worker.seat import AnyExchange, Seat, current, seats
from tpu_magic.worker.spawned import SpawnedFunction

_START_METHOD = "tpu_magic"
_real_spawn = pjrt.spawn


@dataclass
class _Spawn:
    """What the cores of one spawn do: `prepare` once in each process, then `run` on each core."""

    body: Seat
    run: Callable[[Seat], None]
    prepare: Callable[[list[Seat]], None]
    exchange: AnyExchange | None = None
    # A fork reseeds Python's generator, though not NumPy's or torch's.
    random_state: Any = field(default_factory=random.getstate)


# The cores get it by fork, so that nothing of the user's has to be importable or picklable.
_spawn: _Spawn


class _CoreContext(multiprocessing.context.ForkContext):
    """The start method that we name to xmp.spawn."""

    Process = CoreProcess


def install() -> None:
    multiprocessing.context._concrete_contexts[_START_METHOD] = _CoreContext()  # type: ignore[attr-defined]
    # xmp.spawn looks these up at each call, so every alias of it is covered.
    substitute("torch_xla._internal.pjrt:spawn", lambda _: _watched_spawn, Feature.TRAINING)
    wrap("torch_xla._internal.pjrt:initialize_multiprocess", _initialize_process, Feature.TRAINING)


def spawn_cores(body: Seat, run: Callable[[Seat], None]) -> None:
    xmp.spawn(_Spawn(body, run, lambda _: None))


def _watched_spawn(fn: Any, nprocs: int | None = None, start_method: str = "", args: Any = ()) -> None:
    if isinstance(fn, _Spawn):
        return _start(fn, alone=False)
    body, layout = current(), current().job.layout
    if body.job.mode == "single":
        fix = "add `--mode once`, which watches the cores that the code starts."
        raise RunError(
            finding("spmd-with-spawn", "Mode single drives all chips from one process, so it cannot spawn.", fix=fix)
        )
    if xr.is_spmd():
        raise RunError(finding("spmd-with-spawn"))
    if not body.is_body:
        once = body.job.mode == "once"
        raise RunError(finding("nested-spawn", fix="launch from the cell alone, not from a core." if once else ""))
    if nprocs not in (None, 1, layout.cores):
        body.notify(f"The cell asks for nprocs={nprocs}; it runs on what there is, {layout}.")
    spawned = SpawnedFunction(body, fn, args, forks=nprocs != 1 and layout.cores > 1)
    if body.job.pod:  # so that a host which is late is named at its own line
        body.swap("xmp.spawn", None)
    _start(_Spawn(body, spawned.run, spawned.prepare), alone=nprocs == 1)
    spawned.collect()


def _start(spawn: _Spawn, alone: bool) -> None:
    global _spawn
    _spawn, body = spawn, spawn.body
    count = 1 if alone else body.job.layout.cores
    if count > 1 and body.runtime.is_started():
        raise RunError(finding("runtime-initialized"))
    slots = begin_spawn(body, min(count, body.job.layout.host_cores))
    if count == 1:
        _run_here(spawn)
    else:
        spawn.exchange = body.shared.new_exchange()
        exchanges = [spawn.exchange]
        if body.job.layout.virtual:
            from tpu_magic.backends.xla import virtual

            exchanges.append(body.shared.new_exchange())
            virtual.plug_in(body.job, exchanges[-1])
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
        for exchange in exchanges:
            exchange.close()
        if (hosts := body.shared.between_hosts) and body.job.mode == "once":
            hosts.barrier(body.job.host, range(hosts.cores))  # the watchdog sees either the cores or the bodies
    body.enter(b.Stage.RUNNING)


def _run_here(spawn: _Spawn) -> None:
    """With nprocs=1, torch_xla calls the function in the calling process."""
    seat = Seat(spawn.body.shared, 0)
    spawn.prepare([seat])
    take_over_process([seat])
    try:
        with reporting_failure(seat, *_passing(seat)):
            _real_spawn(_run_core, 1)
    finally:
        take_over_process([spawn.body])
        spawn.body.enter(b.Stage.RUNNING)


def _passing(seat: Seat) -> list[type[BaseException]]:
    """In the cell's own process, an interrupt goes on to the cell's own handlers."""
    return [KeyboardInterrupt] if seat.job.mode == "once" and _spawn.exchange is None else []


def _initialize_process(initialize: Callable[[int, int], None], local_rank: int, processes: int) -> None:
    spawn, layout = _spawn, _spawn.body.job.layout
    first = local_rank * layout.threads
    own = [Seat(spawn.body.shared, index) for index in range(first, first + layout.threads)]
    with reporting_failure(own[0]):
        spawn.prepare(own)
        take_over_process(own)
        start_agent(own[0])
        random.setstate(spawn.random_state)
        if processes != layout.processes:
            message = f"Expected {layout.processes} processes, but torch_xla started {processes}."
            raise RunError(finding("topology-env", message))
        use_compile_cache(spawn.body.job, f"process-{local_rank}")
        share_cpu_threads(layout.host_cores)
        initialize(local_rank, processes)


def _run_core(rank: int) -> None:
    seat = seats()[_spawn.body.runtime.device_index() if len(seats()) > 1 else 0]
    seat.occupy()
    with reporting_failure(seat, *_passing(seat)):
        seat.rank = seat.slot[b.RANK] = rank
        seat.exchange = _spawn.exchange
        if seat.exchange:
            seat.world_size = xr.world_size()
            check_devices(seat.job.layout, seat.world_size)
        elif seat.job.layout.cores == 1:
            check_devices(seat.job.layout, 1)
        seat.enter(b.Stage.LOADING)
        _spawn.run(seat)


def use_compile_cache(job: Job, process: str) -> None:
    """A folder for each process: XLA's writes are neither atomic nor locked. The user's own choice wins."""
    chosen = os.environ.get("XLA_PERSISTENT_CACHE_PATH", job.compile_cache)
    if job.compile_cache and chosen.startswith(job.compile_cache):
        xr.initialize_cache(os.path.join(job.compile_cache, process))


def check_devices(layout: Layout, count: int) -> None:
    found = native._xla_get_devices()[0].partition(":")[0]
    if not layout.virtual and found == "CPU":
        raise RunError(finding("no-tpu", "The run was meant for the TPU, but the runtime chose the CPU."))
    if count != layout.cores:
        code = "multi-host" if count > layout.cores else "topology-env"
        raise RunError(finding(code, f"Expected {layout}, but the runtime has {count}."))
