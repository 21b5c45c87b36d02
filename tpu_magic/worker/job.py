"""Runs the job process: a fork of the launcher that takes on the notebook's settings and starts the cores.

Cores are not forked before their first cell comes. They could not take a chip in advance, and on a TPU that is what
takes the time.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import psutil

from tpu_magic.ipc.channels import Channels, CounterFile, memory_file
from tpu_magic.limits import Limits
from tpu_magic.machine.files import remove_temp_folder
from tpu_magic.machine.processes import adopt_orphans, descendants, kill_family, kill_until_gone, wake_when_orphaned
from tpu_magic.patching import OPTIONAL, Feature, wrap
from tpu_magic.protocol import counters as c
from tpu_magic.protocol.job import Job
from tpu_magic.transfer.models import follow_moves
from tpu_magic.worker import cuda
from tpu_magic.worker.checks.missing_patches import check_imported_libraries
from tpu_magic.worker.commands import raise_interrupts, sleep_in_slices
from tpu_magic.worker.core import Core, JobContext, current, local_cores
from tpu_magic.worker.debugging.debugger import catch_breakpoints
from tpu_magic.worker.notebook_settings import become_the_notebook
from tpu_magic.worker.process_exit import exiting_like_python, report_exits, wait_for_programs
from tpu_magic.worker.reporting.exceptions import note_sudden_ends, reporting_failure
from tpu_magic.worker.reporting.heartbeat import start_heartbeat
from tpu_magic.worker.reporting.output import install_bars, replace_ipythons_display
from tpu_magic.worker.reporting.platform_secrets import forward_secret_requests
from tpu_magic.worker.reporting.secrets import watch_the_environment
from tpu_magic.worker.reporting.tracker_calls import install_forwarding
from tpu_magic.worker.run_cell import run_cells, take_over_process
from tpu_magic.worker.runtime import Runtime
from tpu_magic.worker.temp_folder import shorten_socket_paths, use_temp_folder
from tpu_magic.worker.training import initial_weights, seeding

_forking = threading.RLock()


def prepare(runtime: Runtime) -> None:
    """Installs the patches once, in the launcher, so that libraries imported later see the patched calls."""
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
    forward_secret_requests()
    shorten_socket_paths()
    wrap("subprocess:Popen.poll", _count_poll, OPTIONAL)
    wrap("os:fork", _fork_in_turn, Feature.TWO_CORES_A_PROCESS)
    for name in ("recv", "recv_into", "send", "sendall"):
        wrap(f"socket:socket.{name}", _count_transfer, Feature.WATCHING)
    for name in ("read", "send"):
        wrap(f"ssl:SSLSocket.{name}", _count_transfer, Feature.WATCHING)


def run_job(job: Job, runtime: Runtime, channels: Channels, launcher: int, temp_folders: tuple[str, str]) -> None:
    """Runs one job to its end. `temp_folders` are the job's and the launcher's."""
    adopt_orphans()
    wake_when_orphaned()
    context = JobContext(
        job, runtime, channels, CounterFile(channels.counter_file), [memory_file("shards") for _ in channels.streams]
    )
    context.receive_cell()
    job_process = Core(context, job.layout.host_cores)
    job_process.slot[c.RANK] = job.host
    take_over_process([job_process])
    raise_interrupts()
    end_with_launcher = functools.partial(_end_with, launcher, temp_folders)
    start_heartbeat(job_process, report_exits, end_with_launcher, functools.partial(_drop_files, job_process))
    with exiting_like_python(), reporting_failure(job_process):
        become_the_notebook(job, job_process.cell.program)
        use_temp_folder(temp_folders[0])
        check_imported_libraries(job_process)
        runtime.configure(job)
        if job.mode == "cores":
            runtime.spawn_cores(job_process, run_cells)
            job_process.enter(c.Stage.DONE)
        else:
            if job.mode == "spmd":
                runtime.start_spmd(job_process)
            elif job.mode == "single":
                runtime.start_single(job_process)
            run_cells(job_process)
    wait_for_programs(job_process)


def _drop_files(job_process: Core) -> None:
    """Closes the cell's files once the cores have them, so that they can free an input that was replaced."""
    if job_process.job.mode == "cores" and job_process.context.is_idle() and job_process.job.layout.cores > 1:
        job_process.context.files = []


def _end_with(launcher: int, temp_folders: tuple[str, str]) -> None:
    """Kills this process and all its descendants if the launcher has died."""
    if os.getppid() == launcher:
        return
    job = psutil.Process()
    try:
        # A fork does the killing, since a process cannot suspend itself and go on working.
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
    """Lets one thread fork at a time.

    Two cores of one process start their loader workers at once, and filelock, for one, refuses the second fork.
    """
    with _forking:  # the child is a copy of this thread, so it releases its copy of the lock
        return fork()


def _count_transfer(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Counts a socket's traffic as progress. A slow download uses no CPU and may touch no file, yet it is no hang."""
    result = call(*args, **kwargs)
    if local_cores():
        current().slot[c.TRANSFERS] += 1
    return result


def _count_poll(poll: Callable[[Any], Any], program: Any) -> Any:
    if local_cores() and current().is_foreground():
        current().slot[c.POLLS] += 1
    return poll(program)
