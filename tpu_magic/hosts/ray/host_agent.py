"""Answers the driver's requests on one host, inside its actor.

`HostAgent` has a `SlotAgent` for each map slot. That drives a `LocalHost`, and translates paths and clocks between the
notebook's machine and this one.
"""

import contextlib
import dataclasses
import os
import platform
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from tpu_magic.backends.profile import Profile
from tpu_magic.diagnosis.catalogue import Diagnosis
from tpu_magic.hosts.host import Host, Inspection
from tpu_magic.hosts.local.host import LocalHost
from tpu_magic.hosts.ray.exchange_server import ExchangeServer, ExchangeState
from tpu_magic.hosts.ray.files.host_files import HostFiles, is_inside
from tpu_magic.hosts.ray.remote_call import Answer, RemoteCall, remote
from tpu_magic.hosts.ray.slices import Node, runtime_variables
from tpu_magic.install.inspection import Installed
from tpu_magic.install.keep_imported_torch import remove_abandoned_copies
from tpu_magic.install.plan import Plan
from tpu_magic.ipc.channels import memory_file
from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.protocol.frames import is_library
from tpu_magic.protocol.job import Cell, Job, Layout
from tpu_magic.protocol.report import Report

# These events never name a path under `HostFiles.root`, and some of them are frequent.
_WITHOUT_PATHS = (e.Plotted, e.Displayed, e.Forwarded, e.ResultsWritten, e.CellEnded, e.SecretsSeen)
# Ray sets these for its own workers. The first would take `breakpoint()` from our debugger.
_RAYS_OWN = ("PYTHONBREAKPOINT", "OMP_NUM_THREADS", "RAY_")
# A report, and the cores' requests for files: for each, whether all hosts want them.
HostReport = tuple[Report, list[bool]]


