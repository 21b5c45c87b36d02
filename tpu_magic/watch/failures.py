"""Words for an exception or a death. Pure."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.diagnosis.rules import diagnose_text
from tpu_magic.host.processes import describe_exit
from tpu_magic.units import core_list
from tpu_magic.wire.frames import Frame, Stack, format_stack, quoted, user_line

_NO_INPUT = ("EOFError: EOF when reading a line", "bdb.BdbQuit")
_WORKER_DIED = re.compile(r"DataLoader worker \(pid.*(exited unexpectedly|killed by signal)")
_RUNTIME_FAULT = re.compile(r"RuntimeError: .*\b(INTERNAL|UNAVAILABLE|ABORTED|DEADLINE_EXCEEDED|DATA_LOSS): ")
# These describe a log. In an exception that we caught, they are the user's own words or noise.
_NOT_FROM_AN_EXCEPTION = (
    "peer-failed",
    "core-crashed",
    "cpu-fallback",
    "recompilation",
    "host-sync",
    "install-failed",
)


def _who(cores: list[int]) -> str:
    return core_list(cores) if cores else "the cell"


def _known(text: str) -> Diagnosis | None:
    known = diagnose_text(text)
    return known if known and known.code not in _NOT_FROM_AN_EXCEPTION else None


def from_exception(event: dict[str, Any], cores: list[int], started: bool) -> Diagnosis:
    """`started` says whether the user's code was running yet."""
    site = quoted(event["site"] and Frame(*event["site"]))
    if event["diagnosis"]:
        given = Diagnosis(**event["diagnosis"])
        return replace(given, message=given.message + site, cores=given.cores or cores)
    headline = event["headline"]
    if known := _known(headline):
        code, fix = known.code, known.fix
    elif _WORKER_DIED.search(headline):
        code, fix = "core-crashed", "try `num_workers=0`, which shows a crash in the dataset with its line."
    elif headline.startswith(_NO_INPUT):
        code, fix = "user-error", "ask for input, or debug, in an ordinary cell: the cores have no keyboard."
    else:
        code, fix = "user-error" if started and not _RUNTIME_FAULT.match(headline) else "unknown", ""
    message = f"{_who(cores)} raised {headline}{site}"
    return finding(code, message, fix=fix, cores=cores, details=event["traceback"].rstrip())


def from_death(cores: list[int], code: int, stack: Stack, exact: bool, stderr: str) -> Diagnosis:
    """`exact` says whether the stack is that of the moment of death."""
    message = f"{_who(cores)} {describe_exit(code)}.{quoted(user_line(stack), '' if exact else 'Last seen at ')}"
    details = f"Stack of {_who(cores)}:\n{format_stack(stack)}" if exact and len(stack) > 1 else ""
    if known := _known(stderr):
        return finding(known.code, f"{message}\n{known.message}", fix=known.fix, cores=cores, details=details)
    fix = "look at the line shown, and at the output above. If it comes and goes, use `--retries 2`."
    return finding("core-crashed", message, fix=fix, cores=cores, details=details)


def from_launcher_log(log: str, code: int | None, was_ready: bool) -> Diagnosis:
    ending = describe_exit(code) if code is not None else "stopped answering"
    if was_ready:
        message = f"The launcher {ending}, and the run was ended with it."
        return finding("core-crashed", message, fix="run the cell again; a new launcher will start.")
    known = diagnose_text(log)
    last = log.strip().rpartition("\n")[2]
    known = known or finding("unknown", f"The launcher {ending} while importing torch_xla. {last}".strip())
    return replace(known, details=log.strip())
