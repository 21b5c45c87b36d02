"""One attempt's process: a fork of the launcher that takes on the notebook's surroundings."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pickle
import socket
import ssl
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from tpu_magic.host.processes import adopt_orphans, descendants, kill_family, kill_until_gone, wake_when_orphaned
from tpu_magic.limits import Limits
from tpu_magic.transfer.ambient import restore_random_states
from tpu_magic.transfer.moves import follow_moves
from tpu_magic.wire import board as b
from tpu_magic.wire.channels import Channels, memory_file
from tpu_magic.wire.job import Job
from tpu_magic.worker.agent import start_agent
from tpu_magic.worker.bars import install_bars
from tpu_magic.worker.core import live, move_in, run_program
from tpu_magic.worker.environment import adopt_environment
from tpu_magic.worker.exiting import exiting_like_python
from tpu_magic.worker.failure import note_sudden_ends, reporting_failure
from tpu_magic.worker.leftovers import wait_for_programs
from tpu_magic.worker.orders import raise_interrupts, sleep_in_slices
from tpu_magic.worker.output import replace_ipythons_display
from tpu_magic.worker.program import LoadedProgram
from tpu_magic.worker.seat import Attempt, Seat, current, seats
from tpu_magic.xla import frameworks, hooks, runtime, spawn


def prepare() -> None:
    """Once, in the launcher, so that libraries imported later see the watched calls."""
    hooks.install()
    spawn.install()
    frameworks.install()
    install_bars()
    replace_ipythons_display()
    note_sudden_ends()
    _count_transfers()
    _fork_in_turn()
    sleep_in_slices()
    follow_moves()


def run_job(job: Job, channels: Channels, environment: dict[str, str], launcher: int) -> None:
    adopt_orphans()
    wake_when_orphaned()
    mailboxes = [memory_file("shards") for _ in channels.streams]
    body = Attempt(job, channels, b.Board(channels.board), mailboxes).seat(job.layout.cores)
    move_in([body])
    raise_interrupts()
    start_agent(spawn.report_exits, functools.partial(_end_with, launcher))
    with exiting_like_python(), reporting_failure(body):
        _become_the_notebook(job, environment)
        runtime.configure(job)
        if job.mode == "cores":
            spawn.spawn_cores(body, run_program)
            body.enter(b.Stage.DONE)
        else:
            _run_body(body)
    wait_for_programs(body)


def _run_body(body: Seat) -> None:
    if body.job.mode == "spmd":
        runtime.start_spmd(body)
    body.enter(b.Stage.LOADING)
    program = LoadedProgram(body)
    live(body, program.run, program.deliver)


def _become_the_notebook(job: Job, environment: dict[str, str]) -> None:
    # If RAM runs out faster than the guard can act, the system should take a core and not the kernel.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    adopt_environment(environment, job.withheld)
    if "inline" in os.environ.get("MPLBACKEND", ""):
        os.environ["MPLBACKEND"] = "module://tpu_magic.worker.figures"
        if matplotlib := sys.modules.get("matplotlib"):
            matplotlib.rcParams["backend"] = os.environ["MPLBACKEND"]
    os.chdir(job.directory)
    sys.path[:] = job.path
    sys.argv[:] = job.program.argv or [""]
    importlib.invalidate_caches()
    job.sources.register()
    if job.ambient:
        ambient = pickle.loads(job.ambient)
        ambient.apply_to_process()
        restore_random_states(ambient.random_states)


def _end_with(launcher: int) -> None:
    if os.getppid() == launcher:
        return
    job = psutil.Process()
    try:
        # From a fork, since a process cannot hold itself still.
        if helper := os.fork():
            os.waitpid(helper, 0)
        else:
            kill_family(job, Limits.release)
    finally:
        kill_until_gone(lambda: descendants(os.getpid()), Limits.release)  # if there was no room for a fork
        os._exit(1)


def _fork_in_turn() -> None:
    """Two cores of one process start their loader workers at once, and filelock, for one, refuses the second fork."""
    fork, turn = os.fork, threading.RLock()

    @functools.wraps(fork)
    def fork_in_turn() -> int:
        with turn:  # the child is a copy of this thread, so it releases its copy of the lock
            return fork()

    os.fork = fork_in_turn


def _count_transfers() -> None:
    """A slow download uses no CPU and may touch no file, yet it is no hang."""

    def counting(call: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(call)
        def wrapper(connection: socket.socket, *args: Any, **kwargs: Any) -> Any:
            result = call(connection, *args, **kwargs)
            if seats():
                current().slot[b.TRANSFERS] += 1
            return result

        return wrapper

    for owner, names in ((socket.socket, "recv recv_into send sendall"), (ssl.SSLSocket, "read send")):
        for name in names.split():
            setattr(owner, name, counting(getattr(owner, name)))
