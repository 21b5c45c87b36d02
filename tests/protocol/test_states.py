import dataclasses
import functools

import pytest

from tpu_magic.protocol import events, states


def test_every_state_is_reached_and_every_living_one_can_stop():
    assert {"starting"} | {end for row in states.TRANSITIONS.values() for end in row.values()} == {*states.TRANSITIONS}
    assert all(states.after(state, "stop") == "stopped" for state in states.TRANSITIONS.keys() - {"stopped"})


def test_a_broken_launch_takes_no_cell():
    broken = functools.reduce(states.after, ["start", "submit", "finish", "submit", "break"], "starting")
    with pytest.raises(RuntimeError, match="broken cannot submit"):
        states.after(broken, "submit")


def test_events_are_frozen():
    kinds = events.Event.__subclasses__()
    assert len(kinds) > 15
    assert all(dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen for kind in kinds)
