from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_magic.limits import Limits
from tpu_magic.protocol import counters as c
from tpu_magic.protocol.frames import Frame
from tpu_magic.protocol.snapshot import Call, CoreStatus, Memory, Snapshot
from tpu_magic.units import GIB
from tpu_magic.watch.hangs import judge
from tpu_magic.watch.monitor import AlarmClock
from tpu_magic.watch.ram import check_ram

STEP = Call("all_reduce", Frame("Cell 1", 9, "f", "step()", True))
STRAY = Call("all_reduce", Frame("Cell 1", 5, "f", "stray()", True))


def core(rank, silent, calls=(), /, **fields):
    times = {"since_progress": silent, "since_output": silent, "since_activity": silent}
    return CoreStatus(rank, **{**times, "collectives": len(calls), "collective_log": tuple(calls), **fields})


def snapshot(*cores, **fields):
    return Snapshot(0, cores, CoreStatus(None, stage=c.Stage.SPAWNING), **fields)


def verdict(*cores, timeout=None, **fields):
    found = judge(snapshot(*cores, **fields), Limits(), timeout)
    return found and (found.code, found.cores)


def test_a_lazy_tpu_deadlock_needs_no_core_inside_a_collective():
    def at(silent, **fields):
        ahead = [core(rank, silent, [STEP] * 45, **{"wait": c.IN_SYNC, **fields}) for rank in (0, 2)]
        return verdict(ahead[0], core(1, silent, [STEP] * 40, stage=c.Stage.DONE), ahead[1])

    assert (at(0.4), at(0.5)) == (None, ("collective-mismatch", [1]))
    for on_its_way in ({"wait": c.NOT_WAITING}, {"calls": 46}, {"since_heartbeat": 1}):
        assert (at(9.9, **on_its_way), at(10, **on_its_way)) == (None, ("collective-mismatch", [1]))


def test_a_core_that_has_returned_and_is_yet_to_send_its_last_collective_is_no_quick_deadlock():
    late = core(1, 5, [STEP] * 44, stage=c.Stage.RETURNED, calls=45)
    assert verdict(core(0, 5, [STEP] * 45, wait=c.IN_SYNC), late) is None


def test_a_core_that_is_computing_puts_off_a_mismatch():
    assert verdict(core(0, 10, [STEP], thread_busy=True), core(1, 10, stage=c.Stage.DONE)) is None


def test_of_two_cores_the_one_that_leaves_the_routine_is_blamed():
    assert verdict(core(0, 10, [STEP] * 3), core(1, 10, [STEP] * 2, stage=c.Stage.DONE))[1] == [1]
    assert verdict(core(0, 10, [STEP, STRAY]), core(1, 10, [STEP], stage=c.Stage.DONE))[1] == [0]


def test_a_stray_call_that_paired_up_is_named_by_its_own_line():
    done = [core(rank, 10, [STEP] * 4, stage=c.Stage.DONE) for rank in (1, 2)]
    found = judge(snapshot(core(0, 10, [STEP, STEP, STRAY, STEP, STEP]), *done), Limits())
    assert found.cores == [0] and "stray()" in found.message


@pytest.mark.parametrize(
    ("fields", "options", "last_healthy", "first_hung"),
    [
        ({}, {}, 299, 300),
        ({}, {"longest_gap": 100}, 999, 1000),
        ({"since_activity": 0}, {}, 3599, 3600),
        ({"since_activity": 0}, {"timeout": 20}, 19, 20),
        ({"since_activity": 0, "compiling": True}, {"timeout": 20}, 3599, 3600),
        ({"patience": 7200}, {"timeout": 20}, 7199, 7200),
    ],
)
def test_when_a_late_core_becomes_a_stall(fields, options, last_healthy, first_hung):
    def at(silent):
        return verdict(core(0, silent, [STEP], **fields), core(1, silent, [STEP, STEP]), **options)

    assert (at(last_healthy), at(first_hung)) == (None, ("stall", [0]))


@given(st.lists(st.integers(0, 30), min_size=2, max_size=8), st.floats(0, 299), st.integers(5, 40))
def test_cores_at_any_points_of_one_program_are_healthy(counts, silent, window):
    program = [Call(f"call {index % 7}", None) for index in range(30)]
    cores = [core(rank, silent, program[:count][-window:], collectives=count) for rank, count in enumerate(counts)]
    assert verdict(*cores) is None


def test_the_alarm_counts_down_snoozes_and_clears():
    clock, hang = AlarmClock(900), object()
    assert clock.update(0, None) is None and clock.update(10, hang).remaining == 900
    assert clock.update(110, hang).remaining == 800
    clock.snooze(110)
    assert clock.update(1009, hang).is_snoozed and clock.update(1010, hang).remaining == 900
    clock.snooze(1010)
    assert clock.update(1011, None) is None and clock.update(1012, hang).remaining == 900


def test_the_ram_guard_says_what_would_fit():
    cores = [CoreStatus(rank, pid=rank + 1, ram=5 * GIB, worker_ram=4 * GIB, workers=4) for rank in range(8)]
    full = snapshot(*cores, ram=40 * GIB, memory=Memory(42 * GIB, GIB))
    assert check_ram(full, None).code == "host-oom" and check_ram(full, None).fix.startswith("num_workers=3 ")
    assert check_ram(replace(full, memory=Memory(48 * GIB, 6 * GIB)), None).code == "ram-pressure"
    assert check_ram(replace(full, memory=Memory(96 * GIB, 50 * GIB)), None) is None
