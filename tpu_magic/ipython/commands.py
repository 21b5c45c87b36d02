"""Carries out the magics, by handing their work to `setup/` and `run/`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from IPython.display import display

from tpu_magic.errors import BadUsage, DiagnosedError, RunError, SetupError
from tpu_magic.ipython.absent_variables import AbsentWatch
from tpu_magic.ipython.chip_holder_warning import ChipWatch, guess_taker
from tpu_magic.ipython.notebook import notebook_of, notebook_path, show_syntax_errors_briefly
from tpu_magic.ipython.post_mortem import PostMortem, heeding_pdb
from tpu_magic.ipython.restart import KernelRestarting, offer_restart, restart, restore_after_restart
from tpu_magic.ipython.restore_button import RestoreButton
from tpu_magic.machine.holders import node_held_by
from tpu_magic.options import RunOptions, SetupOptions
from tpu_magic.protocol.frames import Sources
from tpu_magic.record.index import RunIndex
from tpu_magic.record.store import Record
from tpu_magic.run.estimate.estimator import Estimator
from tpu_magic.run.reporting.past_runs import show_runs
from tpu_magic.run.request import Request, check_sendable, script_request
from tpu_magic.run.runner import Frontend, Runner
from tpu_magic.run.session import current_session
from tpu_magic.setup.doctor import examine
from tpu_magic.setup.setup import Setup, prove
from tpu_magic.source.cell import cell_program, parse_cell
from tpu_magic.views.checklist import Checklist, NotebookChecklist
from tpu_magic.views.live.screens import is_attended, screen_for
from tpu_magic.views.text import listed


class MagicCommands:
    """Does what each magic asks, once its flags are parsed, and owns the hooks into one shell."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._session = current_session()
        self._session.run_index = RunIndex(Path(shell.starting_dir), notebook_path(shell))
        self._undo_patch = show_syntax_errors_briefly()
        for profile in self._session.profiles.values():
            profile.prepare_kernel()
        self._chip_watch = ChipWatch(shell, self._session)
        self._restore_button = RestoreButton(shell, self._session)
        self._absent_watch = AbsentWatch(shell, self._session.absent)
        self._post_mortem = PostMortem(shell, self._session)

    def _checklist(self) -> Checklist:
        return NotebookChecklist() if is_attended(self._shell) else Checklist()

    def _note_who_took_the_chips(self) -> None:
        session = self._session
        chips = None if session.chips_taken_by else session.host.find_chips()
        if chips and node_held_by(os.getpid(), chips):
            session.chips_taken_by = guess_taker(notebook_of(self._shell).history) or "An earlier cell took the chips."

    @contextlib.contextmanager
    def _offering_restart(self) -> Iterator[None]:
        try:
            yield
        except DiagnosedError as error:
            if error.diagnosis.code == "kernel-holds-device":
                offer_restart(self._shell, "Only a restart frees the chips.")
            raise

    def setup(self, options: SetupOptions) -> None:
        with self._session.exclusively(SetupError):
            self._setup(options)

    def _setup(self, options: SetupOptions) -> None:
        self._note_who_took_the_chips()
        checklist = self._checklist()
        setup = Setup(self._session, options, checklist)
        try:
            with self._offering_restart():
                setup.run()
        finally:
            if not options.dry_run:
                self._set_guard(options, checklist)
                restore_after_restart(self._shell, checklist)
            if stale := ", ".join(setup.stale_imports):
                reason = f"This kernel still has the old {stale} loaded, and the cores get the new."
                offer_restart(self._shell, f"{reason} Training works as it is; a restart makes the two the same.")

    def _set_guard(self, options: SetupOptions, checklist: Checklist) -> None:
        self._chip_watch.is_quiet = options.no_guard
        if self._session.chips:
            self._chip_watch.start()
        if self._session.chips and not options.no_guard:
            self._session.profile.guard.arm()
        elif not self._disarm():
            checklist.caution(
                "--no-guard has no effect: after a backward pass, this kernel can no longer train on the TPU. "
                "Run `%tpu_reset --kernel` first."
            )

    def _disarm(self) -> bool:
        return False not in [profile.guard.disarm() for profile in self._session.profiles.values()]

    def train(self, options: RunOptions, line: str, cell: str, variables: dict[str, Any]) -> None:
        notebook = notebook_of(self._shell)
        label = f"Cell {len(notebook.history) - 1}"
        program = cell_program(label, cell, self._shell.compile.flags)
        Sources({program.filename: (label, program.source)}).register()
        self._run(
            Request(
                program, parse_cell(program), label, options, notebook, variables, magic=f"%%tpu_train {line}".strip()
            )
        )

    def run_script(self, options: RunOptions, script: str, arguments: list[str]) -> None:
        self._run(script_request(script, arguments, options, notebook_of(self._shell)))

    def runs(
        self, wanted: list[str], export: str | None, restore: list[str] | None, of_all: bool, with_output: bool
    ) -> None:
        if restore is not None:
            if len(wanted) > 1:
                raise BadUsage("--restore takes one run. Names go after it, as in `--restore model,optimizer`.")
            print(self._restore_button.restore(wanted[0] if wanted else None, restore))
            if not export:
                return
        bundle = show_runs(wanted, export, of_all, with_output)
        if hasattr(self._shell, "kernel") and "text/html" in bundle:
            display(bundle, raw=True)
        else:
            print(bundle["text/plain"])

    def records(self) -> list[Record]:
        return self._session.run_index.records()

    def _run(self, request: Request) -> None:
        check_sendable(request)
        request.options = heeding_pdb(self._shell, request.options)
        with self.frontend(is_an_estimate=bool(request.options.estimate)) as frontend:
            (Estimator if request.options.estimate else Runner)(self._session, request, frontend).execute()

    @contextlib.contextmanager
    def frontend(self, *, is_an_estimate: bool = False) -> Iterator[Frontend]:
        """Reserves the session for one run or map, sets it up if need be, and yields the notebook's `Frontend`."""
        with self._session.exclusively(RunError):
            if not is_an_estimate:
                if not self._session.is_set_up:
                    self._setup(self._session.implied_setup())
                self._restore_button.withdraw_button()
            with self._offering_restart():
                yield Frontend(
                    notebook_of(self._shell), lambda: screen_for(self._shell), self._restore_button.offer_button
                )

    def reset(self, restart_kernel: bool) -> None:
        if restart_kernel and hasattr(self._shell, "kernel") and not is_attended(self._shell):
            raise BadUsage("a restart would end this batch run. Use `%tpu_reset` without --kernel.")
        with self._session.exclusively(SetupError, stopping_another=True):
            self._reset(restart_kernel)

    def _reset(self, restart_kernel: bool) -> None:
        lost = self._session.kept_cores.only_theirs()
        of_the_cores = f" The kept cores' own values of these are gone with them: {listed(lost)}." * bool(lost)
        self._session.kept_cores.end()
        self._session.host.close()
        if restart_kernel:
            self._session.close()
            raise KernelRestarting(restart(self._shell) + of_the_cores)
        if not self._session.is_set_up:
            return self._setup(self._session.implied_setup())
        checklist = self._checklist()
        with self._offering_restart(), contextlib.ExitStack() as stack:
            stack.callback(checklist.fail_pending)
            self._session.host.end_strays(self._session.limits)
            whose = "the notebook's" if lost else "your"
            checklist.passed(f"Our processes are ended, and {whose} variables are kept")
            if lost:
                checklist.caution(of_the_cores.strip())
            prove(self._session, checklist)

    def doctor(self) -> None:
        self._note_who_took_the_chips()
        print(examine(self._session))

    def shut_down(self) -> None:
        self._undo_patch()
        self._chip_watch.stop()
        self._restore_button.close()
        self._absent_watch.close()
        self._post_mortem.close()
        self._session.kept_cores.end()
        self._disarm()
        self._session.close()
        self._session.is_set_up = False
