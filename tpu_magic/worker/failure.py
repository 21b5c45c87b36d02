"""Reports how a core ended, from inside it: xmp.spawn would hide it behind the cores that wait."""

import contextlib
import functools
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from tpu_magic.diagnosis.catalogue import Diagnosis, backend_mismatch
from tpu_magic.errors import DiagnosedError
from tpu_magic.patching import OPTIONAL, wrap
from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.protocol.frames import is_library, is_ours, user_line
from tpu_magic.transfer.messages import Message
from tpu_magic.worker.seat import Seat, current, seats, wait_for_ever
from tpu_magic.worker.secrets import KnownSecrets
from tpu_magic.worker.variables import variables_at

_LONGEST_TRACEBACK = 50_000


class TimeUp(BaseException):
    """Ends the cell cleanly at a checkpoint. `except Exception` in the cell must not catch it."""

    def __init__(self) -> None:
        super().__init__()
        current().slot[b.OUT_OF_TIME] = b.ENDED_FOR_TIME


@contextlib.contextmanager
def reporting_failure(seat: Seat, *passing: type[BaseException]) -> Iterator[None]:
    """A failure does not propagate, unless it is among `passing`: this core waits for the kernel to end the run."""
    pid = os.getpid()
    try:
        yield
    except BaseException as error:
        if isinstance(error, (TimeUp, *passing)) or os.getpid() != pid:
            raise
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return
        report_failure(seat, error, wait_for_ever)


def report_failure(seat: Seat, error: BaseException, then: Callable[[], None]) -> None:
    while True:
        with contextlib.suppress(KeyboardInterrupt):  # one that was on its way
            if seat.slot[b.STAGE] != b.Stage.FAILED:
                seat.last_error = error
                seat.last_frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]
                seat.fuses.call("plotting the last values", seat.scalars.publish_numbers)
                own = (frame.f_locals for frame in seat.last_frames if not is_library(frame.f_code.co_filename))
                seat.fuses.call("looking for secrets", seat.state(KnownSecrets).search, *islice(own, 20))
                seat.emit(_describe(seat, error))
                seat.enter(b.Stage.FAILED)
            return then()


def _describe(seat: Seat, error: BaseException) -> e.Raised:
    sources = seat.cell.sources
    summary = traceback.TracebackException.from_exception(error)
    _hide_machinery(summary)
    headline = "".join(summary.format_exception_only()).strip()
    stack = [sources.frame(frame.filename, frame.lineno or 0, frame.name) for frame in summary.stack]
    if "Original Traceback" in headline:  # a DataLoader worker's error arrives as text
        stack += sources.printed_stack(headline)
        headline = f"{headline.splitlines()[-1]} (in a DataLoader worker)"
    text = sources.relabel("".join(summary.format()))
    if len(text) > _LONGEST_TRACEBACK:
        text = f"{text[: _LONGEST_TRACEBACK // 2]}\n[...]\n{text[-_LONGEST_TRACEBACK // 2 :]}"
    if not isinstance(error, KeyboardInterrupt | SystemExit):
        text += seat.fuses.call("listing the variables", variables_at, error, sources) or ""
    diagnosis = _diagnosis_of(error, seat.job.backend)
    status = int(error.code) if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
    sent = _as_a_message(error, vars(seat.module)) if seat.cell.program.is_call else None
    return e.Raised(sources.relabel(headline)[:2000], text, user_line(stack), diagnosis, status, sent)


def _diagnosis_of(error: BaseException, backend: str) -> Diagnosis | None:
    if isinstance(error, ModuleNotFoundError) and error.name in {"torch_xla", "torch_tpu"} - {backend}:
        return backend_mismatch(f"The code needs `{error.name}`", backend)
    return error.diagnosis if isinstance(error, DiagnosedError) else None


class _Uninitialized:
    """Pickles an exception without calling its class, whose arguments need not be its `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_error, (type(self._error), self._error.args), vars(self._error)


def _new_error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def _as_a_message(error: BaseException, namespace: dict[str, Any]) -> Message | None:
    for form in (error, _Uninitialized(error)):
        with contextlib.suppress(Exception):  # whatever the objects' own methods raise
            if str((message := Message.of(form, namespace)).open(namespace)) == str(error) or form is not error:
                return message
    return None


def _hide_machinery(summary: traceback.TracebackException) -> None:
    pending = [summary]
    while pending:
        link = pending.pop()
        frames = [frame for frame in link.stack if not is_ours(frame.filename)]
        first = next((index for index, frame in enumerate(frames) if not is_library(frame.filename)), 0)
        link.stack = traceback.StackSummary.from_list(frames[first:])
        causes = (link.__cause__, link.__context__, *(getattr(link, "exceptions", None) or ()))
        pending += [cause for cause in causes if cause]


def note_sudden_ends() -> None:
    """These calls end or stop a process with no exception and no dump, so they leave their line first."""
    final = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)

    def noting(hits_us: Callable[..., bool], call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):  # whatever goes wrong, the call itself must happen
            if seats() and current().slot[b.PID] == os.getpid() and hits_us(*args):
                current().emit(e.LastWords(current().caller()))
        return call(*args, **kwargs)

    wrap("os:_exit", functools.partial(noting, lambda *_: True), OPTIONAL)
    wrap("os:kill", functools.partial(noting, lambda pid, number: pid == os.getpid() and number in final), OPTIONAL)
    wrap("signal:raise_signal", functools.partial(noting, final.__contains__), OPTIONAL)
