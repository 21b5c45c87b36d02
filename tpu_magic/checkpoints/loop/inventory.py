"""Lists everything that a training loop can reach, each part under a path such as `CFG.lr` or `loader.dataset`.

Two lists from one run show what the loop has changed. Two from different runs show whether they train the same.
"""

import argparse
import dataclasses
import enum
import functools
import io
import linecache
import os
import random
import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Literal

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from tpu_magic.checkpoints.loop.digests import SAMPLE, WHOLE, digest
from tpu_magic.checkpoints.loop.stamps import (
    data_text,
    generator_state,
    is_large,
    pickle_digest,
    plain_text,
    state_stamp,
    weights_digest,
)
from tpu_magic.masking import Masker
from tpu_magic.protocol.frames import is_library
from tpu_magic.source.loop_code import Code, function_code
from tpu_magic.source.names import global_reads, global_writes
from tpu_magic.transfer.models import ATOMS, is_machinery, is_model, is_optimizer, is_scheduler, unwrapped
from tpu_magic.transfer.places import LONGEST, MISSING, Place, is_own, is_own_module, item, places_of_a_function
from tpu_magic.transfer.to_notebook.update_in_place import is_frame

# A "value" is saved whole, and an "object" part by part. The last two cannot be saved.
Kind = Literal["value", "object", "stateful", "generator", "iterator", "opaque"]
GENERATORS = (torch.Generator, numpy.random.Generator, numpy.random.RandomState, random.Random)
_MOST_PARTS, _DEEPEST, _ROWS_SAMPLED = 100_000, 10, 2_000
# Their objects keep their settings and data in attributes.
_ENTERED = ("torchvision.", "albumentations.", "timm.data.", "scipy.sparse.", "transformers.data.", "torch.utils.data.")
_LOADER_SETTINGS = ("dataset", "batch_size", "drop_last", "sampler", "collate_fn", "generator")
_NOT_OF_A_CONFIG = ("transformers_version", "architectures", "dtype", "torch_dtype", "use_cache")


@dataclass
class Part:
    """Describes one variable, attribute or item."""

    path: str
    value: Any
    place: Place | None
    parent: "Part | None" = None
    key: Any = None
    kind: Kind = "opaque"
    # The keys of its holder. The part counts as a setting only if the code names its key, or none of these.
    siblings: frozenset[str] = frozenset()
    is_data: bool = False

    def lineage(self) -> Iterator["Part"]:
        part: Part | None = self
        while part:
            yield part
            part = part.parent

    @property
    def root(self) -> "Part":
        return [*self.lineage()][-1]


