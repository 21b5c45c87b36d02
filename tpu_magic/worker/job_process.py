"""The job process: a fork of the launcher that takes on the notebook's surroundings."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import psutil

from tpu_magic.ipc.channels import Board, Channels, memory_file
from tpu_magic.limits import Limits
from tpu_magic.machine.processes import adopt_orphans, descendants, kill_family, kill_until_gone, wake_when_orphaned
from tpu_magic.machine.temp_folders import remove_temp_folder
from tpu_magic.patching import OPTIONAL, Feature, wrap
from tpu_magic.protocol import board as b
from tpu_magic.protocol.job import Job
from tpu_magic.transfer.moves import follow_moves
from tpu_magic.worker import cuda, initial_weights, seeding
from tpu_magic.worker.agent import start_agent
from tpu_magic.worker.bars import install_bars
from tpu_magic.worker.cells import run_cells
from tpu_magic.worker.core import take_over_process
from tpu_magic.worker.core_processes import report_exits
from tpu_magic.worker.debugger import catch_breakpoints
from tpu_magic.worker.environment import shorten_socket_paths, use_temp_folder
from tpu_magic.worker.exiting import exiting_like_python
from tpu_magic.worker.failure import note_sudden_ends, reporting_failure
from tpu_magic.worker.forwarding import install_forwarding
from tpu_magic.worker.leftovers import wait_for_programs
from tpu_magic.worker.missing_patches import check_imported_libraries
from tpu_magic.worker.orders import raise_interrupts, sleep_in_slices
from tpu_magic.worker.output import replace_ipythons_display
from tpu_magic.worker.runtime import Runtime
from tpu_magic.worker.seat import Seat, Shared, current, seats
from tpu_magic.worker.secrets import watch_the_environment
from tpu_magic.worker.surroundings import become_the_notebook
from tpu_magic.worker.vaults import forward_vaults

_forking = threading.RLock()


def prepare(runtime: Runtime) -> None:
    """Once, in the launcher, so that libraries imported later see the watched calls."""
    cuda.install()  # first, so that the backend's hooks see the user's code as their caller
    runtime.install()
    install_bars()
    replace_ipythons_display()
    note_sudden_ends()
    watch_the_environment()
    catch_breakpoints()
    sleep_in_slices()
    follow_moves()
    seeding.install()
    initial_weights.install()
    install_forwarding()
    forward_vaults()
    shorten_socket_paths()
    wrap("subprocess:Popen.poll", _count_poll, OPTIONAL)
    wrap("os:fork", _fork_in_turn, Feature.TWO_CORES_A_PROCESS)
    for name in ("recv", "recv_into", "send", "sendall"):
        wrap(f"socket:socket.{name}", _count_transfer, Feature.WATCHING)
    for name in ("read", "send"):
        wrap(f"ssl:SSLSocket.{name}", _count_transfer, Feature.WATCHING)


def run_job(job: Job, runtime: Runtime, channels: Channels, launcher: int, temp_folders: tuple[str, str]) -> None:
    """`temp_folders` are the job's and the launcher's."""
    adopt_orphans()
    wake_when_orphaned()
    shared = Shared(job, runtime, channels, Board(channels.board), [memory_file("shards") for _ in channels.streams])
    shared.receive_cell()
    body = Seat(shared, job.layout.host_cores)
    body.slot[b.RANK] = job.host
    take_over_process([body])
    raise_interrupts()
    end_with_launcher = functools.partial(_end_with, launcher, temp_folders)
    start_agent(body, report_exits, end_with_launcher, functools.partial(_drop_files, body))
    with exiting_like_python(), reporting_failure(body):
        become_the_notebook(job, body.cell.program)
        use_temp_folder(temp_folders[0])
        check_imported_libraries(body)
        runtime.configure(job)
        if job.mode == "cores":
            runtime.spawn_cores(body, run_cells)
            body.enter(b.Stage.DONE)
        else:
            if job.mode == "spmd":
                runtime.start_spmd(body)
            elif job.mode == "single":
                runtime.start_single(body)
            run_cells(body)
    wait_for_programs(body)


def _drop_files(body: Seat) -> None:
    """Once the cores have them. Kept cores can then free an input that the notebook has replaced."""
    if body.job.mode == "cores" and body.shared.is_idle() and body.job.layout.cores > 1:
        body.shared.files = []


def _end_with(launcher: int, temp_folders: tuple[str, str]) -> None:
    if os.getppid() == launcher:
        return
    job = psutil.Process()
    try:
        # From a fork, since a process cannot hold itself still.
        if helper := os.fork():
            os.waitpid(helper, 0)
        else:
            kill_family(job, Limits.release)
            for folder in temp_folders:
                remove_temp_folder(folder)
    finally:
        kill_until_gone(lambda: descendants(os.getpid()), Limits.release)  # if there was no room for a fork
        os._exit(1)


def _fork_in_turn(fork: Callable[[], int]) -> int:
    """Two cores of one process start their loader workers at once, and filelock, for one, refuses the second fork."""
    with _forking:  # the child is a copy of this thread, so it releases its copy of the lock
        return fork()


def _count_transfer(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A slow download uses no CPU and may touch no file, yet it is no hang."""
    result = call(*args, **kwargs)
    if seats():
        current().slot[b.TRANSFERS] += 1
    return result


def _count_poll(poll: Callable[[Any], Any], program: Any) -> Any:
    if seats() and current().is_foreground():
        current().slot[b.POLLS] += 1
    return poll(program)
