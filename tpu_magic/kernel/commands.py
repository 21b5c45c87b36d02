"""What each magic does."""

from __future__ import annotations

import os
from typing import Any

from tpu_magic.options import RunOptions, SetupOptions
from tpu_magic.run.plan import Notebook, Request, check_sendable
from tpu_magic.run.runner import Runner
from tpu_magic.session import current_session
from tpu_magic.setup.flow import set_up
from tpu_magic.transfer.cell import parse_cell
from tpu_magic.views.widget import screen_for
from tpu_magic.wire.frames import Sources
from tpu_magic.wire.job import Program


def notebook_of(shell: Any) -> Notebook:
    namespace, own = shell.user_ns, shell.user_ns_hidden
    hidden = frozenset(name for name, value in own.items() if namespace.get(name) is value and not _is_output(name))
    return Notebook(namespace, hidden, shell.history_manager.input_hist_parsed)


def _is_output(name: str) -> bool:
    """`_` and `_7` hold what cells have shown, which is the user's."""
    return name.strip("_").isdigit() or not name.strip("_")


class Commands:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._session = current_session()

    def setup(self, options: SetupOptions) -> None:
        set_up(self._session, options)

    def train(self, options: RunOptions, cell: str) -> None:
        notebook = notebook_of(self._shell)
        label = f"Cell {len(notebook.history) - 1}"
        # The magic's own line counts, so that line numbers are those of the editor.
        program = Program(f"<{label}, tpu_train {os.urandom(2).hex()}>", "\n" + cell)
        Sources({program.filename: (label, program.source)}).register()
        tree = parse_cell(program, self._shell.transform_cell)
        self._run(Request(program, tree, label, options, notebook))

    def _run(self, request: Request) -> None:
        check_sendable(request)
        if not self._session.is_set_up:
            self.setup(SetupOptions(no_install=True))
        Runner(self._session, request, lambda: screen_for(self._shell)).execute()

    def reset(self, restart_kernel: bool) -> None:
        self._session.end_launcher()
        self.setup(SetupOptions(no_install=True))

    def shut_down(self) -> None:
        self._session.end_launcher()
        self._session.is_set_up = False
