"""Finds a core that holds the others back. Pure."""

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.protocol.snapshot import Snapshot, doing, ranks

_TIMES_SLOWER = 2
# Below this, a difference is the scheduler's doing as likely as the code's.
_SECONDS_SLOWER = 0.08


def find_straggler(snapshot: Snapshot) -> Diagnosis | None:
    """All cores make the same steps a second, so this compares the time that each spends not waiting."""
    paces = sorted(core.own_step_time for core in snapshot.cores)
    if len(paces) < 2 or not paces[0]:
        return None
    usual = paces[(len(paces) - 1) // 2]
    slow = [core for core in snapshot.cores if core.own_step_time > max(usual * _TIMES_SLOWER, usual + _SECONDS_SLOWER)]
    if not slow:
        return None
    message = (
        f"{doing(slow, 'needs', 'need')} {paces[-1] * 1000:.0f} ms of its own for each step, "
        f"where the others need {usual * 1000:.0f} ms and then wait."
    )
    return finding("straggler", message, cores=ranks(slow))