class SlotAgent:
    """Runs one map slot's jobs, a call at a time. Jobs arrive and reports leave with the notebook's paths."""

    def __init__(
        self,
        host: Host,
        folder: str,
        host_files: str,
        exchange_server: ExchangeServer,
        environment: Callable[[Mapping[str, str]], dict[str, str]],
    ) -> None:
        self.host, self.turn = host, threading.Lock()
        self._folder, self._host_files, self._exchange_server, self._environment = (
            folder,
            host_files,
            exchange_server,
            environment,
        )
        self._shared: Sequence[str] = ()
        self._exchange_state: ExchangeState | None = None
        self._results = ""
        self._memory: BinaryIO | None = None
        self.has_job = False

    def _here(self, path: str) -> str:
        return path if not path or is_inside(path, self._shared) else self._host_files + path

    def _import_path(self, entries: Sequence[str]) -> list[str]:
        return [*map(self._here, entries), *(entry for entry in sys.path if is_library(os.path.join(entry, "")))]

    def own(self, job: Job) -> Job:
        """Returns the job with this host's environment and compile cache."""
        cache = job.compile_cache and os.path.join(self._folder, "compile-cache")
        return replace(job, environment=self._environment(job.environment), compile_cache=cache)

    def warm_for(self, variables: Mapping[str, str]) -> str | None:
        return self.host.warm_for(self._environment(variables))

    def start(self, job: Job, shared: Sequence[str]) -> None:
        self._shared, self._exchange_state = shared, None
        job = replace(self.own(job), directory=self._here(job.directory), path=self._import_path(job.path))
        if job.pod:
            self._exchange_state = self._exchange_server.open(job.pod.job_name)
            job = replace(
                job, pod=replace(job.pod, exchange_socket=self._exchange_server.path, host_files=self._host_files)
            )
        os.makedirs(job.directory, exist_ok=True)
        self._job, self.has_job = job, True
        self.host.start(job)

    def submit(self, cell: Cell, time_left: float | None, inputs: BinaryIO) -> None:
        shutil.rmtree(self._results, ignore_errors=True)
        rules, results, self._results = cell.checkpoints, cell.results.folder, ""
        if results and not is_inside(results, self._shared):
            results = self._results = os.path.join(self._folder, f"results-{os.urandom(4).hex()}")
        if kept_update := cell.kept_update:
            changes = kept_update.process_changes
            directory, path = changes.directory and self._here(changes.directory), changes.path
            if directory:
                os.makedirs(directory, exist_ok=True)
            changes = replace(changes, directory=directory, path=None if path is None else self._import_path(path))
            kept_update = replace(kept_update, process_changes=changes)
        if self._exchange_state:
            self._exchange_state.begin_cell()
        cell = replace(
            cell,
            results=replace(cell.results, folder=results),
            checkpoints=replace(
                rules,
                folder=self._here(rules.folder),
                resume_from=self._here(rules.resume_from),
                of_others=frozenset(map(self._here, rules.of_others)),
            ),
            deadline=None if time_left is None else self._job.clock() + time_left,
            kept_update=kept_update,
        )
        self.host.submit(cell, inputs)

    def poll(self, timeout: float, exact_ram: bool) -> HostReport:
        return self._translated(self.host.poll(timeout, exact_ram=exact_ram))

    def look(self) -> HostReport:
        return self._translated(self.host.look())

    def stop(self, is_clean: bool) -> HostReport:
        report, self.has_job = self.host.stop(is_clean=is_clean), False
        self._exchange_server.close(self._job.pod.job_name if self._job.pod else "")
        return self._translated(report)

    def _translated(self, report: Report) -> HostReport:
        # Each machine has its own clock, so all count from the start of their job or cell.
        origin, sharing = report.launched_ns - 1, self._exchange_state.sharing if self._exchange_state else []
        for slot in report.slots:
            assert isinstance(slot.counters, list)
            slot.counters[c.STARTED_NS] = slot.counters[c.STARTED_NS] and max(1, slot.counters[c.STARTED_NS] - origin)
        events = tuple((slot, self._without_host_files(event)) for slot, event in report.events)
        report = replace(report, events=events, launched_ns=1, now_ns=report.now_ns - origin)
        return report, [sharing.pop()] if sharing else []

    def _without_host_files(self, value: Any) -> Any:
        if type(value) is str:
            return value.replace(self._host_files, "")
        if isinstance(value, tuple):
            return getattr(type(value), "_make", tuple)(map(self._without_host_files, value))
        if isinstance(value, _WITHOUT_PATHS) or not dataclasses.is_dataclass(value) or isinstance(value, type):
            return value
        return replace(value, **{name: self._without_host_files(part) for name, part in vars(value).items()})

    def note_shared(self) -> None:
        if self._exchange_state:
            self._exchange_state.note_shared()

    def results_file(self, name: str) -> tuple[str, int]:
        """Returns the path of a results file on this host, and its size."""
        path = os.path.join(self._results, name)
        return path, os.path.getsize(path) if os.path.isfile(path) else 0

    def results_in_memory(self) -> tuple[str, int]:
        if self._memory:
            self._memory.close()
        self._memory = memory = self.host.fetch_results()
        return (f"/proc/self/fd/{memory.fileno()}", os.fstat(memory.fileno()).st_size) if memory else ("", 0)


@dataclass(frozen=True)
class Machine:
    """Describes one host of a pod for setup."""

    address: str
    python: str
    ray: str
    inspection: Inspection


class _Installation:
    """Implements the installer's `Steps`, so that the driver can follow an install and call it off."""

    def __init__(self) -> None:
        self.doing, self.is_called_off = "", False

    @contextlib.contextmanager
    def step(self, text: str) -> Iterator[None]:
        self.doing = text
        yield

    def note_activity(self, text: str) -> None:
        if self.is_called_off and self.doing != "Install":  # half an installation is worse than either end of it
            raise InterruptedError


