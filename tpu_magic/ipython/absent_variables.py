"""Answers an ordinary cell that asks for a variable which only the cores have had."""

import re
import sys
from collections.abc import Callable
from typing import Any

from tpu_magic.patching import OPTIONAL, wrap
from tpu_magic.run.results.absent import AbsentVariables


class AbsentWatch:
    """Makes the imports that a cell needs before it runs, and adds the cause to a NameError."""

    def __init__(self, shell: Any, absent: AbsentVariables) -> None:
        self._shell, self._absent = shell, absent
        shell.events.register("pre_run_cell", self._before_cell)
        self._undo = wrap("IPython.core.interactiveshell:InteractiveShell.showtraceback", self._explain, OPTIONAL)

    def close(self) -> None:
        self._shell.events.unregister("pre_run_cell", self._before_cell)
        self._undo()

    def _before_cell(self, info: Any) -> None:
        if not info.raw_cell.lstrip().startswith("%%tpu_train"):
            self._absent.import_now(re.findall(r"\w+", info.raw_cell), self._shell.user_ns)

    def _explain(self, show: Callable[..., None], shell: Any, *args: Any, **kwargs: Any) -> None:
        if type(error := sys.exc_info()[1]) is NameError and (why := self._absent.explanation(error.name or "")):
            error.args = (f"{error}. {why}",)
        show(shell, *args, **kwargs)
