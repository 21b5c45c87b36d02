"""Watches one attempt from its start until none of its processes is left."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.limits import Limits
from tpu_magic.options import RunOptions
from tpu_magic.run.alarm import Alarm, AlarmClock
from tpu_magic.run.harvest import Harvest
from tpu_magic.run.launcher import Launcher
from tpu_magic.run.outcome import Status
from tpu_magic.run.report import Reporter
from tpu_magic.run.rescue import Rescue
from tpu_magic.units import duration
from tpu_magic.views.screen import Button
from tpu_magic.watch import failures
from tpu_magic.watch.pace import find_straggler
from tpu_magic.watch.ram_guard import check_ram, explain_ram
from tpu_magic.watch.sampler import Sampler
from tpu_magic.watch.snapshot import Snapshot
from tpu_magic.watch.verdict import grouped_stacks, judge
from tpu_magic.wire import board as b
from tpu_magic.wire.channels import Channels
from tpu_magic.wire.frames import format_stack, quoted
from tpu_magic.wire.job import Job

_TICK = 0.1
_DRAW_EVERY = 0.3
# A longer gap between two ticks means that the machine, or the kernel, was paused. It is not counted.
_LONGEST_TICK = 1.0
# A log hears of a rescue only if it holds up the error for this long.
_NOTICEABLE = 2.0


@dataclass(frozen=True)
class Ending:
    status: Status
    diagnosis: Diagnosis | None = None
    button: Button | None = None
    # What `python script.py` would have exited with.
    exit_status: int = 1
    # Whether the user ended it, so that the cell's `finally` blocks should run.
    unwinds: bool = False


class Attempt:
    def __init__(
        self,
        launcher: Launcher,
        job: Job,
        channels: Channels,
        options: RunOptions,
        limits: Limits,
        reporter: Reporter,
        harvest: Harvest,
    ) -> None:
        self._harvest = harvest
        self._launcher, self._job, self._channels = launcher, job, channels
        self._options, self._limits, self._reporter = options, limits, reporter
        self.sampler = Sampler(job, channels, reporter.log)
        self._kills = self.sampler.gauge.kills()
        self._alarms = AlarmClock(limits.unanswered)
        self._now, self._ticked_at, self._drawn_at = 0.0, job.clock(), 0.0
        self._following = self._dug = False
        self.snapshot: Snapshot = self.sampler.snapshot()

    def watch(self, interrupted: Callable[[], int], wants_rescue: Callable[[Ending], bool] | None = None) -> Ending:
        self._launcher.start(self._job, self._channels)
        try:
            while not (ending := self._tick(bool(interrupted()))):
                pass
            if wants_rescue and wants_rescue(ending):
                with self._reporter.tolerating("rescuing the weights"):
                    self._rescue(ending, interrupted)
        finally:
            if survivors := self._launcher.end_job():
                message = f"Processes {survivors} did not die when killed, and may still have the chips."
                self._reporter.warn(finding("device-busy", message))
        self._poll(final=True)
        with self._reporter.tolerating("watching"):
            self._reporter.print(self.sampler.take_lines(final=True))
            self.snapshot = self.sampler.snapshot()
            self._check_pace()
        return ending

    @property
    def steps(self) -> int:
        return max(slot[b.STEPS] for slot in self.sampler.board.slots)

    def _rescue(self, ending: Ending, interrupted: Callable[[], int]) -> None:
        reporter, began = self._reporter, time.monotonic()
        by_interrupt = ending.unwinds and ending.button is None
        activity = f"Taking what was trained from the cores. {'Another ' * by_interrupt}Interrupt skips this."
        unsaid = [activity]

        def tick() -> bool:
            if unsaid and (reporter.is_attended or time.monotonic() - began > _NOTICEABLE):
                reporter.draw_ending(ending.diagnosis, unsaid.pop())
            self._launcher.wait(_TICK / 5)
            self._poll(rescuing=True)
            reporter.print(self.sampler.take_lines())
            return interrupted() <= by_interrupt and not self._launcher.lost

        if interrupted() <= by_interrupt:
            rescue = Rescue(self.sampler.board.slots, self._limits, tick, lambda: self._harvest.has_all)
            if not rescue.run(unwinding=ending.unwinds):
                reporter.notify("A core was inside a call that cannot be interrupted, so its `finally` did not run.")

    def _tick(self, interrupted: bool) -> Ending | None:
        if interrupted:
            return self._stopped("Interrupt")
        self._launcher.wait(_TICK)
        moment = self._job.clock()
        self._now += min(moment - self._ticked_at, _LONGEST_TICK)
        self._ticked_at = moment
        if self._launcher.job_pid and not self._following:
            self._following = True
            self.sampler.follow(self._launcher.job_pid)
        ending = self._poll() or self._check_job() or self._check_buttons()
        if ending is None and self._now - self._drawn_at >= _DRAW_EVERY:
            self._drawn_at = self._now
            ending = self._look()
        return ending

    def _look(self) -> Ending | None:
        with self._reporter.tolerating("watching"):
            self.snapshot = self.sampler.snapshot()
            self._check_pace()
            ending = self._check_ram() or self._check_time() or self._check_hang()
            self._reporter.print(self.sampler.take_lines())
            self._reporter.draw(self.snapshot, self._alarms.ringing(self._now))
            return ending
        return None

    def _poll(self, *, final: bool = False, rescuing: bool = False) -> Ending | None:
        failure = None
        for event in self.sampler.read_events():
            if event["kind"] in ("error", "exit"):
                failure = failure or event  # the earliest is the cause; the rest are its effects
                self._note_failed_unwinding(event)
            else:
                self._harvest.absorb(event)
                with self._reporter.tolerating("watching"):
                    if not self.sampler.absorb(event):
                        self._reporter.event(event)
        with self._reporter.tolerating("watching"):
            self.sampler.poll(self._now, final=final)
        if failure is None or final or rescuing:
            return None
        return self._raised(failure) if failure["kind"] == "error" else self._died(failure["pid"], failure["code"])

    def _note_failed_unwinding(self, event: dict[str, Any]) -> None:
        if event["kind"] == "error" and self.sampler.board.slots[event["slot"]][b.UNWINDING]:
            if not event["headline"].startswith(("KeyboardInterrupt", "SystemExit")):
                self._reporter.notify(f"While it was being stopped, the cell raised {event['headline']}")

    def _raised(self, event: dict[str, Any]) -> Ending:
        slot, rank = self.sampler.board.slots[event["slot"]], self.sampler.rank(event["slot"])
        started = bool(slot[b.STARTED_NS])
        diagnosis = failures.from_exception(event, [] if rank is None else [rank], started)
        return Ending("failed", self._unless_killed_for_ram(diagnosis), exit_status=event["status"])

    def _died(self, pid: int, code: int) -> Ending:
        slots = self.sampler.board.slots
        own = [index for index, slot in enumerate(slots) if slot[b.PID] == pid and slot[b.STAGE] != b.Stage.SPAWNING]
        own = [index for index in own if slots[index][b.STAGE] != b.Stage.DONE] or [len(slots) - 1]
        dumped = self.sampler.dumped_stacks(own[0])
        faulted = [i for i in own if 0 in dumped and dumped.get(slots[i][b.THREAD_IDENT]) is dumped[0]]
        own = faulted or [index for index in own if self.sampler.trackers[index].last_words] or own
        tracker = self.sampler.trackers[own[0]]
        exact = dumped.get(slots[own[0]][b.THREAD_IDENT]) or ((tracker.last_words,) if tracker.last_words else ())
        stderr = b"".join(self.sampler.output.last_stderr[i] for i, s in enumerate(slots) if s[b.PID] == pid)
        cores = [rank for index in own if (rank := self.sampler.rank(index)) is not None]
        diagnosis = failures.from_death(
            cores, code, exact or tracker.stack, bool(exact), stderr.decode(errors="replace")
        )
        if code == -signal.SIGKILL:
            diagnosis = self._unless_killed_for_ram(diagnosis)
        return Ending("failed", diagnosis, exit_status=code if code >= 0 else 128 - code)

    def _unless_killed_for_ram(self, diagnosis: Diagnosis) -> Diagnosis:
        if diagnosis.code != "core-crashed" or self.sampler.gauge.kills() == self._kills:
            return diagnosis
        what = f"The system ran out of RAM: {diagnosis.message.partition(chr(10))[0]}"
        explained = explain_ram("host-oom", what, self.snapshot, self._options.ram_limit)
        return replace(explained, cores=diagnosis.cores)

    def _check_job(self) -> Ending | None:
        launcher = self._launcher
        if launcher.exit_code is not None:
            body = self.sampler.board.slots[-1]
            if body[b.STAGE] == b.Stage.DONE:
                return self._finished()
            return self._died(body[b.PID], launcher.exit_code)
        if launcher.lost:
            code = launcher.own_exit_code()
            return Ending("failed", failures.from_launcher_log(launcher.log(), code, launcher.ready))
        return None

    def _finished(self) -> Ending:
        return Ending("stopped" if self._out_of_time == b.ENDED_FOR_TIME else "succeeded", exit_status=0)

    @property
    def _out_of_time(self) -> int:
        return max(slot[b.OUT_OF_TIME] for slot in self.sampler.board.slots)

    def _stopped(self, by: str, button: Button | None = None) -> Ending:
        message = f"The run was stopped by {by} after {duration(self._now)}."
        stopped = finding("stopped", message, details=grouped_stacks(self.snapshot.active))
        alarm = self._alarms.ringing(self._now)
        return Ending("stopped", alarm.diagnosis if alarm else stopped, button, exit_status=130, unwinds=True)

    def _check_buttons(self) -> Ending | None:
        button, alarm = self._reporter.pressed(), self._alarms.ringing(self._now)
        if button == Button.STOP:
            return self._stopped("the Stop button", button)
        if button == Button.KEEP_WAITING:
            self._alarms.snooze(self._now)
        # Without an alarm the click came too late: the run has recovered.
        elif button and alarm:
            return Ending("hung", alarm.diagnosis, button)
        return None

    def _check_ram(self) -> Ending | None:
        found = check_ram(self.snapshot, self._options.ram_limit)
        if found and found.code == "host-oom" and self._options.ram_limit:
            # Forks and exits shift the shares of PSS, so an estimate is no ground for stopping.
            self.sampler.measure_ram(exact=True)
            self.snapshot = self.sampler.snapshot()
            found = check_ram(self.snapshot, self._options.ram_limit)
        if found and found.code == "host-oom":
            self._reporter.warn(explain_ram("ram-pressure", "RAM ran short.", self.snapshot, self._options.ram_limit))
            return Ending("failed", found)
        if found:
            self._reporter.warn(found)
        return None

    def _check_time(self) -> Ending | None:
        deadline, limit = self._job.deadline, self._options.time_limit
        if deadline is None or limit is None or self._out_of_time == b.ENDED_FOR_TIME or self.snapshot.body.finished:
            return None
        left = deadline - self._job.clock()
        if left <= 0 and not all(core.finished for core in self.snapshot.active):
            if self._out_of_time:
                self._reporter.notify(
                    "Time ran out in the code that follows the last checkpoint, so that was cut short."
                )
                return Ending("stopped", exit_status=0)
            message = f"The run reached its --time-limit of {duration(limit)} between checkpoints, and was stopped."
            return Ending("stopped", finding("time-limit", message))
        if left < limit * 0.6 and self._harvest.checkpoint is None:
            self._reporter.warn(finding("time-limit", f"There is no checkpoint yet, and {duration(left)} is left."))
        return None

    def _check_pace(self) -> None:
        if straggler := find_straggler(self.snapshot):
            self._reporter.warn(straggler)

    def _judge(self) -> Diagnosis | None:
        return judge(self.snapshot, self._limits, self._options.hang_timeout)

    def _check_hang(self) -> Ending | None:
        verdict = self._judge()
        if verdict and not self._dug:
            if not self._launcher.job_pid:
                return Ending("hung", self._stuck_import())
            self.sampler.dig(self._limits.heartbeat)
            self.snapshot = self.sampler.snapshot()
            verdict = self._judge() or verdict
        self._dug = verdict is not None
        if verdict and verdict.code == "exit-stall":
            return self._end_lingering(verdict)
        alarm: Alarm | None = self._alarms.update(self._now, verdict)
        asking = self._options.on_hang == "ask" and self._reporter.is_attended
        if alarm and (not asking or alarm.remaining <= 0):
            return Ending("hung", alarm.diagnosis)
        return None

    def _stuck_import(self) -> Diagnosis:
        stack = self._job.sources.dumped_stacks(self._launcher.dump_stack()).get(0, ())
        stack = tuple(frame for frame in stack if not frame.place.startswith("<"))
        message = f"Importing torch_xla had not finished after {duration(self._now)}."
        details = f"Stack of the launcher:\n{format_stack(stack)}" if stack else ""
        return finding("startup-timeout", message + quoted(stack[-1] if stack else None), details=details)

    def _end_lingering(self, warning: Diagnosis) -> Ending | None:
        self._reporter.warn(warning)
        if self.snapshot.body.stage == b.Stage.DONE or self._job.mode == "cores":
            return self._finished()
        # The cell goes on after its spawn, once these are gone.
        for pid in {core.pid for core in self.snapshot.cores} & self.sampler.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return None
