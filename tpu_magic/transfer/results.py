"""What a run made, on its way back to the notebook."""

from __future__ import annotations

import argparse
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import pathlib
import sys
from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from tpu_magic.transfer.inputs import Shipment
from tpu_magic.transfer.models import ModelState, is_model, parts_of, structure, unwrapped
from tpu_magic.transfer.parcel import Packed, Parcel, TooLarge, write_parcel
from tpu_magic.transfer.pickling import Pickler, Unpickler, supplied
from tpu_magic.units import size
from tpu_magic.wire.job import ResultRules

_ATOMS = (
    *(type(None), int, float, complex, str, bytes, bytearray, range, enum.Enum, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction),
)
_LIBRARY_DATA = {
    "torch": ("Tensor", "dtype"),
    "numpy": ("ndarray", "generic"),
    "pandas": ("DataFrame", "Series", "Index"),
    "polars": ("DataFrame", "Series"),
}
# A config, a tokenizer or a transform that a class of the cell uses is smaller than this; a Trainer is not.
_LARGEST_HELPER = 64 * 2**20
# Objects that the reader has too, by the result that brought them. The definitions that were sent are under "".
Known = Mapping[str, Sequence[Any]]


@dataclass
class Report:
    """What came back, and for each name that did not, why."""

    returned: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)


@dataclass
class _Manifest:
    report: Report = field(default_factory=Report)
    # Entries that are the state of a model that was sent, by its position in the shipment.
    states: dict[str, int] = field(default_factory=dict)
    # Names for an object that travels under another name.
    aliases: dict[str, str] = field(default_factory=dict)
    # Whether the classes that the cell defined get their names in the notebook.
    bind_classes: bool = False


def is_data(value: Any) -> bool:
    """Whether it is a model, a tensor, an array, a data frame, or plain data made of those."""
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


def _is_code(value: Any) -> bool:
    return isinstance(value, ModuleType | FunctionType | BuiltinFunctionType | type)


def _same(value: Any) -> Any:
    return value


class CpuPickler(Pickler):
    """Moves tensors to the CPU, and refers to what is in `known` by its position."""

    def __init__(
        self, target: Packed, namespace: Mapping[str, Any], known: Known, *, share_globals: bool = False
    ) -> None:
        # A class of the cell keeps the globals that it was trained with, and disturbs none of the notebook's.
        super().__init__(target, namespace, share_globals=share_globals)
        self._known = known
        self._places = {id(item): (owner, at) for owner, items in known.items() for at, item in enumerate(items)}
        self._travels: dict[str, bool] = {}
        # The layers and parameters that went by value.
        self.parts: list[Any] = []

    def wants_global(self, name: str) -> bool:
        value = self.namespace[name]
        if name not in self._travels:
            self._travels[name] = _is_code(value) or is_data(value) or self._survives_pickling(value)
        return self._travels[name]

    def _survives_pickling(self, value: Any) -> bool:
        trial = Packed(min(_LARGEST_HELPER, self.target.budget - self.target.cost))
        try:
            _WithoutGlobals(trial, self.namespace, self._known).dump(value)
            copies = map(bytearray, trial.buffers)
            Unpickler(b"".join(trial.stream), copies, functools.partial(_look_up, self._known)).load()
        except Exception:
            return False
        return True

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._places:
            return supplied, (self._places[id(value)],)
        if (torch := sys.modules.get("torch")) is None:
            return super().reducer_override(value)
        if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
            if value.device.type == "xla":
                self.target.check(value.numel() * value.element_size())
                return _same, (value.detach().cpu(),)
            if not value.is_leaf:
                return _same, (value.detach(),)
        if isinstance(value, torch.device) and value.type == "xla":
            return torch.device, ("cpu",)
        if is_model(value) and unwrapped(value) is not value:
            return _same, (unwrapped(value),)
        if is_model(value) or isinstance(value, torch.nn.Parameter):
            self.parts.append(value)
        return super().reducer_override(value)


class _WithoutGlobals(CpuPickler):
    def wants_global(self, name: str) -> bool:
        return False


def _look_up(known: Known, place: tuple[str, int]) -> Any:
    owner, position = place
    if owner not in known:
        raise LookupError(f"it shares a part with `{owner}`, which did not come back")
    return known[owner][position]


