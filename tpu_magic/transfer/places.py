"""Lists the places in which the user's objects keep their settings: attributes, items, defaults and closures."""

import functools
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from tpu_magic.protocol.frames import is_library
from tpu_magic.source.names import global_reads
from tpu_magic.transfer.models import ATOMS, is_machinery

# A longer container holds data, and no settings.
LONGEST = 500
MISSING = object()


class Place(NamedTuple):
    """Reads and sets one attribute, item, default or closure cell. `get` returns MISSING once it is empty."""

    name: str
    get: Callable[[], Any]
    set: Callable[[Any], None]


def is_own(kind: type) -> bool:
    """Says whether the class comes from the notebook or from one of the user's files."""
    module = sys.modules.get(str(kind.__module__))
    return kind.__module__ == "__main__" or not is_library(getattr(module, "__file__", None) or "<frozen ")


def is_own_module(module: Any) -> bool:
    return not is_library(vars(module).get("__file__") or "<frozen ")


def item(holder: Any, key: Any) -> Place:
    """Returns the place of a dict's item. It bypasses the holder's own methods, which may do anything."""
    name = key if type(key) is str else ""
    return Place(
        name, functools.partial(dict.get, holder, key, MISSING), functools.partial(dict.__setitem__, holder, key)
    )


def places_in(
    roots: list[Any], enters: Callable[[Any], bool], most: int, *, with_globals: bool = False
) -> Iterator[tuple[Place, Any]]:
    """Yields each place with its value, nearest first. `enters` says whether to look into a library's object."""
    pending, seen = deque(roots), dict[int, Any]()
    while pending and most > 0:
        value = pending.popleft()
        if type(value) in ATOMS or id(value) in seen or is_machinery(value):
            continue
        seen[id(value)] = value
        pending += _held_by(value)
        for place in _places_of(value, enters, with_globals):
            most -= 1
            pending.append(held := place.get())
            yield place, held


def _held_by(value: Any) -> list[Any]:
    """Returns what the value leads to other than through a place."""
    kind = type(value)
    if kind in (list, tuple):
        return list(value) if len(value) <= LONGEST else []
    if kind is functools.partial:
        return [value.func, value.args, value.keywords]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    return list(filter(is_own, (value if issubclass(kind, type) else kind).__mro__))


def _places_of(value: Any, enters: Callable[[Any], bool], with_globals: bool) -> Iterator[Place]:
    kind = type(value)
    if kind is FunctionType:
        yield from places_of_a_function(value, with_globals)
    elif issubclass(kind, type):
        for name in list(vars(value)) if is_own(value) else ():
            get = functools.partial(vars(value).get, name, MISSING)
            yield Place(name, get, functools.partial(type.__setattr__, value, name))
    elif not issubclass(kind, ModuleType):
        if issubclass(kind, dict) and dict.__len__(value) <= LONGEST:
            yield from (item(value, key) for key in list(dict.keys(value)))
        if kind.__dictoffset__ and (is_own(kind) or enters(value)):
            attributes = object.__getattribute__(value, "__dict__")  # a proxy must not be asked
            yield from (item(attributes, name) for name in list(attributes))


def places_of_a_function(function: Any, with_globals: bool) -> Iterator[Place]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield Place(name, functools.partial(_contents, cell), functools.partial(setattr, cell, "cell_contents"))
    if function.__module__ != "__main__" and is_library(code.co_filename):
        return  # the closure of a library's decorator leads to the user's function
    names = code.co_varnames[: code.co_argcount]
    for at in range(-min(len(function.__defaults__ or ()), len(names)), 0):
        yield Place(names[at], functools.partial(_default, function, at), functools.partial(_set_default, function, at))
    yield from (item(function.__kwdefaults__, name) for name in function.__kwdefaults__ or ())
    if with_globals:
        yield from (item(function.__globals__, name) for name in global_reads(code) if name in function.__globals__)


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _default(function: Any, at: int) -> Any:
    return function.__defaults__[at]


def _set_default(function: Any, at: int, value: Any) -> None:
    defaults = list(function.__defaults__)
    defaults[at] = value
    function.__defaults__ = tuple(defaults)
