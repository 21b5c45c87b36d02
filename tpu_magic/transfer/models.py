"""Carries a model's trained state into the very object that was sent, so that its aliases stay valid."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# By class name: the attribute under which a wrapper keeps the user's model.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "_FabricModule": "_original_module",
    "MpModelWrapper": "_model",
}
_SCALARS = (type(None), bool, int, float, str)


def is_model(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.nn.Module)


def unwrapped(value: Any) -> Any:
    while type(value).__name__ in _WRAPPERS:
        value = getattr(value, _WRAPPERS[type(value).__name__])
    return value


def find_models(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The models among the values or directly inside their lists, tuples and dicts, each once."""
    direct = list(values.items())
    nested = [
        (f"{name}[{key!r}]", item)
        for name, value in direct
        if type(value) in (list, tuple, dict) and len(value) <= 1000
        for key, item in (value.items() if isinstance(value, dict) else enumerate(value))
    ]
    found: dict[int, tuple[str, Any]] = {}
    for label, value in direct + nested:
        if is_model(model := unwrapped(value)):
            found.setdefault(id(model), (label, model))
    return list(found.values())


def tensors_of(model: Any) -> dict[str, Any]:
    """Tied weights appear once, so the keys change if a tie is broken."""
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def parts_of(model: Any) -> list[Any]:
    """In the same order for two models of one `structure`."""
    return [*model.modules(), *model.parameters()]


def structure(model: Any) -> tuple[Any, ...]:
    modules = [(name, type(module).__name__) for name, module in model.named_modules()]
    # A lazy layer has no shape until its first use.
    lazy = sys.modules["torch"].nn.parameter.is_lazy
    return modules, [(name, None if lazy(t) else tuple(t.shape)) for name, t in tensors_of(model).items()]


def _is_simple(value: Any, depth: int = 0) -> bool:
    if type(value) in (list, tuple, dict) and depth < 4:
        items = itertools.chain(value, value.values()) if isinstance(value, dict) else value
        return all(_is_simple(item, depth + 1) for item in items)
    return type(value) in _SCALARS


@dataclass
class ModelState:
    tensors: dict[str, Any]
    frozen: set[str]
    # By submodule: `training`, and whatever else is public and simple, such as a list of losses.
    attributes: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, model: Any) -> ModelState:
        tensors = tensors_of(model)
        attributes = {
            name: {key: v for key, v in vars(module).items() if not key.startswith("_") and _is_simple(v)}
            for name, module in model.named_modules()
        }
        frozen = {name for name, tensor in tensors.items() if not tensor.requires_grad}
        return cls(tensors, frozen, attributes)

    def apply(self, model: Any) -> None:
        for name, tensor in tensors_of(model).items():
            tensor.grad = None
            tensor.data = self.tensors[name].data
            if tensor.is_leaf:
                tensor.requires_grad_(name not in self.frozen)
        for name, module in model.named_modules():
            vars(module).update(self.attributes[name])
