"""What has changed in the notebook since the last cell on kept cores, and on the cores in that cell."""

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
from tpu_magic.protocol.job import Cell, Sequel, Surroundings
from tpu_magic.protocol.outcome import Run
from tpu_magic.record.results import Results
from tpu_magic.run.request import Notebook, Packing, Request
from tpu_magic.run.results_summary import restore_command
from tpu_magic.source.names import analyse
from tpu_magic.transfer.ambient import capture_ambient, notebook_seed
from tpu_magic.transfer.mirror import Mirror, Update, Variable
from tpu_magic.transfer.paths import new_objects
from tpu_magic.transfer.unseen_writes import force, note_writes
from tpu_magic.views.text import listed

_SEEDS = re.compile(r"seed\w*\s*\(")


class Follower:
    """Keeps one set of cores' mirror true."""

    def __init__(self, request: Request, environment: Mapping[str, str]) -> None:
        self.mirror = Mirror()
        self._cells_read = len(request.notebook.history)
        self._directory, self._path, self._environment = os.getcwd(), list(sys.path), dict(environment)
        self._seed, self._is_reseeded = notebook_seed(), False
        self._settings = _settings_in(capture_ambient(request.notebook.history, request.notebook.namespace))
        # Of the last cell: its run, and the keys that all cores had after it.
        self._run_id, self._keys = "", frozenset[int]()

    def catch_up(self, notebook: Notebook) -> None:
        """A variable that is given its old value anew, or a generator its old seed, shows only in the code."""
        cells, self._cells_read = notebook.history[self._cells_read :], len(notebook.history)
        for cell in cells:
            if not cell.startswith("get_ipython().run_cell_magic('tpu_train'"):
                self._is_reseeded |= bool(_SEEDS.search(cell))
                with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                    for name in self.mirror.keys() & analyse(tree := ast.parse(cell)).assigns:
                        self.mirror[name].is_reassigned = True
                    note_writes(self.mirror, tree, notebook.namespace)

    def prepare(self, request: Request) -> None:
        self.catch_up(request.notebook)
        for name in self.mirror.keys() & request.given.keys():
            self.mirror[name].is_reassigned = True
        force(self.mirror, [request.variables[name] for name in request.options.send])

    def notices(self, update: Update) -> list[str]:
        """Raises RunError if it cannot be told whether the notebook's value or the cores' is the newer."""
        patched = {patch.key: patch for patch in update.patches}
        if names := sorted(
            {update.objects[key] for key in self.mirror.doubted & update.objects.keys() - patched.keys()}
        ):
            message = (
                f"The cores have changed {listed(names)} in a run whose results the notebook has not taken, and an "
                "ordinary cell may have written to the notebook's since. This cell has not run."
            )
            restore = restore_command(self._run_id)
            fix = f"add `--send {','.join(names)}` to use the notebook's, or take the cores' with {restore}."
            raise RunError(finding("cannot-send", message, fix=fix))
        whole = (key for key in self.mirror.ahead & patched.keys() if patched[key].parts.keys() & {"items", "data"})
        names = sorted({update.objects[key] for key in whole})
        return [f"The notebook's newer values replace what the cores had made of {listed(names)}."] * bool(names)

    def sequel(self, cell: Cell, request: Request, packing: Packing, environment: Mapping[str, str]) -> Cell:
        update, mirror = packing.update, self.mirror
        assert update
        standings = {name: mirror[name].standing for name in update.reached}
        sequel = Sequel(
            reached=frozenset(update.reached),
            alike=frozenset(name for name in standings.keys() & request.variables.keys() if standings[name] == "alike"),
            unreturned=frozenset(name for name, standing in standings.items() if standing == "unreturned"),
            objects=update.objects,
            ahead=frozenset(mirror.ahead & update.objects.keys()),
            assigned=packing.may_assign,
            outdated=frozenset(name for name in packing.may_assign & mirror.keys() if update.is_replaced(name)),
            unshared=self._keys - mirror.objects.living().keys(),
            surroundings=self._surroundings(request.notebook, environment),
        )
        return replace(cell, sequel=sequel)

    def _surroundings(self, notebook: Notebook, environment: Mapping[str, str]) -> Surroundings:
        ambient, seed = capture_ambient(notebook.history, notebook.namespace), notebook_seed()
        settings, is_reseeded = _settings_in(ambient), self._is_reseeded or seed != self._seed
        names = {*environment, *self._environment}
        changes = Surroundings(
            None if os.getcwd() == self._directory else os.getcwd(),
            None if sys.path == self._path else list(sys.path),
            {name: environment.get(name) for name in names if environment.get(name) != self._environment.get(name)},
            ambient if is_reseeded or settings != self._settings else b"",
            is_reseeded,
        )
        self._directory, self._path, self._environment = os.getcwd(), list(sys.path), dict(environment)
        self._seed, self._is_reseeded, self._settings = seed, False, settings
        return changes

    def note_cell(
        self, run: Run, request: Request, packing: Packing, endings: Iterable[e.CellEnded], applied: list[int]
    ) -> None:
        """`applied` are the results that the notebook now has."""
        mirror, variables, endings, update = self.mirror, request.variables, list(endings), packing.update
        assert update and isinstance(results := run.results, Results)
        if all(ending.bound is not None for ending in endings):  # or what was to be sent is sent next time
            self._run_id, self._keys = run.id, frozenset.intersection(*(ending.keys for ending in endings))
            replaced = set(map(id, update.sent.values()))
            mirror.keep_only({key for key, value in mirror.objects.living().items() if id(value) not in replaced})
            mirror.objects.update(update.sent)
            sent = {**{n: v for n, v in packing.shipment.named.items() if n not in mirror}, **packing.shipment.values}
            mirror.update(
                {
                    name: Variable("alike", True, leads=mirror[name].leads if name in mirror else frozenset())
                    for name in sent
                }
            )
            reached = {*update.objects, *update.sent}
            is_known = results.manifest.is_complete and bool(results.manifest.file) and not results.manifest.checkpoint
            mirror.ahead |= (
                self._changed_keys(results, None) if is_known and not results.manifest.lost_matters else reached
            )
            bound = {name for ending in endings for name in ending.bound or ()}
            for name in bound:
                mirror.note_bound(name, "unreturned" if run.diagnosis else "theirs", variables)
            self._note_applied(variables, results, applied, reached, {n: v for n, v in sent.items() if n not in bound})
        for name in mirror.keys() - frozenset[str]().union(*(ending.names for ending in endings)):
            del mirror[name]
        for name, leads in (pair for ending in endings for pair in ending.leads.items()):
            if name in mirror:
                mirror[name].leads = leads - {name}

    def note_restored(self, notebook: Notebook, results: Results, applied: list[int]) -> None:
        """Of the last cell, so that the cores are not sent what they have given."""
        self._note_applied(notebook.namespace, results, applied, set(), {})

    def _changed_keys(self, results: Results, positions: list[int] | None) -> set[int]:
        entries = results.manifest.entries if positions is None else [results.manifest.entries[at] for at in positions]
        changed = {id(results.originals.get(number)) for entry in entries for number in entry.changed}
        return {key for key, value in self.mirror.objects.living().items() if id(value) in changed}

    def _note_applied(
        self, variables: Mapping[str, Any], results: Results, applied: list[int], keys: set[int], values: dict[str, Any]
    ) -> None:
        """`keys` and `values` are the objects and variables that are in step apart from those."""
        mirror, entries = self.mirror, results.manifest.entries
        changed = self._changed_keys(results, applied)
        names = [name for at in applied for name in entries[at].binds] + [*results.manifest.imports] * bool(applied)
        back = {name: variables[name] for name in names if name in variables}
        for name in back:
            mirror.setdefault(name, Variable("alike", False)).standing = "alike"
        living = mirror.objects.living()
        roots: dict[Any, Any] = {**back, **{key: living[key] for key in changed}}
        new = new_objects(roots, set(map(id, living.values())), self._run_id)
        mirror.objects.update(new)
        mirror.ahead -= changed
        mirror.keep_only(self._keys)
        mirror.note_in_step({*keys, *changed, *new}, values | back)


def _settings_in(ambient: bytes) -> Any:
    return replace(pickle.loads(ambient), random_states={})
