"""Lists a run's results, and writes and reads the files that they lie in. The format is in docs/formats.md."""

from __future__ import annotations

import mmap
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tpu_magic.transfer.pickle_file import TooLarge
from tpu_magic.transfer.secret_filter import Gap, SecretFilter, put_back

FORMAT = 2
Location = Literal["disk", "memory"]
# "trained" is a given model, optimizer or scheduler, and "changed" any other input that was changed in place.
# "model", "data" and "other" are new values; the first includes its holders. Only format 1 has "rebound".
Role = Literal["trained", "changed", "rebound", "deleted", "model", "data", "other", "definitions"]
_ALIGNMENT = 64
# What Python and torch.compile keep among a cell's globals.
_NOT_THE_CELLS = re.compile(
    r"_{1,3}|__.*__|__(builtins_dict|compiled_fn|gen_rand_values|resume_at)_\w+|\w*_\d{9,}_c\d+"
)


@dataclass
class Entry:
    """Describes one result. Each has a pickle of its own, so that one which fails costs no other."""

    # Its variables, or else the path to it.
    names: list[str]
    role: Role
    kind: str = ""
    # Whether a success puts it into the notebook.
    is_wanted: bool = False
    # The variables that are set to it. Not an input's name that the cell has since given to something else.
    binds: list[str] = field(default_factory=list)
    has_model: bool = False
    # The group of changed inputs that it brings up to date, and those that it only holds parts of.
    group: int | None = None
    touches: list[int] = field(default_factory=list)
    # The notebook's objects that it names, and by entry, the objects that it takes from earlier ones.
    nodes: list[int] = field(default_factory=list)
    borrows: list[tuple[int, int]] = field(default_factory=list)
    # Of a changed input: the objects that it was made of, for kept cores.
    changed: list[int] = field(default_factory=list)
    # For the objects of a checkpoint: the keyword under which that has its state.
    keyword: str = ""
    place: Location = "disk"
    stream: tuple[int, int] = (0, 0)
    buffers: list[tuple[int, int]] = field(default_factory=list)
    size: int = 0


@dataclass
class Manifest:
    """Lists a run's results, and what could not be kept."""

    entries: list[Entry] = field(default_factory=list)
    # By variable, the statement that has imported it.
    imports: dict[str, str] = field(default_factory=dict)
    # What could not be kept at all, and why.
    lost: dict[str, str] = field(default_factory=dict)
    # Whether any of that was asked for, or was a model, data or a changed input.
    lost_matters: bool = False
    # Among the lost: the variables that the cell has assigned, and the inputs that it has changed.
    unbound: list[str] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)
    # Where secrets have been taken out of the file.
    gaps: list[Gap] = field(default_factory=list)
    # Why the disk took no more, if it did not.
    disk_trouble: str = ""
    core: int | None = 0
    step: int = 0
    is_mid_step: bool = False
    # False while later entries are still being written.
    is_complete: bool = True
    # The name of the file that has the entries on disk.
    file: str = ""
    # The checkpoint that has the state of these objects, which are then stored without their weights.
    checkpoint: str = ""
    format: int = FORMAT

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fills in the fields that a `Run` among the saved variables of an earlier release lacks."""
        entries = [Entry(**vars(entry)) for entry in state["entries"]]
        vars(self).update(vars(Manifest(**{**state, "entries": entries})))

    @property
    def has_model(self) -> bool:
        return any(entry.has_model or entry.role in ("trained", "model") for entry in self.entries)

    def numbers(self) -> list[int]:
        """Returns the numbers of the notebook's objects that the entries name."""
        return sorted({number for entry in self.entries for number in (*entry.nodes, *entry.changed)})

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "entries": [vars(entry) for entry in self.entries]}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Manifest:
        entries, gaps = [Entry(**entry) for entry in data["entries"]], map(Gap._make, data.get("gaps", ()))
        return cls(**{**data, "entries": entries, "gaps": list(gaps)})


def is_users(name: object) -> bool:
    """Says whether a global is the user's variable, and not one that Python or torch.compile keeps."""
    return isinstance(name, str) and not _NOT_THE_CELLS.fullmatch(name)


def variable_of(path: str) -> str:
    """Returns the variable at the start of a path: `learner` for `learner.model`."""
    return re.split(r"[.\[]", path)[0]


def as_variable(path: str) -> str:
    """Turns a path into a variable's name: `learner_model` for `learner.model`."""
    return re.sub(r"\W+", "_", path).strip("_")


class WriteFailed(Exception):
    """Says that the file took no more, as opposed to an OSError that a value raises as it is pickled."""


class Sink:
    """Appends to a results file, up to `room` bytes for the entry being written. It masks the known secrets."""

    def __init__(self, fd: int, place: Location, secrets: SecretFilter | None = None) -> None:
        self.fd, self.place, self._secrets = fd, place, secrets
        self.taken_out: dict[Gap, bytes] = {}
        self.start = self.end = 0
        self._room = 0.0

    def begin(self, room: float) -> None:
        self.start, self._room = self.end, room

    def check(self, extra: int) -> None:
        if self.end - self.start + extra > self._room:
            raise TooLarge(self.end - self.start + extra)

    def put(self, data: Any, *, is_numbers: bool = False) -> tuple[int, int]:
        view = memoryview(data)
        self.check(view.nbytes)
        start = self.end = -(-self.end // _ALIGNMENT) * _ALIGNMENT
        if self._secrets and not is_numbers:
            masked, taken = self._secrets.take_out(view, start)
            view = memoryview(masked)
            self.taken_out.update(taken)
        while view:
            try:
                written = os.pwrite(self.fd, view, self.end)
            except OSError as error:
                raise WriteFailed(error.strerror) from error
            self.end, view = self.end + written, view[written:]
        return start, self.end

    def take_back(self) -> None:
        self.end = self.start
        self.taken_out = {gap: secret for gap, secret in self.taken_out.items() if gap.start < self.end}
        if os.fstat(self.fd).st_size > self.end:
            os.ftruncate(self.fd, self.end)


class Source:
    """Reads a results file. With `mapped`, large data stay in the file, and take RAM only as they are used."""

    def __init__(self, fd: int, mapped: bool, secrets: Mapping[Gap, bytes] | None = None) -> None:
        self._fd, self._secrets = fd, secrets or {}
        self.view = memoryview(mmap.mmap(fd, 0, flags=mmap.MAP_PRIVATE)) if mapped else None
        if self.view:
            put_back(self.view, 0, self._secrets)

    def fill(self, target: Any, start: int) -> None:
        view, position = memoryview(target), start
        while view:
            if not (count := os.preadv(self._fd, [view], position)):
                raise EOFError("its file is cut short")
            position, view = position + count, view[count:]
        put_back(target, start, self._secrets)

    def read(self, start: int, end: int) -> Any:
        if self.view is not None:
            return self.view[start:end]
        self.fill(data := bytearray(end - start), start)
        return data
