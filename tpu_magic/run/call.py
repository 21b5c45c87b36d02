"""Turns a function call into a run, and the run's outcome into the function's value or exception."""

import ast
import contextlib
import inspect
from dataclasses import replace
from typing import Any, NamedTuple

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.options import RunOptions
from tpu_magic.protocol.job import RETURN_VALUE, Program
from tpu_magic.run.request import Notebook, Request, check_sendable
from tpu_magic.run.runner import Runner
from tpu_magic.transfer.secret_search import find_secrets

# Frames of such a file are a library's, and so are left out of tracebacks.
_FILENAME = "<string> tpu_magic.call"


class Outcome(NamedTuple):
    """Holds the value or the exception of one call."""

    value: Any = None
    error: Exception | None = None


def check_function(function: Any, arguments: int) -> None:
    """Raises TypeError unless this is a plain function that takes so many positional arguments."""
    if not callable(function):
        raise TypeError(f"The first argument must be the function itself, not a {type(function).__name__}.")
    name = getattr(function, "__name__", "The function")
    if any(test(function) for test in (inspect.iscoroutinefunction, inspect.isgeneratorfunction)):
        raise TypeError(f"{name} does nothing until it is awaited or iterated. Pass a plain function.")
    with contextlib.suppress(ValueError):  # some built-in functions have no signature
        try:
            inspect.signature(function, follow_wrapped=False).bind(*[None] * arguments)
        except TypeError as error:
            raise TypeError(f"{name} cannot be called like this: {error}.") from None


def call_request(function: Any, arguments: dict[str, Any], options: RunOptions, notebook: Notebook) -> Request:
    """Returns the request for a cell of one line, which calls the function and keeps its value."""
    source = f"{RETURN_VALUE} = _function({', '.join(arguments)})"
    label = f"{getattr(function, '__name__', type(function).__name__)}()"
    options = replace(options, also_out=[*options.also_out, RETURN_VALUE])
    program, given = Program(_FILENAME, source, is_call=True), {"_function": function, **arguments}
    check_sendable(request := Request(program, ast.parse(source), label, options, notebook, given))
    with contextlib.suppress(TypeError, ValueError):  # some built-in functions have no signature
        call = inspect.signature(function).bind(*arguments.values())
        call.apply_defaults()
        request.secrets += find_secrets(call.arguments, [])
    return request


def outcome_of(runner: Runner) -> Outcome:
    """Executes the run, and returns the function's value or the exception for its caller."""
    try:
        runner.execute()
    except RunError as failure:
        if failure.diagnosis.code == "user-error" and isinstance(own := runner.raised(), Exception):
            own.__cause__ = RunError(failure.diagnosis)  # it names the core and the line
            return Outcome(error=own)
        return Outcome(error=failure)
    if RETURN_VALUE in runner.private:
        return Outcome(runner.private[RETURN_VALUE])
    if runner.run.status == "stopped":
        return Outcome(error=RunError(finding("time-limit", "The time limit ended the function before it returned.")))
    why = next((warning.message for warning in runner.run.warnings if warning.code == "results-left"), "")
    message = f"The function's value could not come back. {why}"
    return Outcome(error=RunError(finding("results-left", message, fix="return a model, or data.")))
