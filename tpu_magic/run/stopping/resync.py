"""Brings kept cores to rest after an exception or an Interrupt, if they are still in step."""

import time

from tpu_magic.limits import Limits
from tpu_magic.protocol import counters as c
from tpu_magic.protocol.outcome import Ending
from tpu_magic.run.core_group import CoreGroup
from tpu_magic.run.stopping.commands import PARKED, CommandSender

# After these diagnoses the runtime still works, so the cores may be kept.
_HARMLESS = (
    *("user-error", "stopped", "cannot-send", "nested-spawn", "spmd-with-spawn"),
    *("checkpoint-unusable", "checkpoint-failed", "resume-changed", "nan-loss", "optimizer-detached"),
)
_TO_REACH_THE_STEP = 1.0
_OUT_OF_THE_CODE = (c.Stage.RETURNED, *PARKED)


def may_survive(ending: Ending) -> bool:
    return ending.diagnosis is not None and ending.diagnosis.code in _HARMLESS


def interrupt_in_step(cores: CommandSender, limits: Limits) -> None:
    """Interrupts all cores at one step, or if they do not soon end one, before one and the same collective.

    Cores that differ by a collective would pair the wrong calls in the next cell.
    """

    def has_arrived() -> bool:
        running = (slot for slot in cores.active() if cores.read(slot, c.STAGE) <= c.Stage.RUNNING)
        return all(cores.read(slot, c.UNWINDING) or not cores.is_alive(slot) for slot in running)

    if any(cores.of_active(c.STEPS)) and cores.wait(has_arrived, _TO_REACH_THE_STEP):
        return
    cores.send_command(cores.active(), c.BARRED_CALL, c.UNDECIDED)
    cores.send_command(cores.active(), c.BARRED_CALL, max(cores.of_active(c.CALLS)) + 1)
    patience = _Patience(cores, limits.resync)
    cores.wait(lambda: has_arrived() or patience.is_over(), limits.rescue)


class _Patience:
    """Times out after so many seconds, counted from the end of the last compile."""

    def __init__(self, cores: CommandSender, seconds: float) -> None:
        self._cores, self._seconds, self._since = cores, seconds, time.monotonic()

    def is_over(self) -> bool:
        if any(self._cores.of_active(c.COMPILING)):
            self._since = time.monotonic()
        return time.monotonic() - self._since > self._seconds


def resync(cores: CommandSender, group: CoreGroup) -> bool:
    """Brings the cores to rest if they are in step, and says whether it has. Core 0 has then sent its results."""
    limits, stages = group.job.limits, lambda: cores.of_active(c.STAGE)
    if not all(cores.of_active(c.STAYS)) or (cores.is_spawning() and group.job.mode != "cores"):
        return False

    def have_parted() -> bool:
        calls = cores.of_active(c.CALLS)
        final = [count for count, stage in zip(calls, stages(), strict=True) if stage in _OUT_OF_THE_CODE]
        is_whole = all(map(cores.is_alive, cores.active())) and not group.death
        return not is_whole or any(cores.of_active(c.TORN)) or max(calls) > min(final, default=max(calls))

    def are_out() -> bool:
        return all(stage in _OUT_OF_THE_CODE for stage in stages())

    patience = _Patience(cores, limits.resync)
    cores.wait(lambda: are_out() or have_parted() or patience.is_over(), limits.rescue)
    places = set(zip(cores.of_active(c.STEPS), cores.of_active(c.IN_STEP), strict=True))
    if not are_out() or have_parted() or (len(places) > 1 and any(cores.of_active(c.CALLS))):
        return False
    cores.send_command(cores.active(), c.COMMAND, c.RESYNC)

    def is_stuck() -> bool:
        return group.death is not None or min(map(cores.still_for, cores.active())) > limits.stuck_rescuer

    cores.wait(lambda: group.has_all_endings or is_stuck(), limits.rescue)
    if group.has_all_endings:
        group.note_resynced()
    return group.is_at_rest
