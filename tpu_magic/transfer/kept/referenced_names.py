"""Finds, on a core, which other variables and shared objects a cell may reach through one that it uses."""

import gc
import logging
from collections.abc import Iterable, Mapping
from types import CodeType, ModuleType
from typing import Any

from tpu_magic.protocol.frames import is_library
from tpu_magic.source.names import global_reads
from tpu_magic.transfer.kept.diff import is_array, is_tensor
from tpu_magic.transfer.models import ATOMS, is_model
from tpu_magic.transfer.object_graph import is_definition, parts_in
from tpu_magic.transfer.to_notebook.manifest import is_users

# The items of a long container are taken to be alike.
_ITEMS_SAMPLED = 2_000
_MOST_OBJECTS = 200_000


def _held_by(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, ModuleType | logging.Logger) or kind.__module__ == "tpu_magic.worker.core":
        return []  # these lead everywhere
    if issubclass(kind, type) and not is_definition(value):
        return []
    if kind is dict and ("__builtins__" in value or "__build_class__" in value):  # globals
        return []
    if is_array(value) or is_tensor(value):
        return _memory_of(value)
    return gc.get_referents(value)[:_ITEMS_SAMPLED]


def _memory_of(value: Any) -> list[Any]:
    """Returns the base array or the storage that a value shares with its views."""
    if is_array(value):
        return [value.base] if is_array(value.base) else []
    return [part for _, part in parts_in(value)] if is_tensor(value) else []


def find_referenced_names(
    namespace: Mapping[str, Any], names: Iterable[str], keys: Mapping[int, list[int]]
) -> dict[str, frozenset[str | int]]:
    """Returns for each name the variables whose value or weights it holds, the globals that its code reads, and keys.

    `keys` has those of the shared objects, by id.
    """
    if not (roots := {name: namespace[name] for name in names if type(namespace.get(name)) not in ATOMS}):
        return {}
    owners: dict[int, list[str | int]] = {identity: [*own] for identity, own in keys.items()}
    for name, value in list(namespace.items()):
        if is_users(name) and type(value) not in ATOMS:
            for part in [value, *(value.parameters() if is_model(value) else _memory_of(value))]:
                owners.setdefault(id(part), []).append(name)
    return {name: frozenset(_referenced(value, owners)) for name, value in roots.items()}


def _referenced(root: Any, owners: Mapping[int, list[str | int]]) -> set[str | int]:
    pending, seen, found = [root], {id(root)}, set[str | int]()
    for value in pending:
        found.update(owners.get(id(value), ()))
        if type(value) is CodeType and not is_library(value.co_filename):
            found.update(global_reads(value))
        elif len(seen) < _MOST_OBJECTS:
            new = {id(part): part for part in _held_by(value) if type(part) not in ATOMS and id(part) not in seen}
            seen.update(new)
            pending += new.values()
    return found
