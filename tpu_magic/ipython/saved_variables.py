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
from tpu_magic.transfer.cpu_pickling import CpuPickler
from tpu_magic.transfer.pickle_file import PickleFile, PickleTarget, write_pickle_file
from tpu_magic.transfer.pickling import Unpickler
from tpu_magic.transfer.secret_filter import SecretFilter

FORMAT = 2
_TOGETHER = "all of them"
_HISTORY = re.compile(r"__\w+__|_{1,3}|_i{1,3}|_i?\d+|_exit_code")


@dataclass
class SavedVariables:
    """Lists the variables that were saved or restored, and for each of the others, why not."""

    returned: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    # The variables that came back with asterisks in place of a secret.
    masked: list[str] = field(default_factory=list)


class _Saver(CpuPickler):
    """Pickles a variable for the kernel that follows a restart."""

    def __init__(self, target: PickleTarget, namespace: MutableMapping[str, Any]) -> None:
        super().__init__(target, namespace, (), share_globals=True)

    def wants_global(self, name: str) -> bool:
        return False  # each is saved under its own name


class _Restorer(Unpickler):
    """Loads saved variables. It skips our moved submodules, which cloudpickle may have saved with a function."""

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
) -> SavedVariables:
    """Saves the variables together, so that an optimizer keeps its model, and apart, in case one fails to load."""
    saved, entries = SavedVariables(), {}
    for name, value in list(namespace.items()):
        if type(name) is not str or name in hidden or _HISTORY.fullmatch(name):
            continue
        if type(value) in (str, bytes) and secrets.is_in(as_text(value)):
            saved.left[name] = "a secret is never written to disk"
            continue
        try:
            _Saver(target := PickleTarget(), namespace).dump(value)
            entries[name] = target
        except Exception as error:  # whatever the objects' own methods raise
            saved.left[name] = f"{type(error).__name__}: {error}"[:100]
    saved.returned = list(entries)
    _Saver(together := PickleTarget(), namespace).dump({name: namespace[name] for name in entries})
    saved.masked = [name for name, packed in entries.items() if _mask(packed, secrets)]
    _mask(together, secrets)
    make_home_folder(path.parent)
    with replacing(path) as file:
        note = {"format": FORMAT, "python": sys.version_info[:2], "left": saved.left, "masked": saved.masked}
        write_pickle_file(file.fileno(), {**entries, _TOGETHER: together}, note)
    return saved


def _mask(packed: PickleTarget, secrets: SecretFilter) -> bool:
    """Masks the secrets in a pickle, and returns whether it held one."""
    parts = [secrets.take_out(part) for part in (b"".join(packed.stream), *packed.buffers)]
    packed.stream, packed.buffers = [parts[0][0]], [memoryview(data) for data, _ in parts[1:]]
    return any(taken for _, taken in parts)


def restore_variables(path: Path, namespace: MutableMapping[str, Any]) -> SavedVariables:
    """Loads the saved variables, except names that are set already. On OSError or ValueError the file stays."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise ValueError("it belongs to another user, and loading it would run their code")
        try:
            pickle_file = PickleFile(file.fileno())
        except Exception as error:  # unpickling damaged bytes raises anything
            raise ValueError("it is damaged") from error
    if (
        not pickle_file.note
        or pickle_file.note["format"] > FORMAT
        or pickle_file.note["python"] != sys.version_info[:2]
    ):
        raise ValueError("it was written by another Python, or by a newer tpu_magic")

    def load(name: str) -> Any:
        return _Restorer(pickle_file.stream(name), pickle_file.copies(name), lambda _: namespace, shared=False).load()

    saved, values, complete = SavedVariables(left=pickle_file.note["left"]), {}, True
    try:
        values = load(_TOGETHER)
    except Exception:  # whatever the objects' own methods raise
        for name in pickle_file.names()[:-1]:
            try:
                values[name] = load(name)
            except Exception as error:  # whatever the objects' own methods raise
                saved.left[name], complete = f"{type(error).__name__}: {error}"[:100], False
    masked = pickle_file.note.get("masked", [])
    pickle_file.release()
    for name, value in values.items():
        if name not in namespace:
            namespace[name] = value
            saved.returned.append(name)
        elif namespace[name] is not value:
            saved.left[name] = "set again since the restart"
    saved.masked = [name for name in masked if name in saved.returned]
    if complete:
        path.unlink()
    else:
        set_aside(path)
    return saved


def set_aside(path: Path) -> Path:
    names = (path.with_suffix(f".kept{number or ''}") for number in itertools.count())
    return path.replace(next(name for name in names if not name.exists()))
