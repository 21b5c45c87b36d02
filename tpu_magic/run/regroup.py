"""Brings kept cores to rest after an exception or an Interrupt, if they are still in step."""

import time

from tpu_magic.limits import Limits
from tpu_magic.protocol import board as b
from tpu_magic.protocol.outcome import Ending
from tpu_magic.run.launch import Launch
from tpu_magic.run.steering import PARKED, Steering

# These say nothing against the runtime.
_HARMLESS = (
    *("user-error", "stopped", "cannot-send", "nested-spawn", "spmd-with-spawn"),
    *("checkpoint-unusable", "checkpoint-failed", "resume-changed", "nan-loss", "optimizer-detached"),
)
_TO_REACH_THE_STEP = 1.0
_OUT_OF_THE_CODE = (b.Stage.RETURNED, *PARKED)


def may_survive(ending: Ending) -> bool:
    return ending.diagnosis is not None and ending.diagnosis.code in _HARMLESS


def interrupt_in_step(cores: Steering, limits: Limits) -> None:
    """Cores that do not soon end a step are stopped before one and the same collective."""

    def has_arrived() -> bool:
        running = (slot for slot in cores.active() if cores.read(slot, b.STAGE) <= b.Stage.RUNNING)
        return all(cores.read(slot, b.UNWINDING) or not cores.is_alive(slot) for slot in running)

    if any(cores.of_active(b.STEPS)) and cores.wait(has_arrived, _TO_REACH_THE_STEP):
        return
    cores.order(cores.active(), b.BARRED_CALL, b.UNDECIDED)
    cores.order(cores.active(), b.BARRED_CALL, max(cores.of_active(b.CALLS)) + 1)
    patience = _Patience(cores, limits.regroup)
    cores.wait(lambda: has_arrived() or patience.is_over(), limits.rescue)


class _Patience:
    """So many seconds, from the end of the last compile."""

    def __init__(self, cores: Steering, seconds: float) -> None:
        self._cores, self._seconds, self._since = cores, seconds, time.monotonic()

    def is_over(self) -> bool:
        if any(self._cores.of_active(b.COMPILING)):
            self._since = time.monotonic()
        return time.monotonic() - self._since > self._seconds


def regroup(cores: Steering, launch: Launch) -> bool:
    """Whether they are at rest now. Core 0 has then given its results, as in a rescue."""
    limits, stages = launch.job.limits, lambda: cores.of_active(b.STAGE)
    if not all(cores.of_active(b.STAYS)) or (cores.is_spawning() and launch.job.mode != "cores"):
        return False

    def have_parted() -> bool:
        calls = cores.of_active(b.CALLS)
        final = [count for count, stage in zip(calls, stages(), strict=True) if stage in _OUT_OF_THE_CODE]
        is_whole = all(map(cores.is_alive, cores.active())) and not launch.death
        return not is_whole or any(cores.of_active(b.TORN)) or max(calls) > min(final, default=max(calls))

    def are_out() -> bool:
        return all(stage in _OUT_OF_THE_CODE for stage in stages())

    patience = _Patience(cores, limits.regroup)
    cores.wait(lambda: are_out() or have_parted() or patience.is_over(), limits.rescue)
    places = set(zip(cores.of_active(b.STEPS), cores.of_active(b.IN_STEP), strict=True))
    if not are_out() or have_parted() or (len(places) > 1 and any(cores.of_active(b.CALLS))):
        return False
    cores.order(cores.active(), b.ORDER, b.REGROUP)

    def is_stuck() -> bool:
        return launch.death is not None or min(map(cores.still_for, cores.active())) > limits.stuck_rescuer

    cores.wait(lambda: launch.has_all_endings or is_stuck(), limits.rescue)
    if launch.has_all_endings:
        launch.note_regrouped()
    return launch.is_at_rest
