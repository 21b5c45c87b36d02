"""Decides from one snapshot whether the run is hung, and which cores are at fault.

A mismatch is declared at once when every core has finished, or waits with all its calls sent, since such collective
logs cannot change any more. Any other hang must outlast one of the deadlines of `limits.py`.
"""

from collections.abc import Iterable
from dataclasses import replace

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.limits import Limits
from tpu_magic.protocol import counters as c
from tpu_magic.protocol.frames import Frame, Stack, format_stack, quoted, user_line
from tpu_magic.protocol.snapshot import CoreStatus, Snapshot, doing, named, ranks
from tpu_magic.units import counted, duration
from tpu_magic.watch.collective_mismatch import find_lone_read, find_mismatch


def judge(snapshot: Snapshot, limits: Limits, hang_timeout: float | None = None) -> Diagnosis | None:
    """Returns the diagnosis of a slow exit, a slow start, a deadlock or a stall, or None if the run is not hung."""
    active = snapshot.active
    if all(core.stage == c.Stage.DONE for core in active):
        hang = _slow_exit(active, min(limits.exit, hang_timeout or limits.exit))
    elif any(core.stage < c.Stage.RUNNING for core in active):
        hang = _slow_start(snapshot, limits, hang_timeout)
    else:
        hang = _deadlock(snapshot, limits, hang_timeout) or _stall(snapshot, limits, hang_timeout)
    return hang and replace(hang, details=grouped_stacks(active))


def grouped_stacks(cores: Iterable[CoreStatus]) -> str:
    groups: dict[tuple[Stack, ...], list[CoreStatus]] = {}
    for core in cores:
        own = () if core.stage == c.Stage.DONE else core.stack
        groups.setdefault((own, *dict.fromkeys(core.helper_stacks)), []).append(core)
    sections = []
    for (own, *helpers), members in groups.items():
        if own:
            sections.append(f"Stack of {named(members)}:\n{format_stack(own)}")
        sections += [f"A thread or worker of {named(members)}:\n{format_stack(stack)}" for stack in helpers]
    return "\n".join(sections)


def _helper_line(core: CoreStatus) -> Frame | None:
    return next(filter(None, map(user_line, core.helper_stacks)), None)


def _where(lines: Iterable[tuple[CoreStatus, Frame | None]]) -> str:
    places: dict[Frame, list[CoreStatus]] = {}
    for core, frame in lines:
        if frame:
            places.setdefault(frame, []).append(core)
    return "".join(quoted(frame, f"{named(group)}: " if len(places) > 1 else "") for frame, group in places.items())


def _slow_exit(active: tuple[CoreStatus, ...], limit: float) -> Diagnosis | None:
    # Not `since_output`: a thread that was left running may well print for ever.
    waited = min(core.since_progress for core in active)
    if waited < limit:
        return None
    lingering = [core for core in active if core.helper_stacks]
    lingering = lingering or [core for core in active if core.since_heartbeat < Limits.heartbeat] or list(active)
    message = f"{named(lingering)} finished, but had not exited {duration(waited)} later, and was ended."
    lines = ((core, _helper_line(core) or user_line(core.stack)) for core in lingering)
    return finding("exit-stall", message + _where(lines), cores=ranks(lingering))


def _slow_start(snapshot: Snapshot, limits: Limits, hang_timeout: float | None) -> Diagnosis | None:
    late = [core for core in snapshot.active if core.stage < c.Stage.RUNNING]
    late = [core for core in late if not snapshot.is_waiting(core)] or late
    waited, limit = min(core.since_progress for core in late), limits.startup
    if all(core.stage == c.Stage.LOADING for core in late):
        # The runtime is up. Loading large inputs takes what it takes, as long as it works.
        limit = min(limit, hang_timeout or limit)
        if min(core.since_activity for core in late) < limit:
            limit = limits.busy
    if waited < limit:
        return None
    lines = ((core, user_line(core.stack) or (core.stack[-1] if core.stack else None)) for core in late)
    message = f"{named(late)} had not started after {duration(waited)}.{_where(lines)}"
    return finding("startup-timeout", message, cores=ranks(late))


def _deadlock(snapshot: Snapshot, limits: Limits, hang_timeout: float | None) -> Diagnosis | None:
    active, limit = snapshot.active, limits.mismatch
    # A device drops a collective whose result nobody uses. Where one may have, the logs alone are no proof.
    if any(core.doubts for core in active) and not any(core.clash for core in active):
        if not (all(core.is_blocked for core in active) and _have_parted(active)):
            return None
        limit = max(limit, 2 * snapshot.longest_gap)
    elif all(_is_at_rest(core, limits) for core in active):
        limit = min(limit, limits.proven)
    limit = min(limit, hang_timeout or limit)
    if any(core.since_progress < limit or core.compiling or core.thread_busy for core in active):
        return None
    return find_mismatch(active)


