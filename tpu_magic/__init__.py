"""Train PyTorch on TPUs from a notebook. Start with ``%load_ext tpu_magic`` and ``%tpu_setup``."""

from typing import Any

from tpu_magic.diagnosis.catalogue import Diagnosis
from tpu_magic.errors import RunError, SetupError
from tpu_magic.protocol.outcome import Run
from tpu_magic.version import __version__
from tpu_magic.worker.api import tpu

__all__ = ["Diagnosis", "Run", "RunError", "SetupError", "__version__", "diagnose", "last_run", "tpu"]


def last_run() -> Run | None:
    """The newest run of this kernel, or None."""
    from tpu_magic.run.session import current_session

    return current_session().last_run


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