class ResultPacker:
    """Made before the cell runs, to know the models as they arrived."""

    def __init__(self, namespace: Mapping[str, Any], received: Shipment, rules: ResultRules) -> None:
        self._namespace, self._received, self._rules = namespace, received, rules
        self._before = dict(namespace)
        self._structures = [structure(model) for _, model in received.models]
        self._manifest = _Manifest(bind_classes=rules.names is None)

    def pack(self, fd: int) -> None:
        """Each name has a pickle of its own, so one that fails, here or in the kernel, costs no other."""
        manifest, entries = self._manifest, dict[str, Packed]()
        travelling: dict[int, str] = {}
        unchanged = {
            id(model): index
            for index, (_, model) in enumerate(self._received.models)
            if structure(model) == self._structures[index]
        }
        known = {"": self._received.definitions}
        budget = self._rules.limit
        # Models first: they matter most if the limit is reached, and later results may be made of their layers.
        for name, value in sorted(
            self._chosen(), key=lambda item: (id(item[1]) not in unchanged, not is_model(item[1]))
        ):
            if id(value) in travelling:
                manifest.aliases[name] = travelling[id(value)]
                continue
            in_place = id(value) in unchanged
            if not in_place and not name.isidentifier():
                manifest.report.left[name] = "its layers changed; give it a name of its own"
                continue
            target = Packed(budget)
            try:
                pickler = CpuPickler(target, self._namespace, known)
                pickler.dump(ModelState.of(value) if in_place else value)
                shared = [] if in_place else [*pickler.parts, *pickler.definitions]
                pickler.dump((pickler.named_definitions(), shared))
            except TooLarge:
                manifest.report.left[name] = f"over the limit of {size(self._rules.limit)}; save it to a file"
                continue
            except Exception as error:
                manifest.report.left[name] = f"cannot be pickled: {error}"
                continue
            entries[name], travelling[id(value)] = target, name
            budget -= target.cost
            known[name] = parts_of(value) if in_place else shared
            if in_place:
                manifest.states[name] = unchanged[id(value)]
        write_parcel(fd, entries, manifest)

    def _chosen(self) -> Iterator[tuple[str, Any]]:
        left, given = self._manifest.report.left, dict(self._received.models)
        if self._rules.names is not None:
            for name in self._rules.names:
                if name in self._namespace:
                    yield name, unwrapped(self._namespace[name]) if name in given else self._namespace[name]
                else:
                    left[name] = "the cell did not define it"
            return
        for name, model in given.items():
            now = self._namespace.get(name)
            yield name, unwrapped(now) if is_model(now) else model
        for name, value in list(self._namespace.items()):
            unchanged = name in self._before and self._before[name] is value
            if unchanged or name in given or name.startswith("__") or name == "_" or _is_code(value):
                continue
            if name in self._rules.inputs and name in self._received.values and not is_model(value):
                left[name] = "an input; name it in --out to change it"
            elif is_data(value):
                yield name, unwrapped(value)
            else:
                left[name] = type(value).__name__


def apply_results(fd: int, namespace: MutableMapping[str, Any], sent: Shipment) -> Report:
    """Loads everything first, and only then changes the notebook."""
    parcel = Parcel(fd)
    manifest: _Manifest = parcel.note or _Manifest()
    report, values, classes = manifest.report, {}, {}
    known = {"": sent.definitions}
    for name in parcel.names():
        try:
            supply = functools.partial(_look_up, known)
            unpickler = Unpickler(parcel.stream(name), parcel.copies(name), supply, shared=False)
            value, (named, shared) = unpickler.load(), unpickler.load()
        except Exception as error:
            report.left[name] = f"cannot be rebuilt in the notebook: {type(error).__name__}: {error}"
            continue
        values[name] = value
        known[name] = parts_of(sent.models[manifest.states[name]][1]) if name in manifest.states else shared
        classes.update({key: kind for key, kind in named.items() if isinstance(kind, type)})
    parcel.close()
    for name, index in manifest.states.items():
        if name in values:
            state, values[name] = values[name], sent.models[index][1]
            state.apply(values[name])
    for alias, name in manifest.aliases.items():
        if name in values:
            values[alias] = values[name]
        else:
            report.left[alias] = report.left[name]
    for name, value in values.items():
        # A wrapper that the notebook has around its model stays.
        if name.isidentifier() and (name not in namespace or unwrapped(namespace[name]) is not value):
            namespace[name] = value
    if manifest.bind_classes:
        namespace.update(classes)
    report.returned = list(values)
    return report
