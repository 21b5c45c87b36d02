"""Train PyTorch on TPUs from a notebook. Start with ``%load_ext tpu_magic`` and ``%tpu_setup``."""

from collections.abc import Callable, Iterable
from typing import Any

from tpu_magic.diagnosis.catalogue import Diagnosis
from tpu_magic.errors import RunError, SetupError
from tpu_magic.protocol.outcome import Run
from tpu_magic.version import __version__
from tpu_magic.worker.api import tpu

# Not `map`: a star import would hide Python's own.
__all__ = ["Diagnosis", "Run", "RunError", "SetupError", "__version__", "call", "diagnose", "last_run", "runs", "tpu"]


def last_run() -> Run | None:
    """The newest run of this kernel, or None."""
    from tpu_magic.run.session import current_session

    return current_session().last_run


def runs() -> list[Run]:
    """The runs that are recorded, the newest first."""
    from tpu_magic.run.reporting.past_runs import past_runs

    return past_runs()


def call(function: Callable[..., Any], /, *args: Any, **flags: Any) -> Any:
    """Runs `function(*args)` on all cores, watched, and returns core 0's value.

    The flags are those of %%tpu_train, with `_` for `-`. The function's own exception is raised as itself, and
    any other failure as RunError.
    """
    from tpu_magic.ipython import functions

    return functions.call(function, args, flags)


def map(function: Callable[[Any], Any], items: Iterable[Any], /, **flags: Any) -> list[Any]:
    """Runs `function(item)` for each item by itself on the next free core, and returns the values in order.

    If some fail, the rest finish, and `RunError.results` has a value or an exception for each.
    """
    from tpu_magic.ipython import functions

    return functions.map_items(function, items, flags)


def diagnose(text: str) -> Diagnosis | None:
    """The diagnosis for a log or traceback from anywhere; None if it shows no known fault."""
    from tpu_magic.diagnosis.rules import diagnose_text

    return diagnose_text(text)


def load_ipython_extension(shell: Any) -> None:
    from tpu_magic.ipython.magics import register

    register(shell)


def unload_ipython_extension(shell: Any) -> None:
    from tpu_magic.ipython.magics import unregister

    unregister(shell)
