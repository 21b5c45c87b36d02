"""Presents a pod to the kernel as one `Host`, by forwarding each call to the driver. Ray is never imported here."""

import contextlib
import importlib.util
import os
import random
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import psutil

from tpu_magic.backends.profile import Profile
from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.errors import SetupError
from tpu_magic.hosts.host import Host, Inspection
from tpu_magic.hosts.local.launcher_client import import_path
from tpu_magic.hosts.ray.files.code_upload import own_entries, package_parents, travelling_variables
from tpu_magic.hosts.ray.host_agent import HostAgent, Machine
from tpu_magic.hosts.ray.merge_reports import blank, without_news
from tpu_magic.hosts.ray.remote_call import remote
from tpu_magic.hosts.ray.slices import PodRequest
from tpu_magic.install.inspection import Installed
from tpu_magic.install.plan import Plan
from tpu_magic.ipc.channels import Link, Tail, memory_file, socket_pair
from tpu_magic.limits import Limits
from tpu_magic.machine.chips import Chips, find_chips
from tpu_magic.machine.platform import home
from tpu_magic.protocol import events as e
from tpu_magic.protocol.job import Cell, Job, Layout
from tpu_magic.protocol.report import Report

_BOOT = (
    "import sys; fd, kernel, *sys.path[:] = sys.argv[1:]; "
    "from tpu_magic.hosts.ray.driver import main; main(int(fd), int(kernel))"
)
_GLANCE = 0.25
# To connect, reserve, and start the actors.
_TO_RESERVE = 90
# By these names the hosts recognise the inputs that they have already.
_names: weakref.WeakKeyDictionary[BinaryIO, str] = weakref.WeakKeyDictionary()


class DriverLost(SetupError):
    """Says that the driver has died, or no longer answers."""


class DriverClient:
    """Starts the driver's process and calls it. Ending it gives the hosts back."""

    def __init__(self) -> None:
        if not importlib.util.find_spec("ray"):
            fix = "install the cluster's version of it: `%pip install 'ray[client]==VERSION'`."
            raise SetupError(finding("install-failed", "--ray needs Ray, which is not installed here.", fix=fix))
        self._log = open(memory_file("driver", append=True), "rb")
        ours, theirs = socket_pair()
        self.link = Link(ours)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), str(os.getpid()), *import_path()],
                cwd="/",  # Ray would put the notebook's folder on its actors' import path
                env={"RAY_USAGE_STATS_ENABLED": "0", **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Interrupt goes to the kernel's whole process group
            )
        self.loss = ""

    def call(
        self,
        link: Link,
        method: str,
        args: Sequence[Any],
        fds: Sequence[int] = (),
        gives_up: Callable[[], object] = lambda: False,
    ) -> Any:
        """Returns the driver's answer, or the file that it has sent. A call that is abandoned ends the driver."""
        missed, answer, received = 0, None, list[int]()
        # Importing Ray comes before the first word.
        patience = (Limits.startup if method == "reserve" else Limits.silent_host) / _GLANCE
        try:
            if not self.loss:
                link.send((method, args), fds)
            while not self.loss and answer is None:
                if gives_up():
                    self.end("was given up")
                elif link.wait(_GLANCE):
                    (answer, received), missed = link.receive(), 0
                elif (missed := missed + 1) > patience:
                    self.end("no longer answers")
        except (EOFError, OSError, ValueError):
            self.end("has ended")
        except BaseException:
            self.end("was interrupted")
            raise
        if answer is None:
            raise DriverLost(finding("host-lost", self.loss, details=self._last_words))
        if answer[1]:
            raise answer[1]
        return open(received[0], "rb") if received else answer[0]

    def end(self, how: str = "was closed") -> None:
        if not self.loss:
            self._last_words = Tail(self._log.fileno()).text(4096).strip()
            self.loss = f"The connection to the Ray cluster {how}, and every host is lost with it."
            self._process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(Limits.release)
            self.link.close()
            self._log.close()


