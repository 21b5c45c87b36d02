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

from tpu_magic.protocol import events as e
from tpu_magic.protocol.job import Cell, Sequel, Surroundings
from tpu_magic.record.results import Results
from tpu_magic.run.request import Packing, Request
from tpu_magic.source.names import analyse
from tpu_magic.transfer.ambient import capture_ambient, notebook_seed
from tpu_magic.transfer.mirror import Mirror
from tpu_magic.transfer.store import variable_of

_SEEDS = re.compile(r"seed\w*\s*\(")


class Follower:
    """Keeps one set of cores' mirror true."""

    def __init__(self, request: Request, environment: Mapping[str, str]) -> None:
        self.mirror = Mirror()
        self._cells_read = len(request.notebook.history)
        self._directory, self._path, self._environment = os.getcwd(), list(sys.path), dict(environment)
        self._seed, self._is_reseeded = notebook_seed(), False
        self._settings = _settings_in(capture_ambient())

    def catch_up(self, request: Request) -> None:
        """A variable that is given its old value anew, or a generator its old seed, shows only in the code."""
        history = request.notebook.history
        cells, self._cells_read = history[self._cells_read :], len(history)
        for cell in cells:
            if not cell.startswith("get_ipython().run_cell_magic('tpu_train'"):
                self._is_reseeded |= bool(_SEEDS.search(cell))
                with contextlib.suppress(SyntaxError, ValueError, RecursionError):
                    self.mirror.note_assigned(analyse(ast.parse(cell)).assigns)
        self.mirror.note_assigned(request.given)

    def sequel(self, cell: Cell, request: Request, packing: Packing, environment: Mapping[str, str]) -> Cell:
        update, mirror, variables = packing.update, self.mirror, request.variables
        assert update
        copies = {name: mirror[name].standing for name in update.reached & variables.keys()}
        sequel = Sequel(
            reached=frozenset(update.reached),
            alike=frozenset(name for name, standing in copies.items() if standing == "alike"),
            ahead=frozenset(name for name, standing in copies.items() if standing == "ahead"),
            assigned=packing.may_assign,
            outdated=frozenset(name for name in packing.may_assign & mirror.keys() if update.is_replaced(name)),
            surroundings=self._surroundings(environment),
        )
        return replace(cell, sequel=sequel)

    def _surroundings(self, environment: Mapping[str, str]) -> Surroundings:
        ambient, seed = capture_ambient(), notebook_seed()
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
        self, request: Request, packing: Packing, endings: Iterable[e.CellEnded], results: Results, applied: list[int]
    ) -> None:
        """`applied` are the results that the notebook now has."""
        mirror, variables, endings = self.mirror, request.variables, list(endings)
        names = frozenset[str]().union(*(ending.names for ending in endings))
        if all(ending.bound is not None for ending in endings):  # or what was to be sent is sent next time
            back, left = _sorted_out(results, applied)
            back &= variables.keys()
            sent = {**{n: v for n, v in packing.shipment.named.items() if n not in mirror}, **packing.shipment.values}
            mirror.note_copies({name: value for name, value in sent.items() if name not in back}, is_given=True)
            for name in packing.update.patched - back if packing.update else ():
                mirror.note_copies({name: variables[name]}, is_given=None, standing=mirror[name].standing)
            mirror.note_bound({name for ending in endings for name in ending.bound or ()} - back, variables)
            mirror.note_copies({name: variables[name] for name in back & sent.keys()}, is_given=True)
            mirror.note_copies({name: variables[name] for name in back - sent.keys()}, is_given=None)
            is_known = results.manifest.is_complete and bool(results.manifest.file) and not results.manifest.checkpoint
            mirror.note_changed(left if is_known else {*sent, *(packing.update.reached if packing.update else ())})
        for name in mirror.keys() - names:
            del mirror[name]
        for name, leads in (pair for ending in endings for pair in ending.leads.items()):
            if name in mirror:
                mirror[name].leads = leads - {name}

    def note_restored(self, variables: Mapping[str, Any], results: Results, applied: list[int]) -> None:
        """Of the last cell, so that the cores are not sent what they have given."""
        back, left = _sorted_out(results, applied)
        self.mirror.note_copies({n: variables[n] for n in back & variables.keys() & self.mirror.keys()}, is_given=None)
        self.mirror.note_changed(left & back)


def _sorted_out(results: Results, applied: list[int]) -> tuple[set[str], set[str]]:
    """The variables whose results the notebook has, and those that the cores have changed beyond that."""
    back, left, taken = (
        set[str](),
        {variable_of(name) for names in results.manifest.lost for name in names.split(", ")},
        set(applied),
    )
    for at, entry in results.listed():
        inside = {variable_of(name) for name in entry.names if not name.isidentifier()}
        if at in taken:
            back |= {*entry.binds, *inside}
        elif entry.group is not None:
            left |= set(map(variable_of, entry.names))
    return back, left


def _settings_in(ambient: bytes) -> Any:
    return replace(pickle.loads(ambient), random_states={})
