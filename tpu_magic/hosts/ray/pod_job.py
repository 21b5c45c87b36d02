"""Runs one job at a time on several hosts, as if they were one. This runs in the driver.

A checkpoint, the results and the end of a cell are reported only once their files have reached the notebook's machine,
because "succeeded" and "the last checkpoint" must outlive every host.
"""

import contextlib
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import ray

from tpu_magic.faults import FaultGuard
from tpu_magic.hosts.host import Host
from tpu_magic.hosts.ray.files.code_upload import named_files, own_modules
from tpu_magic.hosts.ray.files.file_sync import CHUNK, FileSync, SyncJob
from tpu_magic.hosts.ray.files.host_files import files_under, is_inside
from tpu_magic.hosts.ray.host_agent import HostAgent, HostReport, SlotAgent
from tpu_magic.hosts.ray.merge_reports import ReportMerger
from tpu_magic.hosts.ray.remote_call import RemoteCall, remote
from tpu_magic.hosts.ray.reservation import HostGone, HostHandle, answers, ask_all
from tpu_magic.ipc.channels import memory_file
from tpu_magic.machine.files import make_private_folder, replacing
from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.protocol.job import ONE_PROGRAM, Cell, Job, Pod
from tpu_magic.protocol.report import Report, SlotReport

# So that a few small files do not cost a whole tick.
_MOMENT = 0.05
# A report waits this long for a slow host, and then goes without its news.
_LATE = 0.5


