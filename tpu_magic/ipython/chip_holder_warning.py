"""Notices the cell after which the kernel has the chips: through jax, say, which the guard does not cover."""

import os
import re
from typing import Any

from tpu_magic.ipython.restart import offer_restart
from tpu_magic.machine.holders import node_held_by
from tpu_magic.run.session import Session

_USES_THE_DEVICE = re.compile(
    r"^(?!\s*(#|get_ipython)).*(xla_device\(|torch_xla\.device|xr\.\w+\(|jax\.\w|jnp\.\w|['\"](xla|tpu)[:'\"]"
    r"|torch\.accelerator\.|\.backward\(|TrainingArguments\(|Accelerator\(|TPUStrategy).*",
    re.M,
)


def guess_taker(history: list[str]) -> str:
    """Guesses from the cells' code which one took the chips, if that happened before `ChipWatch` started."""
    for number, cell in enumerate(history):
        if match := _USES_THE_DEVICE.search(cell):
            return f"Cell {number} probably took the chips: `{match[0].strip()[:100]}`."
    return ""


class ChipWatch:
    """Checks, after each cell, whether the kernel has taken the chips."""

    def __init__(self, shell: Any, session: Session) -> None:
        self._shell, self._session = shell, session
        self.is_quiet = False
        self._on = False

    def start(self) -> None:
        if not self._on:
            self._on = True
            self._shell.events.register("post_run_cell", self._after_cell)

    def stop(self) -> None:
        if self._on:
            self._on = False
            self._shell.events.unregister("post_run_cell", self._after_cell)

    def _after_cell(self, *_: Any) -> None:
        session = self._session
        if session.chips and not session.chips_taken_by and node_held_by(os.getpid(), session.chips):
            history = self._shell.history_manager.input_hist_parsed
            line = _USES_THE_DEVICE.search(history[-1])
            quote = (line[0] if line else history[-1]).strip().partition("\n")[0][:100]
            session.chips_taken_by = f"Cell {len(history) - 1} took the chips: `{quote}`."
            if not self.is_quiet:
                offer_restart(self._shell, f"{session.chips_taken_by} Until a restart, `%%tpu_train` cannot have them.")
