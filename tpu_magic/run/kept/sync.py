"""Tracks what the notebook has changed since the last cell on kept cores, and what that cell changed on the cores."""

import ast
import contextlib
import os
import pickle
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.protocol import events as e
from tpu_magic.protocol.job import KeptUpdate, ProcessChanges
from tpu_magic.protocol.outcome import Run
from tpu_magic.record.results import Results
from tpu_magic.run.request import Notebook, PackedCell, Request
from tpu_magic.run.results.summary import restore_command
from tpu_magic.source.names import analyse
from tpu_magic.transfer.kept.known_variables import KnownVariables, Update, Variable
from tpu_magic.transfer.kept.unseen_writes import force, note_writes
from tpu_magic.transfer.object_graph import new_objects
from tpu_magic.transfer.to_cores.process_state import capture_process_state, notebook_seed
from tpu_magic.views.text import listed

_SEEDS = re.compile(r"seed\w*\s*\(")


class KeptSync:
    """Keeps the `KnownVariables` of one group of kept cores up to date."""

    def __init__(self, request: Request, environment: Mapping[str, str]) -> None:
        self.known_variables = KnownVariables()
        self._cells_read = len(request.notebook.history)
        self._directory, self._path, self._environment = os.getcwd(), list(sys.path), dict(environment)
        self._seed, self._is_reseeded = notebook_seed(), False
        self._settings = _settings_in(capture_process_state(request.notebook.history, request.notebook.namespace))
        # Of the last cell: its run, and the keys that all cores had after it.
        self._run_id, self._keys = "", frozenset[int]()

    def catch_up(self, notebook: Notebook) -> None:
        """Reads the ordinary cells that have run since the last call.

        Only their code shows that a variable was assigned its old value again, or a generator its old seed.
        """
        cells, self._cells_read = notebook.history[self._cells_read :], len(notebook.history)
        for cell in cells:
            if not cell.startswith("get_ipython().run_cell_magic('tpu_train'"):
                self._is_reseeded |= bool(_SEEDS.search(cell))
                with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                    for name in self.known_variables.keys() & analyse(tree := ast.parse(cell)).assigns:
                        self.known_variables[name].is_reassigned = True
                    note_writes(self.known_variables, tree, notebook.namespace)

    def prepare(self, request: Request) -> None:
        """Marks what must be sent even if it looks unchanged, before the inputs are packed."""
        self.catch_up(request.notebook)
        for name in self.known_variables.keys() & request.given.keys():
            self.known_variables[name].is_reassigned = True
        force(self.known_variables, [request.variables[name] for name in request.options.send])

    def notices(self, update: Update) -> list[str]:
        """Returns a notice if the notebook's values replace what the cores have changed.

        Raises RunError if it cannot be told whether the notebook's value or the cores' is the newer.
        """
        patched = {patch.key: patch for patch in update.patches}
        if names := sorted(
            {update.objects[key] for key in self.known_variables.doubted & update.objects.keys() - patched.keys()}
        ):
            message = (
                f"The cores have changed {listed(names)} in a run whose results the notebook has not taken, and an "
                "ordinary cell may have written to the notebook's since. This cell has not run."
            )
            restore = restore_command(self._run_id)
            fix = f"add `--send {','.join(names)}` to use the notebook's, or take the cores' with {restore}."
            raise RunError(finding("cannot-send", message, fix=fix))
        whole = (
            key for key in self.known_variables.ahead & patched.keys() if patched[key].parts.keys() & {"items", "data"}
        )
        names = sorted({update.objects[key] for key in whole})
        return [f"The notebook's newer values replace what the cores had made of {listed(names)}."] * bool(names)

    def kept_update(self, request: Request, packed_cell: PackedCell, environment: Mapping[str, str]) -> KeptUpdate:
        """Returns what the cores must know of the notebook for this cell, besides its inputs."""
        update, known_variables = packed_cell.update, self.known_variables
        assert update
        sync_states = {name: known_variables[name].sync_state for name in update.reached}
        return KeptUpdate(
            reached=frozenset(update.reached),
            alike=frozenset(
                name for name in sync_states.keys() & request.variables.keys() if sync_states[name] == "alike"
            ),
            unreturned=frozenset(name for name, sync_state in sync_states.items() if sync_state == "unreturned"),
            objects=update.objects,
            ahead=frozenset(known_variables.ahead & update.objects.keys()),
            assigned=packed_cell.may_assign,
            outdated=frozenset(
                name for name in packed_cell.may_assign & known_variables.keys() if update.is_replaced(name)
            ),
            unshared=self._keys - known_variables.objects.living().keys(),
            process_changes=self._process_changes(request.notebook, environment),
        )

    def _process_changes(self, notebook: Notebook, environment: Mapping[str, str]) -> ProcessChanges:
        process_state, seed = capture_process_state(notebook.history, notebook.namespace), notebook_seed()
        settings, is_reseeded = _settings_in(process_state), self._is_reseeded or seed != self._seed
        names = {*environment, *self._environment}
        changes = ProcessChanges(
            None if os.getcwd() == self._directory else os.getcwd(),
            None if sys.path == self._path else list(sys.path),
            {name: environment.get(name) for name in names if environment.get(name) != self._environment.get(name)},
            process_state if is_reseeded or settings != self._settings else b"",
            is_reseeded,
        )
        self._directory, self._path, self._environment = os.getcwd(), list(sys.path), dict(environment)
        self._seed, self._is_reseeded, self._settings = seed, False, settings
        return changes

    def note_cell(
        self, run: Run, request: Request, packed_cell: PackedCell, endings: Iterable[e.CellEnded], applied: list[int]
    ) -> None:
        """Records what both sides have after a cell. `applied` are the results that the notebook has taken."""
        known_variables, variables, endings, update = (
            self.known_variables,
            request.variables,
            list(endings),
            packed_cell.update,
        )
        assert update and isinstance(results := run.results, Results)
        if all(ending.bound is not None for ending in endings):  # or what was to be sent is sent next time
            self._run_id, self._keys = run.id, frozenset.intersection(*(ending.keys for ending in endings))
            replaced = set(map(id, update.sent.values()))
            known_variables.keep_only(
                {key for key, value in known_variables.objects.living().items() if id(value) not in replaced}
            )
            known_variables.objects.update(update.sent)
            sent = {
                **{n: v for n, v in packed_cell.inputs.named.items() if n not in known_variables},
                **packed_cell.inputs.values,
            }
            known_variables.update(
                {
                    name: Variable(
                        "alike",
                        True,
                        referenced=known_variables[name].referenced if name in known_variables else frozenset(),
                    )
                    for name in sent
                }
            )
            reached = {*update.objects, *update.sent}
            is_known = results.manifest.is_complete and bool(results.manifest.file) and not results.manifest.checkpoint
            known_variables.ahead |= (
                self._changed_keys(results, None) if is_known and not results.manifest.lost_matters else reached
            )
            bound = {name for ending in endings for name in ending.bound or ()}
            for name in bound:
                known_variables.note_bound(name, "unreturned" if run.diagnosis else "theirs", variables)
            self._note_applied(variables, results, applied, reached, {n: v for n, v in sent.items() if n not in bound})
        for name in known_variables.keys() - frozenset[str]().union(*(ending.names for ending in endings)):
            del known_variables[name]
        for name, referenced in (pair for ending in endings for pair in ending.referenced.items()):
            if name in known_variables:
                known_variables[name].referenced = referenced - {name}

    def note_restored(self, notebook: Notebook, results: Results, applied: list[int]) -> None:
        """Records a restore of the last cell's results, so that the cores are not sent their own values back."""
        self._note_applied(notebook.namespace, results, applied, set(), {})

    def _changed_keys(self, results: Results, positions: list[int] | None) -> set[int]:
        entries = results.manifest.entries if positions is None else [results.manifest.entries[at] for at in positions]
        changed = {id(results.originals.get(number)) for entry in entries for number in entry.changed}
        return {key for key, value in self.known_variables.objects.living().items() if id(value) in changed}

    def _note_applied(
        self, variables: Mapping[str, Any], results: Results, applied: list[int], keys: set[int], values: dict[str, Any]
    ) -> None:
        """Marks the applied results as in step, and also the objects in `keys` and the variables in `values`."""
        known_variables, entries = self.known_variables, results.manifest.entries
        changed = self._changed_keys(results, applied)
        names = [name for at in applied for name in entries[at].binds] + [*results.manifest.imports] * bool(applied)
        back = {name: variables[name] for name in names if name in variables}
        for name in back:
            known_variables.setdefault(name, Variable("alike", False)).sync_state = "alike"
        living = known_variables.objects.living()
        roots: dict[Any, Any] = {**back, **{key: living[key] for key in changed}}
        new = new_objects(roots, set(map(id, living.values())), self._run_id)
        known_variables.objects.update(new)
        known_variables.ahead -= changed
        known_variables.keep_only(self._keys)
        known_variables.note_in_step({*keys, *changed, *new}, values | back)


def _settings_in(process_state: bytes) -> Any:
    return replace(pickle.loads(process_state), random_states={})
