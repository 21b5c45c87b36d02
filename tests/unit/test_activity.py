import os
import threading
from dataclasses import replace

import pytest

from tpu_magic.watch.activity import read_activity


@pytest.mark.parametrize(("cpu_used", "still_waits"), [(0.01, True), (0.9, False)])
def test_a_thread_caught_awake_still_waits_for_its_lock_unless_it_works(cpu_used, still_waits):
    awake = read_activity(1, os.getpid(), threading.get_native_id(), [], 0)
    assert awake.waits_for_lock is None
    earlier = replace(awake, at=0, thread_cpu=awake.thread_cpu - cpu_used, waits_for_lock=True)
    assert bool(awake.following(earlier).waits_for_lock) == still_waits
    assert replace(awake, waits_for_lock=False).following(earlier).waits_for_lock is False