def _is_at_rest(core: CoreStatus, limits: Limits) -> bool:
    """Says whether the core's collective log is final: it is done, or waits with all its calls sent to the device."""
    if core.stage == c.Stage.DONE:
        return True
    has_sent_all = core.wait == c.IN_EARLY_READ or core.calls <= core.collectives - core.reruns
    # Only a live heartbeat thread can say that the core compiles.
    return core.wait not in (c.NOT_WAITING, c.FOR_DATA) and has_sent_all and core.since_heartbeat < limits.proven


def _have_parted(cores: tuple[CoreStatus, ...]) -> bool:
    """Looks for a second sign of a mismatch: some cores have left the training early, or have read a value early."""
    most_steps = max(core.steps for core in cores)
    return len({core.reruns for core in cores}) > 1 or any(
        core.wait == c.IN_EARLY_READ or (core.finished and core.steps < most_steps) for core in cores
    )


def _stall(snapshot: Snapshot, limits: Limits, hang_timeout: float | None) -> Diagnosis | None:
    working = [core for core in snapshot.active if core.stage != c.Stage.DONE]
    quiet, idle = min(core.since_output for core in working), min(core.since_activity for core in working)
    if any(core.since_output < core.patience for core in working):
        return None
    usual = max(limits.idle, limits.gap_factor * snapshot.longest_gap)
    if any(core.compiling for core in working):
        hung = quiet >= max(limits.busy, hang_timeout or 0)
    elif hang_timeout and not all(core.finished for core in working):
        hung = quiet >= hang_timeout
    else:
        hung = idle >= usual or quiet >= max(limits.busy, usual)
    if not hung:
        return None
    # A read that no hook sees, such as an operation that falls back to the CPU, waits for the device on a lock.
    if all(core.since_heartbeat <= limits.heartbeat and (core.is_blocked or core.waits_for_lock) for core in working):
        is_stuck = all(core.is_blocked for core in working)
        if found := (is_stuck and find_mismatch(snapshot.active)) or find_lone_read(snapshot.active, is_stuck=is_stuck):
            return found
    return _blame(snapshot, working, quiet, limits)


def _blame(snapshot: Snapshot, working: list[CoreStatus], quiet: float, limits: Limits) -> Diagnosis:
    suspects = [core for core in working if not snapshot.is_waiting(core)] or working
    frozen = [core for core in working if core.since_heartbeat > limits.heartbeat]
    code, fix, span = "stall", "", duration(quiet)
    if culprits := [core for core in working if core.stopped]:
        what = f"{doing(culprits, 'has', 'have')} been stopped by a signal or a debugger for {span}"
        there = "" if culprits[0].host is None else " on its host"
        fix = f"if that was on purpose, continue it{there}: `kill -CONT {culprits[0].pid}`. Otherwise reset."
    elif frozen:
        # The other thread of the process is frozen too, but it only waits for the GIL.
        culprits = [core for core in frozen if core in suspects and not core.waits_for_lock]
        culprits = culprits or [core for core in frozen if core in suspects] or frozen
        what = f"{doing(culprits, 'has', 'have')} been in a native call that holds the GIL for {span}"
    elif culprits := [core for core in suspects if core.wait == c.FOR_DATA]:
        code, what = "loader-stall", f"{doing(culprits, 'has', 'have')} waited {span} for a batch"
    else:
        culprits = suspects
        busy = any(core.since_activity < min(core.since_output, 2 * limits.heartbeat) for core in culprits)
        state = "compiling" if any(core.compiling for core in culprits) else "busy" if busy else "asleep"
        what = f"{doing(culprits, 'has', 'have')} been {state} without progress for {span}"
    if culprits[0].steps:
        what += f", after {counted(culprits[0].steps, 'step')}"
    if waiting := [core for core in working if core not in culprits and snapshot.is_waiting(core)]:
        what += f"; {doing(waiting, 'waits', 'wait')} for {'them' if len(culprits) > 1 else 'it'}"
    where = _where((core, user_line(core.stack)) for core in culprits)
    if code == "loader-stall":
        where = _where((core, _helper_line(core)) for core in culprits) + where
    return finding(code, f"{what}.{where}", cores=ranks(culprits), fix=fix)
