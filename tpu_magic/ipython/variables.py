"""Carries the notebook's variables across a kernel restart."""

import importlib.util
import itertools
import os
import re
import sys
from collections.abc import Container, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tpu_magic.machine.files import replacing
from tpu_magic.machine.platform import make_home_folder
from tpu_magic.masking import as_text
from tpu_magic.transfer.parcel import Packed, Parcel, write_parcel
from tpu_magic.transfer.pickling import Unpickler
from tpu_magic.transfer.results import CpuPickler
from tpu_magic.transfer.secret_filter import SecretFilter

FORMAT = 2
_TOGETHER = "all of them"
_HISTORY = re.compile(r"__\w+__|_{1,3}|_i{1,3}|_i?\d+|_exit_code")


@dataclass
class Carried:
    """What came back, and for each name that did not, why."""

    returned: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    # The variables that came back with asterisks in place of a secret.
    masked: list[str] = field(default_factory=list)


class _Saver(CpuPickler):
    """Pickles a variable for the kernel that follows a restart."""

    def __init__(self, target: Packed, namespace: MutableMapping[str, Any]) -> None:
        super().__init__(target, namespace, (), share_globals=True)

    def wants_global(self, name: str) -> bool:
        return False  # each is saved under its own name


class _Restorer(Unpickler):
    """cloudpickle saves with a function the submodules whose names it mentions, and ours have moved."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if not (module.startswith("cloudpickle") and name == "subimport"):
            return found
        return lambda wanted: found("tpu_magic" if _has_moved(wanted) else wanted)


def _has_moved(module: str) -> bool:
    try:
        return module.startswith("tpu_magic.") and not importlib.util.find_spec(module)
    except ModuleNotFoundError:
        return True


def save_variables(
    path: Path, namespace: MutableMapping[str, Any], hidden: Container[str], secrets: SecretFilter
) -> Carried:
    """Together, so that an optimizer keeps its model; and apart, in case one then fails to load."""
    carried, entries = Carried(), {}
    for name, value in list(namespace.items()):
        if type(name) is not str or name in hidden or _HISTORY.fullmatch(name):
            continue
        if type(value) in (str, bytes) and secrets.is_in(as_text(value)):
            carried.left[name] = "a secret is never written to disk"
            continue
        try:
            _Saver(target := Packed(), namespace).dump(value)
            entries[name] = target
        except Exception as error:  # whatever the objects' own methods raise
            carried.left[name] = f"{type(error).__name__}: {error}"[:100]
    carried.returned = list(entries)
    _Saver(together := Packed(), namespace).dump({name: namespace[name] for name in entries})
    carried.masked = [name for name, packed in entries.items() if _mask(packed, secrets)]
    _mask(together, secrets)
    make_home_folder(path.parent)
    with replacing(path) as file:
        note = {"format": FORMAT, "python": sys.version_info[:2], "left": carried.left, "masked": carried.masked}
        write_parcel(file.fileno(), {**entries, _TOGETHER: together}, note)
    return carried


def _mask(packed: Packed, secrets: SecretFilter) -> bool:
    """Returns whether it held one."""
    parts = [secrets.take_out(part) for part in (b"".join(packed.stream), *packed.buffers)]
    packed.stream, packed.buffers = [parts[0][0]], [memoryview(data) for data, _ in parts[1:]]
    return any(taken for _, taken in parts)


def restore_variables(path: Path, namespace: MutableMapping[str, Any]) -> Carried:
    """A name that the new kernel has set already is left alone. Raises OSError or ValueError, keeping the file."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise ValueError("it belongs to another user, and loading it would run their code")
        try:
            parcel = Parcel(file.fileno())
        except Exception as error:  # unpickling damaged bytes raises anything
            raise ValueError("it is damaged") from error
    if not parcel.note or parcel.note["format"] > FORMAT or parcel.note["python"] != sys.version_info[:2]:
        raise ValueError("it was written by another Python, or by a newer tpu_magic")

    def load(name: str) -> Any:
        return _Restorer(parcel.stream(name), parcel.copies(name), lambda _: namespace, shared=False).load()

    carried, values, complete = Carried(left=parcel.note["left"]), {}, True
    try:
        values = load(_TOGETHER)
    except Exception:  # whatever the objects' own methods raise
        for name in parcel.names()[:-1]:
            try:
                values[name] = load(name)
            except Exception as error:  # whatever the objects' own methods raise
                carried.left[name], complete = f"{type(error).__name__}: {error}"[:100], False
    masked = parcel.note.get("masked", [])
    parcel.release()
    for name, value in values.items():
        if name not in namespace:
            namespace[name] = value
            carried.returned.append(name)
        elif namespace[name] is not value:
            carried.left[name] = "set again since the restart"
    carried.masked = [name for name in masked if name in carried.returned]
    if complete:
        path.unlink()
    else:
        set_aside(path)
    return carried


def set_aside(path: Path) -> Path:
    names = (path.with_suffix(f".kept{number or ''}") for number in itertools.count())
    return path.replace(next(name for name in names if not name.exists()))