class PendingFiles:
    """Holds back a job's events until their files have come. A thread copies them in order while the cores train."""

    def __init__(
        self, job: Job, handles: Sequence[HostHandle], map_slot: int, file_sync: FileSync, lead: Callable[[], int]
    ) -> None:
        self._job, self._handles, self._map_slot, self._file_sync, self._lead = job, handles, map_slot, file_sync, lead
        self._thread = ThreadPoolExecutor(1)
        self._released: deque[tuple[int, e.Event]] = deque()
        self._fault_guard = FaultGuard(lambda *fault: self._released.append((e.JOB_PROCESS, e.Faulted(*fault))))
        self._run: SyncJob | None = None
        # The newest task that cores or the kernel wait for.
        self._awaited: Future[None] | None = None
        self._ticks = self._moved = 0
        self._memory: BinaryIO | None = None
        self._sender: HostHandle | None = None
        self._ends: dict[int, e.Event] = {}
        self._has_results = True

    def begin_cell(self, cell: Cell, run: SyncJob, notices: Sequence[str]) -> None:
        self._results, self._run = cell.results.folder, run if cell.results.folder else None
        self._ends, self._memory, self._sender, self._has_results = {}, None, None, True
        self._released.extend((e.JOB_PROCESS, e.Notice(text)) for text in notices)

    def _later(self, task: Callable[..., None], *args: Any) -> Future[None]:
        def carry() -> None:
            with self._fault_guard.surviving("carrying files"), contextlib.suppress(HostGone):  # a report tells of that
                task(*args)

        return self._thread.submit(carry)

    def screen(self, report: Report) -> Report:
        """Returns the report without the events that wait for files, and with those whose files have come."""
        passing, layout = [], self._job.layout
        for slot, event in report.events:
            if isinstance(event, e.Checkpointed):
                self._later(self._carry_checkpoint, slot, event)
            elif isinstance(event, e.ResultsWritten):
                task = self._later(self._carry_results, slot, event)
                self._awaited = self._awaited if event.lacks_weights else task
            elif isinstance(event, e.CellEnded) or _is_clean_exit(report, slot, event):
                if slot not in self._ends:
                    self._ends[slot] = event
                    if len(self._ends) == (self._job.runners if isinstance(event, e.CellEnded) else layout.hosts):
                        self._awaited = self._later(self._carry_the_rest, list(self._ends.items()))
            else:
                passing.append((slot, event))
        if self._awaited and not wait([self._awaited], _MOMENT).done:
            self._ticks += self._moved != self._file_sync.chunks_moved  # or the watchdog would see a hang
            self._moved = self._file_sync.chunks_moved
        slots = tuple(map(self._with_ticks, report.slots)) if self._ticks else report.slots
        return replace(report, slots=slots, events=(*self._take_released(), *passing))

    def _with_ticks(self, slot: SlotReport) -> SlotReport:
        counters = list(slot.counters)
        counters[c.TICKS] += self._ticks
        return replace(slot, counters=counters)

    def _take_released(self) -> list[tuple[int, e.Event]]:
        return [self._released.popleft() for _ in range(len(self._released))]

    def _bring(self) -> None:
        if self._run:
            remarks = self._file_sync.bring(self._handles, self._handles[self._lead()].index, self._run)
            self._released.extend((e.JOB_PROCESS, remark) for remark in remarks)

    def _carry_checkpoint(self, slot: int, event: e.Checkpointed) -> None:
        if not event.is_resumed:
            self._bring()
        if os.path.exists(event.path):  # or a newer one has taken its place, or a warning says why not
            self._released.append((slot, event))

    def _carry_results(self, slot: int, event: e.ResultsWritten) -> None:
        handle, manifest = self._handles[self._job.layout.host_of(slot)], event.manifest
        had_results, self._has_results = self._has_results, self._has_results and event.lacks_weights
        if manifest["file"] and self._run and not is_inside(self._results, self._run.shared):
            source = handle.ask(remote(SlotAgent.results_file, manifest["file"]), self._map_slot)
            try:
                make_private_folder(Path(self._results))
                with replacing(Path(self._results, manifest["file"])) as file:
                    self._file_sync.copy(handle, *source, file)
            except OSError as error:
                if event.lacks_weights or any(entry["place"] == "memory" for entry in manifest["entries"]):
                    raise
                self._memory = self._in_memory(handle, source)
                entries = [{**entry, "place": "memory"} for entry in manifest["entries"]]
                event = replace(event, manifest={**manifest, "entries": entries, "disk_trouble": str(error.strerror)})
        self._sender, self._has_results = (
            self._sender if event.lacks_weights else handle,
            had_results or not event.lacks_weights,
        )
        self._released.append((slot, event))

    def _in_memory(self, handle: HostHandle, source: tuple[str, int]) -> BinaryIO:
        self._file_sync.copy(handle, *source, file := open(memory_file("results"), "w+b"))
        file.flush()
        return file

    def _carry_the_rest(self, ends: list[tuple[int, e.Event]]) -> None:
        with self._fault_guard.surviving("carrying files"):
            self._bring()
        if any(handle.loss for handle in self._handles):
            return  # a report tells of that, and what the host had written has not come
        if not self._has_results:
            self._released.append(
                (e.JOB_PROCESS, e.HostLost("The results could not be brought from their host.", is_one_host=False))
            )
        self._released.extend(ends)

    def share(self, asker: HostHandle, with_all: bool) -> None:
        def task() -> None:
            try:
                self._bring()
                if self._run:
                    self._file_sync.send(self._handles if with_all else [asker], (), self._run)
            finally:
                ask_all([asker], remote(SlotAgent.note_shared), self._map_slot)

        self._awaited = self._later(task)

    def close(self) -> list[tuple[int, e.Event]]:
        """Fetches the last files once the cores are gone, also of a failed run, and returns the remaining events."""
        self._later(self._bring)
        self._thread.shutdown()
        return self._take_released()

    def take_memory(self) -> BinaryIO | None:
        """Returns the results for which a disk had no room."""
        memory, self._memory = self._memory, None
        with contextlib.suppress(HostGone):
            if not memory and self._sender:
                source = self._sender.ask(remote(SlotAgent.results_in_memory), self._map_slot)
                return self._in_memory(self._sender, source) if source[1] else None
        return memory


def _is_clean_exit(report: Report, slot: int, event: e.Event) -> bool:
    job_process = report.slots[slot].counters
    return isinstance(event, e.Exited) and event.pid == job_process[c.PID] and job_process[c.STAGE] == c.Stage.DONE


