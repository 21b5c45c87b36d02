"""Carries out, on a core, the commands with which the kernel ends a cell: hold still, unwind, send the results.

`run/stopping/__init__.py` has the table of commands and answers. All cores stop at one step, since a core that is ahead
would wait for a collective for ever. The results are sent from a second thread, since a hung core's own does not
answer. Kept cores that reach no step stop before one and the same collective: if they differed by one, the next cell
would pair the wrong calls.
"""

import contextlib
import ctypes
import functools
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from tpu_magic.patching import OPTIONAL, substitute
from tpu_magic.protocol import counters as c
from tpu_magic.protocol.frames import is_library
from tpu_magic.transfer.models import parameters_of
from tpu_magic.worker.core import Core, current, local_cores
from tpu_magic.worker.results import ResultSender, Shards

# A training core gets this long to reach the step at which all stop. The second is for one inside optimizer.step().
_TO_REACH_THE_STEP, _TO_LEAVE_THE_STEP = 1.0, 3.0
_SLEEP_SLICE, _GLANCE = 0.2, 0.002


class _Interrupt(KeyboardInterrupt):
    """Interrupts the user's code.

    Python makes the instance only as the exception arrives, which tells us that it has.
    """

    def __init__(self) -> None:
        super().__init__()
        current().slot[c.UNWINDING] = 1


_Interrupt.__name__ = _Interrupt.__qualname__ = "KeyboardInterrupt"
_Interrupt.__module__ = "builtins"


