import subprocess

import psutil
import pytest
from harness import is_alive, until

from tpu_magic.machine.processes import kill_until_gone


@pytest.fixture
def sleepers():
    started = [subprocess.Popen(["sleep", "999"]) for _ in range(2)]
    yield [psutil.Process(process.pid) for process in started]
    for process in started:
        process.kill()
        process.wait()
    assert not any(is_alive(process.pid) for process in started)


def test_a_process_that_ends_right_after_a_look_does_not_hide_its_heir(sleepers):
    first, heir = sleepers

    def look():
        if not is_alive(first.pid):
            return [first, heir]
        first.kill()
        until(lambda: not is_alive(first.pid))
        return [first]

    assert kill_until_gone(look, 60) == [] and not is_alive(heir.pid)


def test_what_will_not_die_is_named(sleepers, monkeypatch):
    monkeypatch.setattr(sleepers[0], "kill", lambda: None)
    sleepers[1].kill()
    until(lambda: not is_alive(sleepers[1].pid))
    assert kill_until_gone(lambda: sleepers, 0) == [sleepers[0].pid]