class _PartOfAPod(NamedTuple):
    """Gives one chip of a map its own link to the driver of the whole pod."""

    whole: "RayHost"
    link: Link
    map_slot: tuple[int, int]


class RayHost:
    """Implements `Host` for all hosts together. `root` is where each reads /sys and /dev."""

    def __init__(
        self, pod_request: PodRequest, profile: Profile, root: Path, part: "_PartOfAPod | None" = None
    ) -> None:
        self.pod_request, self._profile, self.root = pod_request, profile, root
        self._driver: DriverClient = part.whole._driver if part else DriverClient()
        self._link = part.link if part else self._driver.link
        self._turn = threading.Lock()
        self._map_slot = part.map_slot if part else None
        # Or a set of strings would have another order on each host.
        self._hash_seed: str = part.whole._hash_seed if part else str(random.SystemRandom().randrange(1, 2**32))
        self._at_start = psutil.Process().environ()

    def _call(self, method: str, *args: Any, fds: Sequence[int] = ()) -> Any:
        with self._turn:  # `%tpu_doctor` may ask during a run on another thread
            return self._driver.call(self._link, method, args, fds)

    def _tell(self, method: str, *args: Any, fds: Sequence[int] = ()) -> Any:
        """Calls the driver, and returns None if it is lost. During a job, the next report tells of that."""
        with contextlib.suppress(DriverLost):
            return self._call(method, *args, fds=fds)

    def is_whole(self) -> bool:
        return bool(self._tell("is_whole"))

    def reserve(self, interrupted: Callable[[], int] = lambda: 0) -> None:
        """Gives back the hosts that it has, and takes a whole slice. Raises SetupError or BadUsage."""
        if self._driver.loss:
            self._driver = DriverClient()
            self._link = self._driver.link
        end, args = time.monotonic() + _TO_RESERVE, (self.pod_request, type(self._profile), self.root)
        try:
            self._driver.call(self._link, "reserve", args, gives_up=lambda: interrupted() or time.monotonic() > end)
        except DriverLost as error:
            if time.monotonic() <= end:
                raise
            message = f"Something listens at {self.pod_request.address}, but no hosts came from it in {_TO_RESERVE} s."
            fix = "check that this is the port of Ray's head (6379) or of its client server (`ray://HEAD:10001`)."
            raise SetupError(finding("host-lost", message, fix=fix, details=error.diagnosis.details)) from None

    def release(self) -> None:
        with contextlib.suppress(DriverLost):
            end = time.monotonic() + Limits.exit_hooks
            for method in ("close", "release"):
                with contextlib.suppress(KeyError):  # it has never had hosts
                    self._driver.call(self._link, method, (), gives_up=lambda: time.monotonic() > end)
        self._driver.end()

    def machines(self) -> list[Machine]:
        return list(self._call("on_all", remote(HostAgent.inspect)))

    def configure(self, profile: Profile, all_cores: Layout, overrides: Sequence[dict[str, str | None]]) -> None:
        """Gives every host the backend and the layout. `overrides` has each host's own variables for its workers."""
        self._profile = profile
        self._call("on_all", remote(HostAgent.use, type(profile), all_cores, overrides))

    def install(
        self,
        work: Mapping[int, tuple[Plan, Installed]],
        on_activity: Callable[[str], None],
        interrupted: Callable[[], int],
    ) -> list[str]:
        """Installs on those hosts side by side, and returns what to tell the user."""
        self._call("begin_install", dict(work))
        while busy := self._call("follow_install", bool(interrupted())):
            on_activity("; ".join(f"host {host}: {doing}" for host, doing in busy.items()))
        return [] if interrupted() else list(self._call("end_install"))

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that are sent to the hosts. Each host adds its own."""
        return {"PYTHONHASHSEED": self._hash_seed, **travelling_variables(os.environ, self._at_start)}

    def use(self, profile: Profile) -> None:
        self._profile = profile

    def inspect(self) -> Inspection:
        return self.machines()[0].inspection

    def find_chips(self) -> Chips | None:
        """Returns the chips of the kernel's own machine, which the kernel could take."""
        return find_chips(self.root)

    def find_obstacles(self, chips: Chips, taken_by: str) -> list[Diagnosis]:
        by_host = self._call("on_all", remote(HostAgent.find_obstacles))
        return [obstacle.on_host(host) for host, found in enumerate(by_host) for obstacle in found]

    def end_strays(self, limits: Limits) -> None:
        with contextlib.suppress(SetupError):  # lost hosts are replaced before the next job
            self._call("on_all", remote(Host.end_strays, limits))

    def warm_for(self, environment: Mapping[str, str]) -> str | None:
        return self._tell("warm_for", dict(environment))

    def split(self, job: Job, count: int, interrupted: Callable[[], int]) -> list[Host]:
        pairs = [socket_pair() for _ in range(count)]
        with contextlib.ExitStack() as stack:
            places = self._call("split", job, fds=[stack.enter_context(theirs).fileno() for _, theirs in pairs])
        parts = (_PartOfAPod(self, Link(ours), place) for (ours, _), place in zip(pairs, places, strict=True))
        return [RayHost(self.pod_request, self._profile, self.root, part) for part in parts]

    def start(self, job: Job) -> None:
        self._job, self._last = job, blank(job.layout.cores + job.layout.hosts)
        self._tell("start", replace(job, path=_own_path(job.path), map_slot=self._map_slot, withheld={}), str(home()))

    def submit(self, cell: Cell, inputs: BinaryIO) -> None:
        if (kept_update := cell.kept_update) and (path := kept_update.process_changes.path) is not None:
            cell = replace(
                cell,
                kept_update=replace(
                    kept_update, process_changes=replace(kept_update.process_changes, path=_own_path(path))
                ),
            )
        time_left = None if cell.deadline is None else cell.deadline - self._job.clock()
        self._tell("submit", cell, time_left, _names.setdefault(inputs, os.urandom(8).hex()), fds=[inputs.fileno()])

    def _report(self, method: str, *args: Any) -> Report:
        if report := self._tell(method, *args):
            self._last = report
            return self._last
        time.sleep(args[0] if method == "poll" else 0)
        lost = tuple(
            (job_process, e.HostLost(self._driver.loss, is_one_host=False))
            for job_process in self._job.layout.job_processes
        )
        return replace(without_news(self._last, is_running=False), events=lost)

    def poll(self, timeout: float, *, exact_ram: bool = False) -> Report:
        return self._report("poll", timeout, exact_ram)

    def look(self) -> Report:
        return self._report("look")

    def stop(self, *, is_clean: bool) -> Report:
        return self._report("stop", is_clean)

    def dismiss(self, timeout: float) -> None:
        self._tell("dismiss", timeout)

    def dump_stacks(self, frozen: Sequence[int], starved: Sequence[int]) -> None:
        self._tell("dump_stacks", frozen, starved)

    def send_command(self, slots: Sequence[int], counter: int, value: int) -> None:
        self._tell("send_command", slots, counter, value)

    def answer(self, slot: int, line: str) -> None:
        self._tell("answer", slot, line)

    def reply(self, request: str, answer: dict[str, str]) -> None:
        self._tell("reply", request, answer)

    def end_cores(self) -> None:
        self._tell("end_cores")

    def fetch_results(self) -> BinaryIO | None:
        return self._tell("fetch_results")

    def close(self) -> None:
        with contextlib.suppress(KeyError):  # it has never had hosts
            self._tell("close")
        if self._map_slot:
            self._link.close()


def _own_path(path: Sequence[str]) -> list[str]:
    return own_entries([*path, *package_parents()])
