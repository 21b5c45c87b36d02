"""Carries the notebook's variables across a kernel restart."""

from __future__ import annotations

import itertools
import os
import re
import sys
from collections.abc import Container, MutableMapping
from pathlib import Path
from typing import Any

from tpu_magic.host.platform import make_private_folder
from tpu_magic.transfer.parcel import Packed, Parcel, write_parcel
from tpu_magic.transfer.pickling import Unpickler
from tpu_magic.transfer.results import CpuPickler, Report

FORMAT = 1
_TOGETHER = "all of them"
_HISTORY = re.compile(r"__\w+__|_{1,3}|_i{1,3}|_i?\d+|_exit_code")


class _Saver(CpuPickler):
    def __init__(self, target: Packed, namespace: MutableMapping[str, Any]) -> None:
        super().__init__(target, namespace, (), share_globals=True)

    def wants_global(self, name: str) -> bool:
        return False  # each is saved under its own name


def save_variables(path: Path, namespace: MutableMapping[str, Any], hidden: Container[str]) -> Report:
    """Together, so that an optimizer keeps its model; and apart, in case one then fails to load."""
    report, entries = Report(), {}
    for name, value in list(namespace.items()):
        if name not in hidden and not _HISTORY.fullmatch(name):
            try:
                _Saver(target := Packed(), namespace).dump(value)
                entries[name] = target
            except Exception as error:
                report.left[name] = f"{type(error).__name__}: {error}"[:100]
    report.returned = list(entries)
    _Saver(together := Packed(), namespace).dump({name: namespace[name] for name in entries})
    make_private_folder(path.parent)
    draft = path.with_suffix(".part")
    try:
        with open(os.open(draft, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            note = {"format": FORMAT, "python": sys.version_info[:2], "left": report.left}
            write_parcel(file.fileno(), {**entries, _TOGETHER: together}, note)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return report


def restore_variables(path: Path, namespace: MutableMapping[str, Any]) -> Report:
    """A name that the new kernel has set already is left alone. Raises OSError or ValueError, keeping the file."""
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            raise ValueError("it belongs to another user, and loading it would run their code")
        try:
            parcel = Parcel(file.fileno())
        except Exception as error:
            raise ValueError("it is damaged") from error
    if not parcel.note or (parcel.note["format"], parcel.note["python"]) != (FORMAT, sys.version_info[:2]):
        raise ValueError("it was written by another Python, or by a newer tpu_magic")

    def load(name: str) -> Any:
        return Unpickler(parcel.stream(name), parcel.copies(name), lambda _: namespace, shared=False).load()

    report, values, complete = Report(left=parcel.note["left"]), {}, True
    try:
        values = load(_TOGETHER)
    except Exception:
        for name in parcel.names()[:-1]:
            try:
                values[name] = load(name)
            except Exception as error:
                report.left[name], complete = f"{type(error).__name__}: {error}"[:100], False
    parcel.close()
    for name, value in values.items():
        if name not in namespace:
            namespace[name] = value
            report.returned.append(name)
        elif namespace[name] is not value:
            report.left[name] = "set again since the restart"
    if complete:
        path.unlink()
    else:
        set_aside(path)
    return report


def set_aside(path: Path) -> Path:
    names = (path.with_suffix(f".kept{number or ''}") for number in itertools.count())
    return path.replace(next(name for name in names if not name.exists()))
