"""Carries what the notebook has set in the user's own modules, as in `config.LR = 2`. The cores import those anew."""

import ast
import contextlib
import functools
import pickle
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import cloudpickle
import wrapt

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.source.writes import value_of, writes_in
from tpu_magic.transfer.cpu_pickling import is_code
from tpu_magic.transfer.places import is_own, is_own_module

# By module, the class in it or "", and the attribute: its pickled value.
ModuleSettings = dict[tuple[str, str, str], bytes]
# On a core: the settings that earlier cells have applied.
_applied: ModuleSettings = {}


@functools.lru_cache(maxsize=4096)
def _attributes_written(cell: str) -> list[tuple[ast.expr, str | None]]:
    """Returns each holder on the way to a write in the cell, with its attribute, or None if that is computed."""
    try:
        tree = ast.parse(cell)
    except (SyntaxError, ValueError, RecursionError):
        return []
    found: list[tuple[ast.expr, str | None]] = []
    for write in writes_in(tree):
        found += [(write.holder, write.step)] * (write.how == "attribute")
        node = write.holder
        while isinstance(node, ast.Attribute | ast.Subscript):
            found += [(node.value, node.attr)] if isinstance(node, ast.Attribute) else []
            node = node.value
    calls = (
        node for node in ast.walk(tree) if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "setattr"
    )
    return found + [(call.args[0], None) for call in calls if call.args]


def _home(holder: Any) -> tuple[str, str] | None:
    if type(holder) is ModuleType and is_own_module(holder) and holder.__name__ != "__main__":
        return holder.__name__, ""
    if isinstance(holder, type) and holder.__module__ != "__main__" and is_own(holder):
        return holder.__module__, holder.__qualname__
    return None


def _settings(history: list[str], variables: Mapping[str, Any]) -> Iterator[tuple[tuple[str, str, str], Any]]:
    for node, attribute in (pair for cell in history for pair in _attributes_written(cell)):
        with contextlib.suppress(LookupError):
            if home := _home(holder := value_of(node, variables)):
                for name, value in list(vars(holder).items()):
                    is_data = not (name.startswith("_") or is_code(value) or hasattr(type(value), "__get__"))
                    if name == attribute or (attribute is None and is_data):
                        yield (*home, name), value


def capture_module_settings(history: list[str], variables: Mapping[str, Any]) -> ModuleSettings:
    found = {}
    for place, value in dict(_settings(history, variables)).items():
        try:
            found[place] = cloudpickle.dumps(value)
        except Exception as error:  # whatever the objects' own methods raise
            if not hasattr(type(value), "__enter__"):  # a file, a lock or a connection is each process's own
                name = ".".join(filter(None, place))
                message = f"The notebook has changed `{name}`, which cannot be sent to the cores: {error}."
                raise RunError(finding("cannot-send", message, fix="set it inside the `%%tpu_train` cell.")) from None
    return found


def apply_module_settings(settings: ModuleSettings) -> None:
    """Applies the settings at once, or as each module is imported. Kept cores apply only those that have changed."""

    def apply(owner: str, name: str, pickled: bytes, module: Any) -> None:
        with contextlib.suppress(AttributeError):  # the file has been edited since, and lacks the class
            setattr(
                functools.reduce(getattr, owner.split("."), module) if owner else module, name, pickle.loads(pickled)
            )

    for (module, owner, name), pickled in settings.items():
        if _applied.get((module, owner, name)) != pickled:
            wrapt.register_post_import_hook(functools.partial(apply, owner, name, pickled), module)
    _applied.update(settings)
