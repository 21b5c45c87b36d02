"""On each host: one lane's local Host, and the translation between the notebook's machine and this one."""

import dataclasses
import os
import shutil
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, BinaryIO

from tpu_magic.hosts.host import Host
from tpu_magic.hosts.ray.mirror import is_inside
from tpu_magic.hosts.ray.post_office import Letters, PostOffice
from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.protocol.frames import is_library
from tpu_magic.protocol.job import Cell, Job
from tpu_magic.protocol.report import Report

# These never name a file of the mirror's, and some are many.
_WITHOUT_PATHS = (e.Plotted, e.Displayed, e.Forwarded, e.ResultsWritten, e.CellEnded, e.SecretsSeen)


class Desk:
    """Its calls take turns. Paths and jobs arrive as the notebook's, and reports leave as that."""

    def __init__(
        self,
        host: Host,
        folder: str,
        mirror: str,
        office: PostOffice,
        environment: Callable[[Mapping[str, str]], dict[str, str]],
    ) -> None:
        self.host, self.turn = host, threading.Lock()
        self._folder, self._mirror, self._office, self._environment = folder, mirror, office, environment
        self._shared: Sequence[str] = ()
        self._letters: Letters | None = None
        self._results = ""
        self._memory: BinaryIO | None = None
        self.has_job = False

    def _here(self, path: str) -> str:
        return path if not path or is_inside(path, self._shared) else self._mirror + path

    def _import_path(self, entries: Sequence[str]) -> list[str]:
        return [*map(self._here, entries), *(entry for entry in sys.path if is_library(os.path.join(entry, "")))]

    def own(self, job: Job) -> Job:
        cache = job.compile_cache and os.path.join(self._folder, "compile-cache")
        return replace(job, environment=self._environment(job.environment), compile_cache=cache)

    def warm_for(self, variables: Mapping[str, str]) -> str | None:
        return self.host.warm_for(self._environment(variables))

    def start(self, job: Job, shared: Sequence[str]) -> None:
        self._shared, self._letters = shared, None
        job = replace(self.own(job), directory=self._here(job.directory), path=self._import_path(job.path))
        if job.pod:
            self._letters = self._office.open(job.pod.launch)
            job = replace(job, pod=replace(job.pod, office=self._office.path, mirror=self._mirror))
        os.makedirs(job.directory, exist_ok=True)
        self._job, self.has_job = job, True
        self.host.start(job)

    def submit(self, cell: Cell, time_left: float | None, inputs: BinaryIO) -> None:
        shutil.rmtree(self._results, ignore_errors=True)
        rules, results, self._results = cell.checkpoints, cell.results.folder, ""
        if results and not is_inside(results, self._shared):
            results = self._results = os.path.join(self._folder, f"results-{os.urandom(4).hex()}")
        if sequel := cell.sequel:
            changes = sequel.surroundings
            directory, path = changes.directory and self._here(changes.directory), changes.path
            if directory:
                os.makedirs(directory, exist_ok=True)
            changes = replace(changes, directory=directory, path=None if path is None else self._import_path(path))
            sequel = replace(sequel, surroundings=changes)
        if self._letters:
            self._letters.begin_cell()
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
            sequel=sequel,
        )
        self.host.submit(cell, inputs)

    def report(self, method: str, *args: Any) -> tuple[Report, list[bool]]:
        """With the cores' requests for files."""
        *given, keywords = args
        report: Report = getattr(self.host, method)(*given, **keywords)
        if method == "stop":
            self.has_job = False
            self._office.close(self._job.pod.launch if self._job.pod else "")
        # Each machine has its own clock, so all count from their launch.
        origin, sharing = report.launched_ns - 1, self._letters.sharing if self._letters else []
        for slot in report.slots:
            assert isinstance(slot.counters, list)
            slot.counters[b.STARTED_NS] = slot.counters[b.STARTED_NS] and max(1, slot.counters[b.STARTED_NS] - origin)
        events = tuple((slot, self._without_mirror(event)) for slot, event in report.events)
        report = replace(report, events=events, launched_ns=1, now_ns=report.now_ns - origin)
        return report, [sharing.pop()] if sharing else []

    def _without_mirror(self, value: Any) -> Any:
        if type(value) is str:
            return value.replace(self._mirror, "")
        if isinstance(value, tuple):
            return getattr(type(value), "_make", tuple)(map(self._without_mirror, value))
        if isinstance(value, _WITHOUT_PATHS) or not dataclasses.is_dataclass(value) or isinstance(value, type):
            return value
        return replace(value, **{name: self._without_mirror(part) for name, part in vars(value).items()})

    def note_shared(self) -> None:
        if self._letters:
            self._letters.note_shared()

    def results_file(self, name: str) -> tuple[str, int]:
        """Its path on this host, and its size."""
        path = os.path.join(self._results, name)
        return path, os.path.getsize(path) if os.path.isfile(path) else 0

    def results_in_memory(self) -> tuple[str, int]:
        if self._memory:
            self._memory.close()
        self._memory = memory = self.host.fetch_results()
        return (f"/proc/self/fd/{memory.fileno()}", os.fstat(memory.fileno()).st_size) if memory else ("", 0)

    def plainly(self, method: str, *args: Any) -> Any:
        """For the calls that need no translation."""
        return getattr(self.host, method)(*args)
