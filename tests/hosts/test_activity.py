import os
import threading
from dataclasses import replace

import pytest

from tpu_magic.hosts.local.sampler import read_activity
from tpu_magic.protocol import counters as c
from tpu_magic.protocol.report import SlotReport
from tpu_magic.watch.core_history import CoreHistory


def waits_after(*readings):
    tracker = CoreHistory()
    for reading in readings:
        tracker.update(reading.at, SlotReport(tracker.slot, reading=reading))
    return tracker.view(1, 0).waits_for_lock


@pytest.mark.parametrize(("cpu_used", "still_waits"), [(0.01, True), (0.9, False)])
def test_a_thread_caught_awake_still_waits_for_its_lock_unless_it_works(cpu_used, still_waits):
    slot = [0] * c.COLLECTIVE_LOG
    slot[c.PID], slot[c.THREAD_ID] = os.getpid(), threading.get_native_id()
    awake = read_activity(1, slot, [])
    assert awake.waits_for_lock is None
    earlier = replace(awake, at=0, thread_cpu=awake.thread_cpu - cpu_used, waits_for_lock=True)
    assert waits_after(earlier, awake) == still_waits
    assert not waits_after(earlier, replace(awake, waits_for_lock=False))
