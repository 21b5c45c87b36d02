"""Matches an object on a core with the one in the notebook that it is a copy of.

Within one cell they are matched by number, since a pickler and its unpickler number the objects of a stream alike. A
node is such an object that can change. On kept cores they are matched by a key, which each side makes from the path
that leads to the object. `Originals` holds matched objects in such a way that `del` still frees them.
"""

import enum
import functools
import hashlib
import pathlib
import sys
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tpu_magic.transfer.models import ATOMS, is_machinery, is_model, unwrapped
from tpu_magic.transfer.to_notebook.update_in_place import definition_state, is_frame

# Their identity does not matter, or they are code, which a stream names or lists as a definition.
_NO_NODES = (
    *(str, bytes, tuple, frozenset, int, float, complex, range, slice, memoryview, enum.Enum, pathlib.PurePath),
    *(type, FunctionType, BuiltinFunctionType, MethodType, CodeType, ModuleType),
)
_CONSTANT_MODULES = ("datetime", "decimal", "fractions", "logging", "re", "typing", "uuid", "zoneinfo", "numpy.dtypes")
_CONSTANT_BASES = {
    ("numpy", "generic"),
    ("numpy", "dtype"),
    *(("torch", name) for name in ("device", "dtype", "layout")),
}
Table = dict[int, Any]
# A longer container is data, whose items need no identity of their own.
LONGEST_ENTERED = 2_000
_MOST_OBJECTS = 100_000


def can_change(kind: type) -> bool:
    bases = {(base.__module__, base.__name__) for base in kind.__mro__}
    return not (issubclass(kind, _NO_NODES) or kind.__module__ in _CONSTANT_MODULES or bases & _CONSTANT_BASES)


def nodes_among(numbered: Iterable[tuple[int, Any]]) -> Table:
    is_a_node: dict[type, bool] = {}
    table = {}
    for number, value in numbered:
        if (is_node := is_a_node.get(kind := type(value))) is None:
            is_node = is_a_node[kind] = can_change(kind)
        if is_node:
            table[number] = value
    return table


def nodes_written(pickler: Any) -> Table:
    return nodes_among(pickler.memo.copy().values())


def nodes_read(unpickler: Any) -> Table:
    return nodes_among(unpickler.memo.copy().items())


def with_definitions(table: Table, definitions: Iterable[Any]) -> Table:
    """Returns the table with the notebook's functions and classes added, under the numbers below zero."""
    return {**table, **{-1 - at: definition for at, definition in enumerate(definitions)}}


def is_definition(value: Any) -> bool:
    """Says whether the value is a function or class that a notebook or a cell has defined."""
    return issubclass(type(value), FunctionType | type) and value.__module__ == "__main__"


def parts_in(value: Any) -> list[tuple[Any, Any]]:
    """Returns the value's parts that may be or hold an object that can change, each with the step to it."""
    return [pair for pair in _steps(value) if type(pair[1]) not in ATOMS]


def _steps(value: Any) -> Iterator[tuple[Any, Any]]:
    kind, torch = type(value), sys.modules.get("torch")
    if torch and issubclass(kind, torch.Tensor):
        if kind in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.layout == torch.strided:
            yield "storage", value.untyped_storage()
        return
    if is_definition(value):
        yield from definition_state(value).items()
    if issubclass(kind, type | FunctionType | ModuleType) or is_frame(value) or is_machinery(value):
        return
    if is_definition(kind):
        yield "class", kind
    if issubclass(kind, dict) and dict.__len__(value) <= LONGEST_ENTERED:
        yield from (([key], item) for key, item in list(dict.items(value)) if type(key) in ATOMS)
    elif kind in (list, tuple, deque) and len(value) <= LONGEST_ENTERED:
        yield from enumerate(list(value))
    try:
        attributes = object.__getattribute__(value, "__dict__")  # a proxy must not be asked
    except AttributeError:
        return
    is_layer = is_model(value)  # each has a dozen tables of hooks
    yield from (
        pair
        for pair in list(attributes.items())
        if not (is_layer and pair[0].endswith(("hooks", "_set", "_called", "_kwargs")))
    )


def new_objects(roots: Mapping[Any, Any], known: Container[int], label: str) -> dict[int, Any]:
    """Returns by new keys the definitions and nodes below the roots. It skips the objects whose ids are `known`.

    One that several roots lead to gets a key for each, since the other side may lack some of them.
    """
    found = {}
    changes: Callable[[type], bool] = functools.cache(can_change)
    for name, root in roots.items():
        pending, seen = deque([(f"{label} {name}", root)]), dict[int, Any]()
        while pending and len(seen) < _MOST_OBJECTS:
            path, value = pending.popleft()
            is_root = not seen
            if id(value := unwrapped(value)) in seen or (id(value) in known and not (is_root and type(name) is int)):
                continue
            seen[id(value)] = value
            is_node = changes(type(value)) or is_definition(value)
            if is_node and id(value) not in known:
                digest = hashlib.blake2b(f"{path} {type(value).__name__}".encode(errors="replace"), digest_size=8)
                found[int.from_bytes(digest.digest(), "little")] = value
            if is_node or type(value) is tuple:
                pending.extend((f"{path} {step!r}", part) for step, part in parts_in(value))
    return found


class Originals:
    """Holds objects by key, each only while something else has it too."""

    def __init__(self) -> None:
        self._weak: dict[Any, weakref.ref[Any]] = {}
        # Lists and dicts cannot be referred to weakly. By id, each with its keys; holders before what they hold.
        self._strong: dict[int, tuple[Any, list[Any]]] = {}
        self._ids: dict[Any, int] = {}

    def update(self, objects: Mapping[Any, Any]) -> None:
        for key, value in objects.items():
            self._weak.pop(key, None)
            try:
                self._weak[key] = weakref.ref(value)
            except TypeError:
                self._strong.setdefault(id(value), (value, []))[1].append(key)
                self._ids[key] = id(value)

    def get(self, key: Any) -> Any:
        if key in self._weak:
            value = self._weak[key]()
            # torch may have handed its Python object to the C++ side meanwhile, and must be told that it is back.
            if revive := getattr(type(value), "_fix_weakref", None):
                revive(value)
            return value
        return self._strong[self._ids[key]][0] if key in self._ids else None

    def living(self) -> dict[Any, Any]:
        found = {key: self.get(key) for key in (*self._weak, *self._ids)}
        return {key: value for key, value in found.items() if value is not None}

    def keep_only(self, keys: Container[Any]) -> None:
        kept = {key: value for key, value in self.living().items() if key in keys}
        self._weak, self._strong, self._ids = {}, {}, {}
        self.update(kept)

    def forget(self, value: Any) -> None:
        """Drops an object that is held strongly, such as a list or a dict."""
        for key in self._strong.pop(id(value), (None, ()))[1]:
            self._ids.pop(key, None)

    def held(self) -> set[int]:
        """Returns the ids of the objects that are held strongly."""
        return set(self._strong)

    def let_go(self, holders: Mapping[int, int]) -> None:
        """Drops what nobody else has. `holders` says by id how many tables like this one hold it."""
        count = None
        while count != (count := len(self._strong)):  # one that is dropped may have been the last to hold another
            for identity in list(self._strong):
                # One more is getrefcount's own argument.
                if sys.getrefcount(self._strong[identity][0]) <= holders.get(identity, 1) + 1:
                    for key in self._strong.pop(identity)[1]:
                        if self._ids.get(key) == identity:
                            del self._ids[key]