class HostAgent:
    """Holds all that lives in one host's actor. Map slot 0 is the whole host's, and the others are a map's."""

    def __init__(self, folder: str) -> None:
        self.host_files, self._folder = HostFiles(folder), folder
        self._slot_agents: dict[int, SlotAgent] = {}
        self._inputs: dict[str, BinaryIO] = {}
        self._installation = _Installation()
        self._overrides: dict[str, str | None] = {}

    def meet(self, host: int, peers: Sequence[Any]) -> None:
        self._index, self.exchange_server = host, ExchangeServer(os.path.join(self._folder, "post"), host, peers)

    def answer(self, call: RemoteCall[Answer], map_slot: int, *blobs: bytes) -> Answer:
        """Makes the call on the object that its method belongs to. `blobs` come before its other arguments."""
        owner, name = call.method.__qualname__.split(".")
        for part in (self, self.host_files, self.exchange_server):
            if type(part).__name__ == owner:
                return call.method(part, *blobs, *call.args, **call.keywords)
        with (slot_agent := self._slot_agents[map_slot]).turn:
            # The methods of `Host` that need no translation go straight to the host.
            method: Callable[..., Answer] = getattr(slot_agent.host if owner == Host.__name__ else slot_agent, name)
            return method(*call.args, **call.keywords)

    def ping(self) -> None:
        pass

    def _slot_agent_for(self, host: Host) -> SlotAgent:
        return SlotAgent(host, self._folder, self.host_files.root, self.exchange_server, self._environment)

    def open(self, profile: type[Profile], root: Path, nodes: Sequence[Node]) -> None:
        self._profile, self._nodes = profile(), nodes
        self._host = LocalHost(self._profile, root)
        self._slot_agents[0] = self._slot_agent_for(self._host)

    def inspect(self) -> Machine:
        version = sys.modules["ray"].__version__
        return Machine(self._nodes[self._index].address, platform.python_version(), version, self._host.inspect())

    def use(self, profile: type[Profile], all_cores: Layout, overrides: Sequence[dict[str, str | None]]) -> None:
        """Takes the backend and the layout for later jobs. `overrides` has an entry for each host."""
        if type(self._profile) is not profile:
            self._profile = profile()
            self._host.use(self._profile)
        self._all_cores, self._overrides = all_cores, overrides[self._index]
        remove_abandoned_copies()

    def _environment(self, of_notebook: Mapping[str, str]) -> dict[str, str]:
        own = {name: value for name, value in os.environ.items() if not name.startswith(_RAYS_OWN)}
        if self._all_cores.virtual:
            address, links = self._nodes[self._index].address, psutil.net_if_addrs().items()
            link = next((name for name, found in links if any(one.address == address for one in found)), None)
            of_the_pod: dict[str, str | None] = {"GLOO_SOCKET_IFNAME": link}
        else:
            of_the_pod = runtime_variables(self._nodes, self._index, own)
        merged = {**own, **of_notebook, **of_the_pod, **self._overrides}
        return self._profile.environment({k: v for k, v in merged.items() if v is not None}, self._all_cores)

    def find_obstacles(self) -> list[Diagnosis]:
        chips = self._host.find_chips()
        return self._host.find_obstacles(chips, "") if chips else []

    def install(self, plan: Plan, before: Installed) -> list[str]:
        """Applies the plan on this host, and returns what to tell the user."""
        from tpu_magic.install.installer import apply_plan

        self._installation = _Installation()
        apply_plan(plan, self._profile.installer_flags(plan, before), self._installation, lambda _: self._host.close())
        return self._profile.after_install(plan, before)

    def follow_install(self, is_called_off: bool) -> str:
        self._installation.is_called_off = is_called_off
        return self._installation.doing

    def write_inputs(self, data: bytes, name: str, offset: int) -> None:
        if name not in self._inputs:
            self._inputs[name] = open(memory_file("inputs"), "wb")
        self._inputs[name].seek(offset)
        self._inputs[name].write(data)
        self._inputs[name].flush()

    def drop_inputs(self, name: str) -> None:
        if file := self._inputs.pop(name, None):
            file.close()

    def submit(self, map_slot: int, cell: Cell, time_left: float | None, inputs: str) -> None:
        self.answer(remote(SlotAgent.submit, cell, time_left, self._inputs[inputs]), map_slot)

    def split(self, job: Job, map_slots: Sequence[Sequence[int]]) -> None:
        """Makes an agent for each of this host's map slots. `map_slots` has an entry for each host."""
        own = map_slots[self._index]
        hosts = self._host.split(replace(self._slot_agents[0].own(job), path=[]), len(own), lambda: 0)
        self._slot_agents.update(zip(own, map(self._slot_agent_for, hosts), strict=True))

    def close(self, map_slot: int) -> None:
        with (slot_agent := self._slot_agents.pop(map_slot) if map_slot else self._slot_agents[0]).turn:
            if slot_agent.has_job:
                slot_agent.stop(is_clean=False)
            slot_agent.host.close()
