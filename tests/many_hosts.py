"""Made-up reports from a large pod that trains, for the Monitor and the views."""

import math

from tpu_magic.hosts.ray.merge_reports import ReportMerger
from tpu_magic.options import RunOptions
from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.protocol.frames import Frame, Sources
from tpu_magic.protocol.job import Cell, Job, Layout, Program
from tpu_magic.protocol.report import Reading, Report, SlotReport
from tpu_magic.protocol.snapshot import Memory
from tpu_magic.watch.monitor import Monitor

_STEPS_A_SECOND = 20
LINE = Frame("Cell 3", 7, "<module>", "x = next(stream)", True)


class ManyHosts:
    """Of 4 cores each. Core `slow` needs longer for its steps, and core `stuck` stops at `stuck_at` seconds."""

    def __init__(self, hosts, slow=None, stuck=None, stuck_at=math.inf, hang_timeout=None):
        self.layout = Layout("tpu", 4, chip="v5e", hosts=hosts)
        self.job, self._merger = Job("cores", self.layout, "", []), ReportMerger(self.layout, "cores")
        cell, options = Cell(Program("", ""), Sources()), RunOptions(hang_timeout=hang_timeout)
        self.monitor = Monitor(self.job, cell, options, 0, asks=True)
        self._slow, self._stuck, self._stuck_at, self._steps = slow, stuck, stuck_at, 0

    def report(self, now):
        before, self._steps = self._steps, int(min(now, self._stuck_at) * _STEPS_A_SECOND)
        return self._merger.merge({host: self._host(host, now, before) for host in range(self.layout.hosts)}, {})

    def _host(self, host, now, before):
        slots, events = [], []
        for index in range(5):
            rank, counters = host * 4 + index, [0] * c.COLLECTIVE_LOG
            counters[c.PID], counters[c.HEARTBEAT], counters[c.STAGE] = 100 + index, int(now * 10), c.Stage.SPAWNING
            if index < 4:
                is_waiting = now > self._stuck_at and rank != self._stuck
                counters[c.STAGE], counters[c.RANK], counters[c.STARTED_NS] = c.Stage.RUNNING, rank, 1
                counters[c.STEPS], counters[c.COLLECTIVES] = self._steps, self._steps + is_waiting
                counters[c.WAIT], counters[c.OWN_STEP_NS] = (
                    c.IN_SYNC * is_waiting,
                    10**7 * (1 + 20 * (rank == self._slow)),
                )
                counters[c.HBM_USED], counters[c.HBM_LIMIT] = 9 * 2**30, 16 * 2**30
                steps = range(before + 1, self._steps + 1)
                points = [("loss", step, 1 / step**0.5, False) for step in steps if rank == 0]
                points += [("accuracy", step, 1 - 9 / step + rank / 9e3, True) for step in steps if step % 20 == 0]
                events += [(index, e.Plotted(points))] * bool(points)
                events += [(index, e.StacksSeen((LINE,), ()))] * (rank == self._stuck)
            reading = Reading(now, 0, 0, 0, 0, 0, (), False, True) if now > self._stuck_at else None
            slots.append(SlotReport(counters, reading=reading, ram=2**31))
        return Report(tuple(slots), tuple(events), Memory(2**37, 2**36), 2**33, launched_ns=1, now_ns=int(now * 1e9))