class Inventory:
    """Lists the parts that these variables lead to.

    `passed` are the ids of the objects that a checkpoint has anyway.
    """

    def __init__(self, variables: Mapping[str, Place], code: Code, passed: set[int]) -> None:
        self.parts: dict[str, Part] = {}
        self.words, self.settings = set(code.words), set(code.settings)
        # The globals that its functions assign.
        self.assigned: set[str] = set()
        self._passed, self._pending = passed, deque[Part]()
        # By name, the methods and the attributes of modules that no code has mentioned yet.
        self._unmentioned: dict[str, list[Part]] = {}
        self._pending += (Part(name, place.get(), place, key=name) for name, place in variables.items())
        self._roots = dict(variables)
        while self._pending and len(self.parts) < _MOST_PARTS:
            if (part := self._pending.popleft()).path not in self.parts:
                self.parts[part.path] = part
                self._enter(part)

    def is_a_setting(self, part: Part) -> bool:
        """Returns whether the training may depend on the part."""
        if part.root.path not in self.settings:
            return False
        return all(one.key in self.words or self.words.isdisjoint(one.siblings) for one in part.lineage())

    def _add(self, parent: Part, key: Any, value: Any, place: Place | None, step: str = "", **facts: Any) -> None:
        path = parent.path + (step or f".{key}")
        self._pending.append(Part(path, value, place, parent, key, is_data=parent.is_data, **facts))

    def _add_attributes(self, part: Part, holder: Any, names: list[str], *, by_words: bool = False) -> None:
        siblings = frozenset(names if by_words else ())
        for name in names:
            place = _attribute(holder, name)
            self._add(part, name, place.get(), place, siblings=siblings)

    def _enter(self, part: Part) -> None:
        value = part.value = _inside(part.value)
        kind, lineage = type(value), [*part.lineage()]
        if value is MISSING or len(lineage) > _DEEPEST:
            return
        if kind not in ATOMS and any(holder.value is value for holder in lineage[1:]):
            return
        if is_model(value):
            self._enter_model(part)
        elif issubclass(kind, DataLoader) or kind.__name__ == "ShardedLoader":
            self._enter_loader(part)
        elif issubclass(kind, FunctionType | MethodType | functools.partial | type | ModuleType | property):
            self._enter_code(part)
        elif _is_stateful(value):
            self._enter_stateful(part)
        elif id(value) not in self._passed:
            self._enter_data(part)

    def _enter_data(self, part: Part) -> None:
        value, kind = part.value, type(part.value)
        if issubclass(kind, GENERATORS):
            part.kind = "generator"
        elif is_frame(value) and value.ndim == 2 and value.columns.is_unique and len(value.columns) <= LONGEST:
            part.kind = "object"
            for name in value.columns:
                place = Place(name, functools.partial(value.get, name), functools.partial(value.__setitem__, name))
                self._add(part, name, value[name], place, f"[{name!r}]")
        elif issubclass(kind, dict) and len(value) <= LONGEST and ATOMS.issuperset(map(type, value)):
            part.kind, siblings = "object", frozenset(key for key in value if type(key) is str)
            for key, held in list(dict.items(value)):
                place = item(value, key)._replace(set=functools.partial(value.__setitem__, key))
                self._add(part, key, held, place, f"[{key!r}]", siblings=siblings if key in siblings else frozenset())
        elif kind in (list, tuple) and len(value) <= LONGEST and not all(map(_is_a_value, value)):
            part.kind = "object"
            for at, held in enumerate(value):
                self._add(part, at, held, None, f"[{at}]")
        elif _is_a_value(value):
            part.kind = "value"
        elif issubclass(kind, Iterator) and not issubclass(kind, io.IOBase | Dataset):
            part.kind = "iterator"
        elif _is_entered(value):
            part.kind = "object"
            part.is_data |= issubclass(kind, Dataset | Sampler) or kind.__module__.startswith(_ENTERED)
            names = [
                name
                for name in _attributes(value)
                if type(name) is str and name not in ("data_source", *_NOT_OF_A_CONFIG)
            ]
            self._add_attributes(part, value, names, by_words=not (part.is_data or _is_a_config(value)))
            self._add_class(part, kind)

    def _enter_loader(self, part: Part) -> None:
        part.kind, part.is_data, loader = "object", True, part.value
        if issubclass(type(loader), DataLoader):
            self._add_attributes(part, loader, [*_LOADER_SETTINGS, *["batch_sampler"] * (loader.batch_size is None)])
        else:
            for name, value in loader.settings.items():
                self._add(part, name, value, None)

    def _enter_stateful(self, part: Part) -> None:
        part.kind, value = "stateful", part.value
        if is_scheduler(value):
            for name in {"lr_lambdas", "_schedulers"} & vars(value).keys():
                self._add(part, name, vars(value)[name], None)
        elif not is_optimizer(value):
            names = [name for name, held in _attributes(value).items() if type(held) in ATOMS and name[0] != "_"]
            self._add_attributes(part, value, names)
        self._add_class(part, type(value))

    def _enter_model(self, part: Part) -> None:
        part.kind, model, seen = "stateful", part.value, set[int]()
        for name, layer in _layers(model, ""):
            own = Part(
                f"{part.path}.{name}" if name else part.path, layer, None, part, name, "object", is_data=part.is_data
            )
            own = self.parts.setdefault(own.path, own) if name else part
            held = {key: value for key, value in vars(layer).items() if key[0] != "_" or key == "_hparams"}
            names = [key for key, value in held.items() if type(value) in ATOMS or id(value) not in seen]
            seen.update(id(value) for value in held.values() if not _is_a_value(value))
            self._add_attributes(own, layer, [key for key in names if key != "forward"])
            for key, weight in layer._parameters.items():
                if weight is not None:
                    place = _attribute(weight, "requires_grad")
                    self._add(own, "requires_grad", weight.requires_grad, place, f".{key}.requires_grad")
            if id(type(layer)) not in seen:
                seen.add(id(type(layer)))
                self._add_class(own, type(layer))

    def _add_class(self, part: Part, kind: type) -> None:
        """Adds the user's classes of a part under their own names, since many objects may share them."""
        for base in filter(is_own, kind.__mro__):
            self._add_root(base.__qualname__, base, None, is_a_setting=part.root.path in self.settings)

    def _add_root(self, path: str, value: Any, place: Place | None, *, is_a_setting: bool) -> None:
        known = self._roots.get(path)
        if known and place and known.get() is not value:  # a local variable has the same name
            path = f"global {path}"
        if is_a_setting:
            self.settings.add(path)
        self._pending.append(Part(path, value, place, key=path.rpartition(".")[2]))

    def _enter_code(self, part: Part) -> None:
        value, kind = part.value, type(part.value)
        if kind is FunctionType:
            self._enter_function(part)
        elif kind is functools.partial:
            for name in ("func", "args", "keywords"):
                self._add(part, name, getattr(value, name), None)
        elif kind is MethodType:
            self._add(part, "__self__", value.__self__, None)
            self._add(part, "__func__", value.__func__, None)
        elif kind is property:
            self._add(part, "fget", value.fget, None)
        elif is_own(value) if issubclass(kind, type) else is_own_module(value):
            self._enter_members(part)

    def _enter_members(self, part: Part) -> None:
        part.kind, holder = "object", part.value
        bases = [base for base in getattr(holder, "__mro__", ()) if not is_own(base)]
        members = {
            name: getattr(held, "__func__", held) if type(held) in (staticmethod, classmethod) else held
            for name, held in vars(holder).items()
        }
        plain = frozenset(name for name, held in members.items() if name[:2] != "__" and not callable(held))
        for name, held in members.items():
            child = Part(f"{part.path}.{name}", held, _attribute(holder, name), part, name)
            is_called_by_torch = any(hasattr(base, name) for base in bases) and not re.search("predict|test|repr", name)
            if bases and name in plain and type(held) is not property and name != "_abc_impl":
                child.siblings = plain
                self._pending.append(child)
            elif name in self.words or (
                bases and type(held) is FunctionType and (is_called_by_torch or name[:2] == "__")
            ):
                self._pending.append(child)
            elif name[:2] != "__":
                self._unmentioned.setdefault(name, []).append(child)
        if bases:
            self._add_class(part, holder)

    def _enter_function(self, part: Part) -> None:
        function = part.value
        if is_library(function.__code__.co_filename):
            if hasattr(function, "__wrapped__"):
                self._add(part, "__wrapped__", function.__wrapped__, None)
            return
        code, is_a_setting = _code_of(function), part.root.path in self.settings
        for place in places_of_a_function(function, with_globals=False):
            if place.name != "__class__":
                self._add(part, place.name, place.get(), place)
        module = "" if function.__module__ == "__main__" else f"{function.__module__}."
        written = global_writes(function.__code__)
        self.assigned.update(module + name for name in written)
        for name in [*(name for name in global_reads(function.__code__) if name in function.__globals__), *written]:
            place = item(function.__globals__, name)
            self._add_root(
                module + name, place.get(), place, is_a_setting=is_a_setting and (not code or name in code.settings)
            )
        words = code.words if code else frozenset(function.__code__.co_names)
        self.words.update(words)
        for word in sorted(self._unmentioned.keys() & words):
            self._pending += self._unmentioned.pop(word)

    def stamp(self, part: Part) -> Any:
        """Returns a value that differs once the loop has changed the part.

        Large data that it is unlikely to change is only sampled.
        """
        value = part.value
        if part.kind == "value":
            version = value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0
            is_sampled = part.is_data or isinstance(value, torch.Tensor)
            return (
                type(value).__name__,
                digest(value, SAMPLE if is_sampled else WHOLE),
                version if is_large(value) else 0,
            )
        if part.kind == "generator":
            return digest(generator_state(value))
        if part.kind == "stateful" and id(value) not in self._passed:
            return state_stamp(value)
        if part.kind == "opaque" and not part.is_data and self.is_a_setting(part):
            return type(value).__name__, pickle_digest(value)
        return type(value).__name__, len(value) if type(value) in (list, tuple) or is_frame(value) else 0

    def text(self, part: Part) -> str:
        """Describes the part in words that are equal in the same training. Returns an empty text if it cannot."""
        value, kind = part.value, type(part.value)
        if kind in ATOMS or isinstance(value, numpy.generic | enum.Enum | os.PathLike | torch.dtype):
            return plain_text(value)
        if part.kind == "value":
            return data_text(value)
        if kind is FunctionType and not is_library(value.__code__.co_filename):
            return Masker()(code.text) if (code := _code_of(value)) else ""
        if issubclass(kind, FunctionType | type) or kind is type(len):
            return str(value.__name__)
        if is_model(value):
            words = f"a {kind.__name__.removeprefix('Lazy')}"
            words += (
                f" of {count} layers" if part.kind == "stateful" and (count := len([*_layers(value, "")]) - 1) else ""
            )
            is_fixed = part.kind == "stateful" and id(value) not in self._passed and value.state_dict()
            return words + (f" with the weights {weights_digest(value):08x}" if is_fixed else "")
        if kind.__module__.startswith("datasets.") and hasattr(kind, "with_format") and hasattr(kind, "__len__"):
            rows = value.with_format(None)[:: len(value) // _ROWS_SAMPLED + 1] if kind.__name__ == "Dataset" else None
            return f"{len(value):,} rows with checksum {digest(rows):08x}"
        if type(name := _attributes(value).get("name_or_path")) is str:
            return f"the tokenizer {name}"
        if issubclass(kind, dict | DataLoader) or kind.__name__ == "ShardedLoader":
            return ""
        if kind in (list, tuple):
            return f"{len(value)} items"
        if is_frame(value):
            return f"a table of {len(value):,} rows"
        return f"a {kind.__name__}" if part.kind in ("object", "stateful") else ""


def _inside(value: Any) -> Any:
    """Returns the value without the wrappers that move it to the device, or show a bar for it."""
    while True:
        value, name = unwrapped(value), type(unwrapped(value)).__name__
        if name in ("MpDeviceLoader", "MpDeviceLoaderWrapper", "OnDevice"):
            value = value._loader
        elif name.startswith("tqdm") and _attributes(value).get("iterable") is not None:
            value = value.iterable
        else:
            return value


def _layers(model: Any, name: str) -> Iterator[tuple[str, Any]]:
    yield name, (model := unwrapped(model))
    for key, child in model.named_children():
        yield from _layers(child, f"{name}.{key}" if name else key)


def _attributes(value: Any) -> dict[str, Any]:
    """Returns the object's `__dict__` without calling its hooks, since a proxy must not be asked."""
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return own if type(own) is dict else {}


def _attribute(holder: Any, name: str) -> Place:
    own = _attributes(holder)
    get = functools.partial(own.get, name) if name in own else lambda: getattr(holder, name, MISSING)
    return Place(name, get, functools.partial(set_attribute, holder, name))


def set_attribute(holder: Any, name: str, value: Any) -> None:
    if name in _attributes(holder):  # a DataLoader and a frozen dataclass refuse `setattr`
        vars(holder)[name] = value
    else:
        setattr(holder, name, value)


def _is_a_value(value: Any) -> bool:
    """Returns whether this is data that is compared and saved as a whole."""
    kind = type(value)
    if kind in (list, tuple) and len(value) <= LONGEST:
        return all(type(held) in ATOMS or not _has_parts(held) for held in value)
    kinds = (torch.Tensor, numpy.ndarray, numpy.generic, list, tuple, dict, set, frozenset, deque, range, enum.Enum)
    return kind in ATOMS or issubclass(kind, (*kinds, torch.dtype, os.PathLike)) or is_frame(value)


def _has_parts(value: Any) -> bool:
    return callable(value) or _is_stateful(value) or isinstance(value, (DataLoader, Dataset, *GENERATORS))


def _is_stateful(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and not issubclass(kind, Dataset)


def _is_a_config(value: Any) -> bool:
    return type(value).__module__.startswith("transformers.") and type(value).__name__.endswith("Config")


def _is_entered(value: Any) -> bool:
    kind = type(value)
    if is_machinery(value) or kind.__module__.startswith("datasets."):
        return False
    is_known = issubclass(kind, SimpleNamespace | argparse.Namespace | Dataset | Sampler) or _is_a_config(value)
    return is_known or is_own(kind) or kind.__module__.startswith(_ENTERED) or dataclasses.is_dataclass(kind)


def _code_of(function: Any) -> Code | None:
    code = function.__code__
    return function_code("".join(linecache.getlines(code.co_filename)), code.co_firstlineno)
