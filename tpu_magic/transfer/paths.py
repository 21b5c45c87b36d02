"""Gives an object and its copy on the other side the same key, by the way that leads to each."""

import functools
import hashlib
import sys
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from tpu_magic.transfer.models import ATOMS, is_machinery, is_model, unwrapped
from tpu_magic.transfer.nodes import can_change
from tpu_magic.transfer.patches import definition_state, is_frame

# A longer container is data, whose items need no identity of their own.
LONGEST_ENTERED = 2_000
_MOST_OBJECTS = 100_000


def is_definition(value: Any) -> bool:
    """A function or class that a notebook or a cell has defined."""
    return issubclass(type(value), FunctionType | type) and value.__module__ == "__main__"


def parts_in(value: Any) -> list[tuple[Any, Any]]:
    """What it holds that may be or hold an object that can change, each with the step to it."""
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
    """The definitions and changeable objects below the roots whose ids are not `known`, without entering those.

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
