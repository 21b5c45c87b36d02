"""Turns what a loop has changed into tensors and plain data, and puts it back."""

import copy
import dataclasses
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy
import torch

from tpu_magic.checkpoints import state
from tpu_magic.checkpoints.loop.inventory import GENERATORS, generator_state
from tpu_magic.transfer.models import ATOMS, is_model, unwrapped
from tpu_magic.transfer.to_notebook.update_in_place import container_recipe, fill, is_frame

_CONTAINERS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, dict, OrderedDict, Counter)
}
_FACTORIES = {kind.__name__: kind for kind in (list, dict, int, float, set)}


def encoded(value: Any, keep: Callable[[Any], Any], models: Sequence[Any]) -> Any:
    """Returns a single value as it is, and anything else as a tuple that begins with its kind. Raises TypeError.

    A copy of one of `models` is stored as its weights.
    """
    kind = type(value)

    def each(items: Any) -> list[Any]:
        return [encoded(held, keep, models) for held in items]

    if kind in ATOMS:
        return value
    if isinstance(value, torch.Tensor):
        return "tensor", keep(value), not value.is_cpu, value.requires_grad and value.is_leaf
    if isinstance(value, numpy.ndarray | numpy.generic):
        is_numbers = value.dtype.kind in "biufc" and value.ndim
        data = keep(torch.from_numpy(numpy.array(value))) if is_numbers else encoded(value.tolist(), keep, models)
        return "array", data, value.dtype.str, isinstance(value, numpy.generic)
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict", each(value.items()), value.default_factory.__name__
    if kind in _CONTAINERS.values():
        return kind.__name__, each(value.items() if isinstance(value, dict) else value)
    if kind is deque:
        return "deque", each(value), value.maxlen
    if isinstance(value, PurePath):
        return "path", str(value)
    if isinstance(value, GENERATORS):
        return "generator", encoded(generator_state(value), keep, models)
    if is_frame(value):
        columns = {name: column.to_numpy() for name, column in value.items()} if value.ndim > 1 else value.to_numpy()
        return "frame", *each([columns, value.index.to_numpy()])
    if is_model(value) and type(unwrapped(value)) in map(type, models):
        at, weights = [*map(type, models)].index(type(unwrapped(value))), state.live_state(value)
        return (
            "model",
            at,
            state.storable(weights, "a model", keep),
            all(w.is_cpu for w in value.parameters()),
            value.training,
        )
    if _is_a_record(kind):
        return "record", kind.__name__, encoded(list(value) if isinstance(value, tuple) else vars(value), keep, models)
    raise TypeError(f"it is or holds a {kind.__name__}")


def _is_a_record(kind: Any) -> bool:
    """Returns whether this is a notebook's dataclass or named tuple, which can be filled without running its code."""
    is_findable = isinstance(kind, type) and getattr(sys.modules["__main__"], kind.__name__, None) is kind
    return is_findable and (hasattr(kind, "_fields") or (bool(kind.__dictoffset__) and dataclasses.is_dataclass(kind)))


def decoded(stored: Any, device: Callable[[], Any], models: Sequence[Any]) -> Any:
    if type(stored) is not tuple:
        return stored

    def one(part: Any) -> Any:
        return decoded(part, device, models)

    match stored:
        case "tensor", tensor, is_on_device, requires_grad:
            return (tensor.to(device()) if is_on_device else tensor.clone()).requires_grad_(requires_grad)
        case "array", data, dtype, is_scalar:
            array = numpy.array(data.numpy() if isinstance(data, torch.Tensor) else one(data), dtype)
            return array[()] if is_scalar else array
        case "defaultdict", items, factory:
            return defaultdict(_FACTORIES[factory], map(one, items))
        case "deque", items, longest:
            return deque(map(one, items), longest)
        case "path", text:
            return Path(text)
        case "generator", own:
            return one(own)
        case "frame", columns, index:
            import pandas

            data = one(columns)
            return (pandas.DataFrame if isinstance(data, dict) else pandas.Series)(data, one(index))
        case "model", at, weights, is_on_the_host, is_training:
            model = copy.deepcopy(models[at])
            state.restore(model, state.revived(weights))
            return (model.cpu() if is_on_the_host else model).train(is_training)
        case "record", name, parts:
            return _record(getattr(sys.modules["__main__"], name, None), one(parts))
    name, items = stored
    kind = _CONTAINERS[name]
    return kind(dict(map(one, items)) if issubclass(kind, dict) else map(one, items))


def _record(kind: Any, parts: Any) -> Any:
    if not _is_a_record(kind):
        raise TypeError("its class is no longer defined")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    vars(record := object.__new__(kind)).update(parts)
    return record


def put_into(own: Any, value: Any) -> bool:
    """Copies `value` into `own`, so that all who hold `own` see it. Returns False if the two are not alike enough."""
    if isinstance(own, numpy.random.Generator):
        own.bit_generator.state = value
    elif isinstance(own, GENERATORS):
        own.setstate(value) if isinstance(own, random.Random) else own.set_state(value)
    elif isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor) and _layout(own) == _layout(value):
        with torch.no_grad():
            own.copy_(value)
    elif isinstance(own, numpy.ndarray) and isinstance(value, numpy.ndarray) and _layout(own) == _layout(value):
        own[...] = value
    elif type(own) is type(value) and (recipe := container_recipe(value)):
        fill("items", own, recipe.state)
    else:
        return False
    return True


def _layout(array: Any) -> tuple[Any, ...]:
    return tuple(array.shape), array.dtype, getattr(array, "is_cpu", True)
