"""The life of a launch. A run has one for each attempt.

starting ──> idle <──> running ──> broken
    └──────────┴──────────┴──────────┴──> stopped
"""

from typing import Literal

State = Literal["starting", "idle", "running", "broken", "stopped"]
Change = Literal["start", "submit", "finish", "break", "stop"]

TRANSITIONS: dict[State, dict[Change, State]] = {
    "starting": {"start": "idle", "stop": "stopped"},
    "idle": {"submit": "running", "stop": "stopped"},
    "running": {"finish": "idle", "break": "broken", "stop": "stopped"},
    # The cores are out of step, or some are dead. The others may still give their weights.
    "broken": {"stop": "stopped"},
    "stopped": {},
}


def after(state: State, change: Change) -> State:
    if change not in TRANSITIONS[state]:
        raise RuntimeError(f"a launch that is {state} cannot {change}")
    return TRANSITIONS[state][change]
