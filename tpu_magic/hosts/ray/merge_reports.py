"""Merges the reports of a pod's hosts into one. It has no side effects."""

from collections.abc import Mapping
from dataclasses import replace

from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.protocol.job import Layout, Mode
from tpu_magic.protocol.report import Report, SlotReport


def blank(slots: int) -> Report:
    return Report((SlotReport((0,) * c.COLLECTIVE_LOG),) * slots, is_warm=False, has_job=False)


def without_news(report: Report, *, is_running: bool = True) -> Report:
    """Returns the last report without its events and output, for a host that is late or lost."""
    slots = (
        SlotReport(
            slot.counters, ram=slot.ram, children_ram=slot.children_ram, is_running=is_running and slot.is_running
        )
        for slot in report.slots
    )
    return replace(report, slots=tuple(slots), events=(), is_ram_exact=False)


class ReportMerger:
    """Merges one job's reports. Every host has a job process, and that of the `lead` host speaks for all."""

    def __init__(self, layout: Layout, mode: Mode) -> None:
        self._layout, self._mode = layout, mode
        self._latest = [blank(layout.host_cores + 1)] * layout.hosts
        # The host that has core 0.
        self.lead = 0

    def merge(self, reports: Mapping[int, Report], losses: Mapping[int, str]) -> Report:
        """Returns the pod's report. `reports` and `losses` are both by host."""
        layout = self._layout
        self._latest = [
            reports[host] if host in reports else without_news(last, is_running=host not in losses)
            for host, last in enumerate(self._latest)
        ]
        self.lead = next((host for host, report in enumerate(self._latest) if _has_core_0(report)), self.lead)
        cores = [slot for report in self._latest for slot in report.slots[:-1]]
        job_processes = [self._job_process(host, report) for host, report in enumerate(self._latest)]
        # Losses come first, since what the other hosts raise for lack of one is only an effect.
        events: list[tuple[int, e.Event]] = [
            (layout.job_processes[host], e.HostLost(what)) for host, what in losses.items()
        ]
        for host, report in reports.items():
            placed = ((layout.slot_of(host, index), event) for index, event in report.events)
            events += [(slot, event) for slot, event in placed if slot < layout.cores or self._is_heard(host, event)]
        memories = [report.memory for report in self._latest if report.memory]
        return Report(
            slots=(*cores, *reversed(job_processes)),
            events=tuple(events),
            memory=min(memories, key=lambda memory: memory.available / memory.limit, default=None),
            ram=max(report.ram for report in self._latest),
            is_ram_exact=all(report.is_ram_exact for report in self._latest),
            has_oom_kill=any(report.has_oom_kill for report in reports.values()),
            sees_activity=all(report.sees_activity for report in self._latest),
            is_warm=all(report.is_warm for report in self._latest),
            has_job=all(report.has_job for report in self._latest),
            launched_ns=1,
            now_ns=max(report.now_ns for report in self._latest),
        )

    def _job_process(self, host: int, report: Report) -> SlotReport:
        has_died = any(isinstance(event, e.Exited) and event.code for _, event in report.events)
        if host == self.lead or self._mode != "once":
            return report.slots[-1]
        return replace(report.slots[-1], stdout=b"", stderr=report.slots[-1].stderr if has_died else b"")

    def _is_heard(self, host: int, event: e.Event) -> bool:
        if isinstance(event, e.ResultsWritten):
            return host == self.lead or event.lacks_weights
        is_a_copy = isinstance(event, e.Forwarded) or (isinstance(event, e.Plotted) and self._mode == "once")
        return host == self.lead or not is_a_copy


def _has_core_0(report: Report) -> bool:
    return any(slot.counters[c.STAGE] and not slot.counters[c.RANK] for slot in report.slots[:-1])