class Commands:
    """Follows the kernel's commands for one core. Its own thread and the heartbeat thread both read them."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._seen_at: float | None = None
        self._in_step_at: float | None = None
        self._interrupted, self._is_sending = threading.Lock(), False
        # The newest optimizer, to tell whether the last step has been sent to the device.
        self.optimizer: Callable[[], Any] = lambda: None

    def at_safe_point(self) -> None:
        """Holds or interrupts the core's own thread between two steps, if the kernel has asked for that."""
        slot = self._core.slot
        while slot[c.COMMAND] and not slot[c.STOP_AT]:
            time.sleep(_GLANCE)
        if slot[c.SEND_RESULTS] or (slot[c.COMMAND] == c.HOLD and slot[c.STEPS] >= slot[c.STOP_AT]):
            slot[c.HELD] = 1
            threading.Event().wait()
        if slot[c.COMMAND] == c.UNWIND and slot[c.STEPS] >= slot[c.STOP_AT] and self._interrupted.acquire(False):
            raise _Interrupt

    def before_call(self) -> None:
        """Interrupts a kept core before the collective that the kernel has barred, so that all stop at the same one."""
        slot = self._core.slot
        while slot[c.BARRED_CALL] == c.UNDECIDED:
            time.sleep(_GLANCE)
        if 0 < slot[c.BARRED_CALL] <= slot[c.CALLS] and self._interrupted.acquire(False):
            raise _Interrupt

    def interrupt_here(self) -> NoReturn:
        self._interrupted.acquire(False)
        raise _Interrupt

    def disarm(self) -> None:
        """Lets an interrupt that is on its way arrive here, after the user's code, and allows no other."""
        end = time.monotonic() + _TO_REACH_THE_STEP  # the cell may have a handler of its own for the signal
        while not (self._interrupted.acquire(False) or self._core.slot[c.UNWINDING] or time.monotonic() > end):
            time.sleep(_GLANCE)

    def _is_interrupt_due(self, waited: float) -> bool:
        core, slot = self._core, self._core.slot
        if slot[c.STAYS] and core.world_size > 1:
            return self._lingers_in_step(waited) or (waited > core.job.limits.resync and not slot[c.COMPILING])
        return waited >= (_TO_LEAVE_THE_STEP if slot[c.IN_STEP] else _TO_REACH_THE_STEP if slot[c.STEPS] else 0)

    def _lingers_in_step(self, waited: float) -> bool:
        """Returns whether the core has had time for its last allowed call.

        Having counted it, the core may not have made it yet, nor the sync that follows.
        """
        slot = self._core.slot
        if slot[c.CALLS] + 1 != slot[c.BARRED_CALL] or slot[c.WAIT] == c.IN_COLLECTIVE or slot[c.IN_STEP]:
            return False
        self._in_step_at = waited if self._in_step_at is None else self._in_step_at
        return not slot[c.CALLS] or waited - self._in_step_at >= self._core.job.limits.next_call

    def follow(self) -> None:
        """Interrupts the core, or starts sending its results, once that is due. The heartbeat thread calls this."""
        slot = self._core.slot
        if not slot[c.COMMAND]:
            return
        self._seen_at = self._seen_at or time.monotonic()
        is_due = slot[c.COMMAND] == c.UNWIND and self._is_interrupt_due(time.monotonic() - self._seen_at)
        if is_due and slot[c.STAGE] == c.Stage.RUNNING and self._interrupted.acquire(False):
            self._interrupt()
        if slot[c.SEND_RESULTS] and not self._is_sending:
            self._is_sending = True
            threading.Thread(target=self._send, name="tpu_magic-rescue", daemon=True).start()

    def _interrupt(self) -> None:
        core, thread = self._core, self._core.slot[c.THREAD_IDENT]
        if thread == threading.main_thread().ident:
            return signal.pthread_kill(thread, signal.SIGINT)
        # torch_xla runs each core on a thread of its own, where no signal handler runs.
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Interrupt))
        if core.exchange:
            core.exchange.wake(core.index)

    def _send(self) -> None:
        core = self._core
        core.adopt_thread()
        # Weights have no values while the core's thread turns their graph into a program, which may take minutes.
        worked = None
        while True:
            is_syncing = core.slot[c.WAIT] in (c.IN_SYNC, c.IN_READ)
            if self._read_a_weight() or not is_syncing:
                break
            before, worked = worked, time.clock_gettime(time.pthread_getcpuclockid(core.slot[c.THREAD_IDENT]))
            core.slot[c.TICKS] += worked != before
            time.sleep(_SLEEP_SLICE)
        core.slot[c.HAS_WEIGHTS] = 1
        core.lasting_state(Shards).post()
        while core.slot[c.SEND_RESULTS] != c.SEND_ALL:
            time.sleep(0.02)
        self.send_all()
        core.slot[c.SEND_RESULTS] = c.SENT

    def _read_a_weight(self) -> bool:
        runtime = self._core.runtime
        weights = list(filter(runtime.is_on_device, parameters_of(self.optimizer())))
        try:
            # The last step's collective is still pending, and the sender cannot finish it alone.
            if any(map(runtime.is_pending, weights)):
                runtime.flush(weights[0].device)
            if weights:  # on a core that is ahead of a dead or deadlocked one, this never returns
                min(weights, key=lambda weight: weight.numel()).detach().cpu()
        except RuntimeError:  # if it lasts, sending the results meets it again, and says so
            return False
        return True

    def send_all(self) -> None:
        core = self._core
        try:
            core.state(ResultSender).send_results(locals_too=self._locals())
        except Exception as error:  # the run's own failure matters more
            core.notify(f"Nothing could be rescued from core {core.rank}: {type(error).__name__}: {error}")

    def _locals(self) -> list[dict[str, Any]]:
        """Returns the variables of the user's functions that are running or were ended, from the inside out."""
        top = sys._current_frames().get(self._core.slot[c.THREAD_IDENT])
        frames = self._core.last_frames or [frame for frame, _ in traceback.walk_stack(top)]
        own = (frame for frame in frames if not is_library(frame.f_code.co_filename))
        return [dict(frame.f_locals) for frame in own if frame.f_locals is not frame.f_globals]


def follow_commands() -> None:
    for core in local_cores():
        core.state(Commands).follow()


def raise_interrupts() -> None:
    """Makes SIGINT raise a KeyboardInterrupt in the job process, and so in its forks."""

    def interrupt(*_: Any) -> None:
        raise _Interrupt if current().slot[c.COMMAND] else KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)


def sleep_in_slices() -> None:
    """Makes `time.sleep` wake often, since an exception that another thread sends does not end a sleep."""

    def make(sleep: Callable[[float], None]) -> Any:
        def sliced(seconds: float, /) -> None:
            with contextlib.suppress(TypeError):  # sleep words it better
                if seconds > _SLEEP_SLICE and threading.current_thread() is not threading.main_thread():
                    end = time.monotonic() + seconds
                    while (seconds := max(0, end - time.monotonic())) > _SLEEP_SLICE:
                        sleep(_SLEEP_SLICE)
            sleep(seconds)

        # A partial, since a function would become a method where a class has it as an attribute.
        return functools.update_wrapper(functools.partial(sliced), sleep)

    substitute("time:sleep", make, OPTIONAL)
