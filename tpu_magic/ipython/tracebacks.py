"""Keeps our frames out of what IPython shows for a mistake in a cell."""

import sys
from collections.abc import Callable
from typing import Any

from tpu_magic.patching import OPTIONAL, wrap


def _show_syntax_error(
    show: Callable[..., None], shell: Any, filename: str | None = None, running_compiled_code: bool = False
) -> None:
    """IPython asks any other exception how it wants to be shown."""
    is_ours = ", tpu_train " in (getattr(sys.exc_info()[1], "filename", None) or "")
    show(shell, filename, running_compiled_code and not is_ours)


def show_syntax_errors_briefly() -> Callable[[], None]:
    return wrap("IPython.core.interactiveshell:InteractiveShell.showsyntaxerror", _show_syntax_error, OPTIONAL)
