"""Runs the launcher, which imports the libraries once, forks a job process for each job, and cleans up after it.

    kernel                      watches and draws; never holds the TPU
    └─ launcher                 a fresh interpreter with torch and the backend imported
       └─ job process           one fork for each job; starts the cores, or runs the cell itself
          └─ cores              one process a chip, with two cores as threads on v2 and v3
             └─ loader workers  the processes of a DataLoader

The launcher is no fork of the kernel, since one CPU `backward()`, OpenMP operation or XLA call there breaks every later
fork. It stays alive between runs, since imports take most of a cold start. The user's own modules never load in it, so
each job sees their edits.

One orphan would keep the TPU. So the launcher and the job process each adopt orphans, poll their parent, and once that
is gone kill their descendants until none is left.
"""

import contextlib
import faulthandler
import gc
import importlib
import os
import pkgutil
import signal
import socket
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import replace

import psutil

from tpu_magic.ipc.channels import DUMP_SIGNAL, Channels, Link
from tpu_magic.limits import Limits
from tpu_magic.machine.files import remove_temp_folder
from tpu_magic.machine.processes import adopt_orphans, descendants, dying_with, kill_family, kill_until_gone
from tpu_magic.protocol.job import Job
from tpu_magic.worker.reporting.output import install_streams
from tpu_magic.worker.runtime import Runtime
from tpu_magic.worker.temp_folder import use_temp_folder

_PARENT_POLL = 0.25
# These are imported lazily, so each fork would otherwise import them anew.
_IMPORTED_BY_EVERY_JOB = (
    *(f"multiprocessing.{name}" for name in ("popen_fork", "queues", "synchronize")),
    *(f"tpu_magic.worker.{name}" for name in ("checkpointing.epochs", "training.predict", "training.step")),
    "tpu_magic.transfer.torch_objects",
    "concurrent.futures.thread",
)


def main(fd: int, kernel: int, runtime: str, temp_folder: str) -> None:
    os.set_inheritable(fd, False)
    launcher = _Launcher(Link(socket.socket(fileno=fd)), kernel, temp_folder, dict(os.environ), set())
    with _exiting(temp_folder):
        launcher.load(runtime)
        launcher.serve("ready")


@contextlib.contextmanager
def _exiting(temp_folder: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, BrokenPipeError):
        pass  # the kernel is gone, or has no more use for us
    except BaseException:
        traceback.print_exc()
    finally:
        _end_descendants()
        remove_temp_folder(temp_folder)
        os._exit(1)  # torch_xla's exit hooks can block


class _Launcher:
    """Serves one kernel, one job at a time. For a map, forks of it serve side by side."""

    def __init__(self, link: Link, parent: int, temp_folder: str, inherited: dict[str, str], tried: set[str]) -> None:
        self._link, self._parent, self._temp_folder = link, parent, temp_folder
        self._leave_temp_folder = use_temp_folder(temp_folder)
        self._inherited, self._tried = inherited, tried
        self._child_ended, self._wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def load(self, runtime: str) -> None:
        faulthandler.enable()
        faulthandler.register(DUMP_SIGNAL)
        install_streams()
        with dying_with(self._parent):
            from tpu_magic.worker.job import prepare

            self._runtime: Runtime = pkgutil.resolve_name(runtime)()
            prepare(self._runtime)
        gc.freeze()  # or each fork's first collection would copy every page of the heap

    def serve(self, greeting: object) -> None:
        adopt_orphans()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        self._link.send((greeting, self._written()))
        while True:
            if self._wait():
                (kind, job, temp_folder), fds = self._link.receive()
                self._preload([*_IMPORTED_BY_EVERY_JOB, *self._runtime.preload(job.layout), *job.preload])
                if kind == "fork":
                    self._fork(fds[0], temp_folder)
                else:
                    self._run(job, temp_folder, Channels.from_descriptors(fds))
            _reap()

    def _fork(self, fd: int, temp_folder: str) -> None:
        parent = os.getpid()
        if os.fork():
            return os.close(fd)
        with _exiting(temp_folder):
            self._leave()
            twin = _Launcher(Link(socket.socket(fileno=fd)), parent, temp_folder, self._inherited, self._tried)
            twin._runtime = self._runtime
            twin.serve(os.getpid())

    def _written(self) -> dict[str, str]:
        """Returns the environment variables that the imports have set or changed."""
        return {name: value for name, value in os.environ.items() if self._inherited.get(name) != value}

    def _wait(self) -> bool:
        # A fork of the kernel may hold the socket open, so its end is not enough of a sign.
        if os.getppid() != self._parent:
            raise EOFError
        readable = self._link.wait(_PARENT_POLL, self._child_ended)
        with contextlib.suppress(BlockingIOError):
            os.read(self._child_ended, 4096)
        return readable

    def _preload(self, entries: Iterable[str]) -> None:
        if fresh := [entry for entry in entries if entry not in self._tried]:
            self._tried.update(fresh)
            with dying_with(self._parent):
                for entry in fresh:
                    with contextlib.suppress(Exception):  # the cell's own import will report it
                        _resolve(entry)
            gc.freeze()

    def _run(self, job: Job, temp_folder: str, channels: Channels) -> None:
        from tpu_magic.worker.job import run_job

        written = self._written()
        # Where the notebook has changed a variable since we started, its value wins.
        kept = {k: v for k, v in written.items() if job.environment.get(k) == self._inherited.get(k)}
        launcher, pid = os.getpid(), os.fork()
        if pid == 0:
            try:
                self._leave()
                job = replace(job, environment={**job.environment, **kept})
                run_job(job, self._runtime, channels, launcher, (temp_folder, self._temp_folder))
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        channels.close()
        try:
            self._link.send(("started", (pid, written)))
            while (code := _reap().get(pid)) is None:
                if self._wait():
                    raise EOFError  # the kernel says nothing during a job, so it has closed the socket
        except (EOFError, BrokenPipeError):
            # The job goes last: whatever ended the kernel may end us next, and then the job cleans up.
            kill_family(psutil.Process(pid), Limits.release)
            remove_temp_folder(temp_folder)
            raise
        _end_descendants()
        self._link.send(("ended", code))

    def _leave(self) -> None:
        """Closes, in a fork, what belongs to the launcher."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._child_ended)
        os.close(self._wake)
        self._link.close()
        self._leave_temp_folder()


def _resolve(dotted: str) -> None:
    """Imports as far as the name goes: lazy packages do their real work on attribute access."""
    first, *rest = dotted.split(".")
    found = importlib.import_module(first)
    for part in rest:
        if not isinstance(found, type(os)):
            return
        found = getattr(found, part, None) or importlib.import_module(f"{found.__name__}.{part}")


def _reap() -> dict[int, int]:
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def _end_descendants() -> None:
    kill_until_gone(lambda: descendants(os.getpid()), Limits.release)
    _reap()
