"""A table of the user's objects that holds them so that `del` still frees them."""

import sys
import weakref
from collections.abc import Container, Mapping
from typing import Any


class Originals:
    """Objects by key, each held only while something else has it too."""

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
        """One that it holds strongly."""
        for key in self._strong.pop(id(value), (None, ()))[1]:
            self._ids.pop(key, None)

    def held(self) -> set[int]:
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