class InputUploads:
    """Tracks which inputs each host has. A map's slots share one of these, since their items share the inputs."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._held: dict[HostHandle, str] = {}

    def send(self, handles: Sequence[HostHandle], name: str, fd: int) -> None:
        """Sends the inputs to the hosts that lack them. Each chunk is put into Ray's store only once."""
        with self._turn:
            takers = [handle for handle in handles if self._held.get(handle) != name]
            pending: dict[HostHandle, Future[bytes]] = {}
            self._held.update(dict.fromkeys(takers, name))
            for offset in range(0, os.fstat(fd).st_size or 1, CHUNK) if takers else ():
                blob = ray.put(os.pread(fd, CHUNK, offset))
                answers(pending)
                call = RemoteCall(HostAgent.write_inputs, (name, offset), {})
                pending = {taker: taker.send(call, blobs=[blob]) for taker in takers}
            answers(pending)

    def drop(self) -> None:
        """Frees the inputs on every host. The cores keep what they have opened."""
        with self._turn:
            answers({handle: handle.send(remote(HostAgent.drop_inputs, name)) for handle, name in self._held.items()})
            self._held.clear()


class PodJob:
    """Has the methods of `Host` that concern a job. `shared` says which of some folders all hosts have too."""

    def __init__(
        self,
        handles: Sequence[HostHandle],
        map_slot: int,
        file_sync: FileSync,
        input_files: InputUploads,
        shared: Callable[[Sequence[str]], list[str]],
    ) -> None:
        self._all, self._map_slot, self._file_sync, self._input_files, self._find_shared = (
            handles,
            map_slot,
            file_sync,
            input_files,
            shared,
        )
        self._run = SyncJob("", "", ())

    def _ask(self, call: RemoteCall[None]) -> None:
        ask_all(self._handles, call, self._map_slot)

    def warm_for(self, variables: dict[str, str]) -> str | None:
        found = ask_all(self._all, remote(SlotAgent.warm_for, variables), self._map_slot)
        markers = list(filter(None, found.values()))
        return " ".join(markers) if len(markers) == len(self._all) else None

    def start(self, job: Job, home: str) -> None:
        self._job, self._handles = job, self._all[: job.layout.hosts]
        self._shared = self._find_shared([job.directory, home])
        self._merger, self._polls = ReportMerger(job.layout, job.mode), dict[HostHandle, Future[bytes]]()
        self._pending_files = PendingFiles(
            job, self._handles, self._map_slot, self._file_sync, lambda: self._merger.lead
        )
        addresses, topology = tuple(handle.node.address for handle in self._handles), self._handles[0].node.topology
        pod = Pod(0, addresses, "", os.urandom(8).hex(), random.SystemRandom().randrange(20_000, 30_000), topology)
        jobs = (
            replace(job, pod=replace(pod, host=host) if len(addresses) > 1 else None) for host in range(len(addresses))
        )
        answers(
            {
                m: m.send(remote(SlotAgent.start, own, self._shared), self._map_slot)
                for m, own in zip(self._handles, jobs, strict=True)
            }
        )

    def submit(self, cell: Cell, time_left: float | None, name: str, fd: int) -> None:
        began, job, rules = time.monotonic(), self._job, cell.checkpoints
        if changes := cell.kept_update and cell.kept_update.process_changes:
            job = replace(job, directory=changes.directory or job.directory, path=changes.path or job.path)
        if self._run.replaced != (replaced := os.path.join(os.path.dirname(cell.results.folder), "replaced")):
            self._run = SyncJob(rules.folder, replaced, self._shared)
        self._job, self._run.shared = job, self._shared
        named, notices = named_files(cell, job.directory, self._shared)
        self._pending_files.begin_cell(cell, self._run, notices)
        if cell.results.folder:  # the probe has no files
            earlier = [rules.resume_from, *files_under(rules.resume_from)] if rules.resume_from else []
            if os.path.isfile(rules.resume_from):
                earlier += files_under(f"{rules.resume_from.removesuffix('.pt')}.shards")
            self._file_sync.send(self._handles, [*own_modules(job.path, self._shared), *named, *earlier], self._run)
        self._input_files.send(self._handles, name, fd)
        time_left = None if time_left is None else time_left - (time.monotonic() - began)
        ask_all(self._handles, remote(HostAgent.submit, self._map_slot, cell, time_left, name))
        if not self._map_slot:
            self._input_files.drop()

    def _gather(self, patience: float | None, call: RemoteCall[HostReport]) -> Report:
        for handle in self._handles:
            if handle not in self._polls and not handle.loss:
                self._polls[handle] = handle.send(call, self._map_slot)
        wait([poll for handle, poll in self._polls.items() if not handle.loss], patience or 0)
        due = [handle for handle, poll in self._polls.items() if patience is None or poll.done() or handle.loss]
        found = answers({handle: self._polls.pop(handle) for handle in due})
        host_of = {handle: host for host, handle in enumerate(self._handles)}
        losses = {host: handle.loss for handle, host in host_of.items() if handle.loss}
        merged = self._merger.merge({host_of[handle]: report for handle, (report, _) in found.items()}, losses)
        for handle, (_, requests) in found.items():
            for with_all in requests:
                self._pending_files.share(handle, with_all)
        return self._pending_files.screen(merged)

    def poll(self, timeout: float, exact_ram: bool) -> Report:
        return self._gather(timeout + _LATE, remote(SlotAgent.poll, timeout, exact_ram))

    def look(self) -> Report:
        return self._gather(_LATE, remote(SlotAgent.look))

    def stop(self, is_clean: bool) -> Report:
        late = [self._gather(None, remote(SlotAgent.look))] if self._polls else []
        last = self._gather(None, remote(SlotAgent.stop, is_clean))
        events = [pair for report in (*late, last) for pair in report.events]
        slots = [
            replace(slot, stdout=earlier.stdout + slot.stdout, stderr=earlier.stderr + slot.stderr)
            for report in late
            for earlier, slot in zip(report.slots, last.slots, strict=True)
        ]
        return replace(last, slots=tuple(slots) or last.slots, events=(*events, *self._pending_files.close()))

    def _on(self, host: int, slots: Sequence[int]) -> list[int]:
        """Returns those of the slots that a host has, by its own numbers for them."""
        layout = self._job.layout
        own = (slot for slot in slots if layout.host_of(slot) == host)
        return [slot % layout.host_cores if 0 <= slot < layout.cores else e.JOB_PROCESS for slot in own]

    def _ask_each(self, calls: dict[int, RemoteCall[None]]) -> None:
        handles = {self._handles[host]: call for host, call in calls.items()}
        answers({handle: handle.send(call, self._map_slot) for handle, call in handles.items() if not handle.loss})

    def dump_stacks(self, frozen: Sequence[int], starved: Sequence[int]) -> None:
        hosts = range(len(self._handles))
        self._ask_each({at: remote(Host.dump_stacks, self._on(at, frozen), self._on(at, starved)) for at in hosts})

    def send_command(self, slots: Sequence[int], counter: int, value: int) -> None:
        layout = self._job.layout
        if (counter, value) == (c.SEND_RESULTS, c.SEND_ALL) and slots[0] in layout.job_processes:
            self._merger.lead = layout.host_of(slots[0])
            # A sharded tensor is read by all together.
            slots = layout.job_processes if self._job.mode in ONE_PROGRAM else slots
        by_host = {host: own for host in range(len(self._handles)) if (own := self._on(host, slots))}
        self._ask_each({host: remote(Host.send_command, own, counter, value) for host, own in by_host.items()})

    def answer(self, slot: int, line: str) -> None:
        layout = self._job.layout
        own = slot % layout.host_cores if slot < layout.cores else layout.host_cores
        self._ask_each({layout.host_of(slot): remote(Host.answer, own, line)})

    def reply(self, request: str, answer: dict[str, str]) -> None:
        self._ask(remote(Host.reply, request, answer))

    def dismiss(self, timeout: float) -> None:
        self._ask(remote(Host.dismiss, timeout))

    def end_cores(self) -> None:
        self._ask(remote(Host.end_cores))

    def fetch_results(self) -> Any:
        return self._pending_files.take_memory()

    def close(self) -> None:
        ask_all(self._all, remote(HostAgent.close, self._map_slot))
