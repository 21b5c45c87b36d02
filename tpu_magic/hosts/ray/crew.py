"""In the driver: runs one job at a time on some hosts, as if they were one."""

import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

import ray

from tpu_magic.hosts.ray.arrivals import Arrivals
from tpu_magic.hosts.ray.courier import CHUNK, Consignment, Courier
from tpu_magic.hosts.ray.luggage import named_files, own_modules
from tpu_magic.hosts.ray.member import Member, answers, ask_all
from tpu_magic.hosts.ray.merging import Merger
from tpu_magic.hosts.ray.mirror import files_under
from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.protocol.job import ONE_PROGRAM, Cell, Job, Pod
from tpu_magic.protocol.report import Report

# A report waits this long for a slow host, and then goes without its news.
_LATE = 0.5


class Parcels:
    """Which inputs each host has. A map's lanes share one, since their items share the inputs."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._held: dict[Member, str] = {}

    def send(self, members: Sequence[Member], name: str, fd: int) -> None:
        """Each chunk is put into Ray's store once, and each host fetches it once."""
        with self._turn:
            takers = [member for member in members if self._held.get(member) != name]
            pending: dict[Member, Future[bytes]] = {}
            self._held.update(dict.fromkeys(takers, name))
            for offset in range(0, os.fstat(fd).st_size or 1, CHUNK) if takers else ():
                blob = ray.put(os.pread(fd, CHUNK, offset))
                answers(pending)
                pending = {taker: taker.send("station", "write_inputs", name, offset, blobs=[blob]) for taker in takers}
            answers(pending)

    def drop(self) -> None:
        """The cores keep what they have opened."""
        with self._turn:
            answers({member: member.send("station", "drop_inputs", name) for member, name in self._held.items()})
            self._held.clear()


