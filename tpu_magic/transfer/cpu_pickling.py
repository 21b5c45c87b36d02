"""Pickles values with their tensors moved to the CPU, and says what counts as data or code.

Saved variables name `_same` in this module, so it must keep its name.
"""

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from tpu_magic.transfer.models import is_model, unwrapped
from tpu_magic.transfer.pickle_file import PickleTarget
from tpu_magic.transfer.pickling import Pickler, Unpickler, supplied

_ATOMS = (
    *(type(None), int, float, complex, str, bytes, bytearray, range, enum.Enum, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction),
)
_DEVICES = ("xla", "tpu")
_LIBRARY_DATA = {
    "torch": ("Tensor", "dtype", "device"),
    "numpy": ("ndarray", "generic"),
    "pandas": ("DataFrame", "Series", "Index"),
    "polars": ("DataFrame", "Series"),
}
# Objects that the reader has too.
Known = Sequence[Any]


def is_data(value: Any) -> bool:
    """Says whether the value is a model, a tensor, an array, a data frame, or plain data made of those."""
    atoms = _ATOMS + tuple(
        getattr(sys.modules[module], name)
        for module, names in _LIBRARY_DATA.items()
        if module in sys.modules
        for name in names
    )
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, atoms) or id(item) in seen or is_model(item):
            continue
        seen.add(id(item))
        if isinstance(item, dict):
            pending += [*item, *item.values()]
        elif isinstance(item, list | tuple | set | frozenset | deque):
            pending += item
        elif isinstance(item, SimpleNamespace | argparse.Namespace):
            pending += vars(item).values()
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            pending += [getattr(item, part.name, None) for part in dataclasses.fields(item)]
            pending += getattr(item, "__dict__", {}).values()  # TrainingArguments keeps its runtime there
        else:
            return False
    return True


def is_code(value: Any) -> bool:
    return isinstance(value, ModuleType | FunctionType | BuiltinFunctionType | type)


def _same(value: Any) -> Any:
    return value


class CpuPickler(Pickler):
    """Moves tensors to the CPU, and refers to what is in `known` by its position."""

    def __init__(
        self, target: PickleTarget, namespace: Mapping[str, Any], known: Known, *, share_globals: bool = False
    ) -> None:
        # A class of the cell keeps the globals that it was trained with, and disturbs none of the notebook's.
        super().__init__(target, namespace, share_globals=share_globals)
        self._places = {id(item): at for at, item in enumerate(known)}

    def wants_global(self, name: str) -> bool:
        return is_code(value := self.namespace[name]) or is_data(value)

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._places:
            return supplied, (self._places[id(value)],)
        if (torch := sys.modules.get("torch")) is None:
            return super().reducer_override(value)
        if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
            if value.device.type in _DEVICES:
                self.target.check(value.numel() * value.element_size())
                return _same, (value.detach().cpu(),)
            if not value.is_leaf:
                return _same, (value.detach(),)
        if isinstance(value, torch.device) and value.type in (*_DEVICES, "cuda"):
            return torch.device, ("cpu",)
        if is_model(value) and unwrapped(value) is not value:
            return _same, (unwrapped(value),)
        return super().reducer_override(value)


class Message(NamedTuple):
    """Carries one value from a core to another core, or to the notebook.

    The notebook's classes go by name, so that an instance arrives as one of the reader's own class.
    """

    classes: list[str]
    stream: bytes
    buffers: list[bytearray]

    @classmethod
    def of(cls, value: Any, namespace: Mapping[str, Any]) -> "Message":
        classes = {name: kind for name, kind in list(namespace.items()) if isinstance(kind, type)}
        CpuPickler(packed := PickleTarget(), namespace, list(classes.values())).dump(value)
        return cls(list(classes), b"".join(packed.stream), list(map(bytearray, packed.buffers)))

    def open(self, namespace: Mapping[str, Any]) -> Any:
        return Unpickler(self.stream, self.buffers, lambda at: namespace[self.classes[at]], shared=False).load()
