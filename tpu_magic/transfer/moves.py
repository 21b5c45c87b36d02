"""Follows parameters through `model.to(device)`, which makes new ones."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from tpu_magic.patching import Feature, wrap

# By the id of a parameter that a move has replaced: a reference that drops the entry with it, and the new one.
_successors: dict[int, tuple[Any, Any]] = {}


def successor_of(value: Any) -> Any:
    while id(value) in _successors:
        value = _successors[id(value)][1]
    return value


def follow_moves() -> None:
    for name in ("to", "to_empty", "cpu"):
        wrap(f"torch:nn.Module.{name}", _keeping_ties, Feature.TRAINING)


def _keeping_ties(move: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Between the CPU and a TPU, torch gives each layer a parameter of its own, so tied weights would drift apart."""
    places = [(layer._parameters, *item) for layer in model.modules() for item in layer._parameters.items()]
    result = move(model, *args, **kwargs)
    first: dict[int, Any] = {}
    for parameters, name, old in places:
        if old is not None and parameters[name] is not old:
            parameters[name] = new = first.setdefault(id(old), parameters[name])
            if not old.is_meta:
                forget = functools.partial(_successors.pop, id(old))
                _successors[id(old)] = (weakref.ref(old, forget), new)
    return result