class Crew:
    """Has the methods of `Host` that concern a job. `shared` says which of some folders all hosts have too."""

    def __init__(
        self,
        members: Sequence[Member],
        lane: int,
        courier: Courier,
        parcels: Parcels,
        shared: Callable[[Sequence[str]], list[str]],
    ) -> None:
        self._all, self._lane, self._courier, self._parcels, self._find_shared = members, lane, courier, parcels, shared
        self._run = Consignment("", "", ())

    def _ask(self, method: str, *args: Any) -> dict[Member, Any]:
        return ask_all(self._members, self._lane, method, *args)

    def warm_for(self, variables: dict[str, str]) -> str | None:
        markers = ask_all(self._all, self._lane, "warm_for", variables).values()
        return " ".join(markers) if len(markers) == len(self._all) and all(markers) else None

    def start(self, job: Job, home: str) -> None:
        self._job, self._members = job, self._all[: job.layout.hosts]
        self._shared = self._find_shared([job.directory, home])
        self._merger, self._polls = Merger(job.layout, job.mode), dict[Member, Future[bytes]]()
        self._arrivals = Arrivals(job, self._members, self._lane, self._courier, lambda: self._merger.lead)
        addresses, topology = tuple(member.node.address for member in self._members), self._members[0].node.topology
        pod = Pod(0, addresses, "", os.urandom(8).hex(), random.SystemRandom().randrange(20_000, 30_000), topology)
        jobs = (
            replace(job, pod=replace(pod, host=host) if len(addresses) > 1 else None) for host in range(len(addresses))
        )
        answers({m: m.send(self._lane, "start", own, self._shared) for m, own in zip(self._members, jobs, strict=True)})

    def submit(self, cell: Cell, time_left: float | None, name: str, fd: int) -> None:
        began, job, rules = time.monotonic(), self._job, cell.checkpoints
        if changes := cell.sequel and cell.sequel.surroundings:
            job = replace(job, directory=changes.directory or job.directory, path=changes.path or job.path)
        if self._run.replaced != (replaced := os.path.join(os.path.dirname(cell.results.folder), "replaced")):
            self._run = Consignment(rules.folder, replaced, self._shared)
        self._job, self._run.shared = job, self._shared
        named, notices = named_files(cell, job.directory, self._shared)
        self._arrivals.begin_cell(cell, self._run, notices)
        if cell.results.folder:  # the probe has no files
            earlier = [rules.resume_from, *files_under(rules.resume_from)] if rules.resume_from else []
            if os.path.isfile(rules.resume_from):
                earlier += files_under(f"{rules.resume_from.removesuffix('.pt')}.shards")
            self._courier.send(self._members, [*own_modules(job.path, self._shared), *named, *earlier], self._run)
        self._parcels.send(self._members, name, fd)
        time_left = None if time_left is None else time_left - (time.monotonic() - began)
        ask_all(self._members, "station", "submit", self._lane, cell, time_left, name)
        if not self._lane:
            self._parcels.drop()

    def _gather(self, patience: float | None, method: str, *args: Any) -> Report:
        for member in self._members:
            if member not in self._polls and not member.loss:
                self._polls[member] = member.send(self._lane, "report", method, *args)
        wait([poll for member, poll in self._polls.items() if not member.loss], patience or 0)
        due = [member for member, poll in self._polls.items() if patience is None or poll.done() or member.loss]
        found = answers({member: self._polls.pop(member) for member in due})
        host_of = {member: host for host, member in enumerate(self._members)}
        losses = {host: member.loss for member, host in host_of.items() if member.loss}
        merged = self._merger.merge({host_of[member]: report for member, (report, _) in found.items()}, losses)
        for member, (_, requests) in found.items():
            for with_all in requests:
                self._arrivals.share(member, with_all)
        return self._arrivals.screen(merged)

    def poll(self, timeout: float, exact_ram: bool) -> Report:
        return self._gather(timeout + _LATE, "poll", timeout, {"exact_ram": exact_ram})

    def look(self) -> Report:
        return self._gather(_LATE, "look", {})

    def stop(self, is_clean: bool) -> Report:
        late = [self._gather(None, "look", {})] if self._polls else []
        last = self._gather(None, "stop", {"is_clean": is_clean})
        events = [pair for report in (*late, last) for pair in report.events]
        slots = [
            replace(slot, stdout=earlier.stdout + slot.stdout, stderr=earlier.stderr + slot.stderr)
            for report in late
            for earlier, slot in zip(report.slots, last.slots, strict=True)
        ]
        return replace(last, slots=tuple(slots) or last.slots, events=(*events, *self._arrivals.close()))

    def _each_with_its(self, method: str, groups: Sequence[Sequence[int]], *args: Any) -> None:
        """Calls it on the hosts that have any of these slots, with their own numbers for them."""
        layout, pending = self._job.layout, {}
        for host, member in enumerate(self._members):
            slots = ([slot for slot in group if layout.host_of(slot) == host] for group in groups)
            own = [
                [slot % layout.host_cores if 0 <= slot < layout.cores else e.BODY for slot in part] for part in slots
            ]
            if (any(own) or method == "dump_stacks") and not member.loss:
                pending[member] = member.send(self._lane, "plainly", method, *own, *args)
        answers(pending)

    def dump_stacks(self, frozen: Sequence[int], starved: Sequence[int]) -> None:
        self._each_with_its("dump_stacks", [frozen, starved])

    def order(self, slots: Sequence[int], counter: int, value: int) -> None:
        layout = self._job.layout
        if (counter, value) == (b.GIVE, b.GIVE_ALL) and slots[0] in layout.bodies:
            self._merger.lead = layout.host_of(slots[0])
            # A sharded tensor is read by all together.
            slots = layout.bodies if self._job.mode in ONE_PROGRAM else slots
        self._each_with_its("order", [slots], counter, value)

    def answer(self, slot: int, line: str) -> None:
        layout = self._job.layout
        own = slot % layout.host_cores if slot < layout.cores else layout.host_cores
        ask_all([self._members[layout.host_of(slot)]], self._lane, "plainly", "answer", own, line)

    def reply(self, request: str, answer: dict[str, str]) -> None:
        self._ask("plainly", "reply", request, answer)

    def dismiss(self, timeout: float) -> None:
        self._ask("plainly", "dismiss", timeout)

    def end_cores(self) -> None:
        self._ask("plainly", "end_cores")

    def fetch_results(self) -> Any:
        return self._arrivals.take_memory()

    def close(self) -> None:
        ask_all(self._all, "station", "close", self._lane)
