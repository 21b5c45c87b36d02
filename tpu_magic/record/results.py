"""Presents a run's results to the notebook: as `Run.results`, and by putting them into its variables."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from tpu_magic.machine.files import make_private_folder, replacing
from tpu_magic.machine.memory import MemoryGauge
from tpu_magic.record.pruning import OWN_CHECKPOINT
from tpu_magic.record.store import MANIFEST
from tpu_magic.transfer.models import unwrapped
from tpu_magic.transfer.object_graph import Originals
from tpu_magic.transfer.secret_filter import Gap, SecretFilter
from tpu_magic.transfer.to_notebook.load import Loader, Policy
from tpu_magic.transfer.to_notebook.manifest import FORMAT, Entry, Manifest, Source, as_variable, variable_of

# Of the free RAM, what results may take. The notebook needs the rest to use them.
_SHARE_OF_RAM = 0.8


@dataclass
class Applied:
    """Says which results have reached the notebook, and which have failed.

    Each is named by its place in the manifest.
    """

    entries: list[int] = field(default_factory=list)
    failed: dict[int, str] = field(default_factory=dict)
    is_mapped: bool = False
    # Why nothing at all was changed, if so.
    taken_back: str = ""


def _unloadable(error: Exception) -> str:
    return f"cannot be rebuilt in the notebook: {type(error).__name__}: {error}"[:300]


class Results(Mapping[str, Any]):
    """Maps names to all that a run made or changed. Each look-up loads a copy, and leaves the notebook as it is."""

    def __init__(self, folder: Path, manifest: Manifest | None = None, memory: BinaryIO | None = None) -> None:
        """Takes ownership of `memory`, the file for what the disk had no room for."""
        self.folder, self.manifest = folder, manifest or Manifest()
        self.originals = Originals()
        self._memory = memory
        # Whether the cell's functions may read the notebook's variables, once all results are among those.
        self.shares_globals = True
        # What has been taken out of the file. Only the kernel of the run is sure to know it.
        self.secrets: dict[Gap, bytes] = {}
        self._known = SecretFilter({})
        # The groups of inputs that have been brought up to date.
        self._settled: set[int] = set()
        self._diverted: dict[str, MutableMapping[str, Any]] = {}
        self._lent: defaultdict[int, set[int]] = defaultdict(set)
        for lender, place in (pair for entry in self.manifest.entries for pair in entry.borrows):
            self._lent[lender].add(place)
        self._places = {name: at for at, entry in self.listed() if entry.role != "deleted" for name in entry.names}

    @classmethod
    def read(cls, folder: Path) -> Results:
        """Opens the results in a folder. Raises ValueError for results that are there and cannot be read."""
        try:
            if any(path.stat().st_uid != os.geteuid() for path in (folder / MANIFEST, *folder.iterdir())):
                raise ValueError("they belong to another user, and loading them would run that user's code")
            data = json.loads((folder / MANIFEST).read_bytes())
            if data["format"] not in range(1, FORMAT + 1):
                raise ValueError(f"they have format {data['format']}, from a newer tpu_magic")
            return cls(folder, Manifest.from_json(data))
        except (FileNotFoundError, NotADirectoryError):
            return cls(folder)
        except (OSError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"{folder / MANIFEST} cannot be read ({type(error).__name__})") from None

    def save(self, mask: Callable[[str], str] = str) -> None:
        """Writes the manifest, so that a later kernel finds the results. Raises OSError."""
        make_private_folder(self.folder)
        with replacing(self.folder / MANIFEST) as file:
            lost = {name: mask(why) for name, why in self.manifest.lost.items()}  # an error's text may quote anything
            file.write(json.dumps({**self.manifest.as_json(), "lost": lost}).encode())

    def remove_other_files(self) -> None:
        with contextlib.suppress(OSError):
            for path in self.folder.iterdir():
                if not self.manifest.entries or path.name not in (MANIFEST, self.manifest.file):
                    path.unlink()

    def __reduce__(self) -> tuple[Any, ...]:
        return Results, (self.folder, self.manifest)

    def __repr__(self) -> str:
        return f"<Results: {', '.join(self) or 'none'}>"

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> Any:
        position, namespace = self._places[name], vars(sys.modules["__main__"])
        with self._sources(self._size(self._with_lenders([position])) > self._room()) as sources:
            with Loader(self.manifest, sources, self.originals, namespace, Policy(copies=True)) as loader:
                value = loader.load(position).value
                self._fill_from_checkpoint(loader, list(loader.loaded))
        return value

    def copy_out(self, name: str, target: MutableMapping[str, Any]) -> Applied:
        if name not in self:
            return Applied()
        try:
            target[name] = self[name]
        except Exception as error:  # whatever the objects' own methods raise
            return Applied(failed={self._places[name]: _unloadable(error)})
        return Applied([self._places[name]])

    @contextlib.contextmanager
    def diverting(self, names: Iterable[str], target: MutableMapping[str, Any]) -> Iterator[None]:
        """Makes these names go to `target` during the block, and not into the notebook."""
        self._diverted = dict.fromkeys(names, target)
        try:
            yield
        finally:
            self._diverted = {}

    def take_secrets(self, known: SecretFilter) -> list[str]:
        """Fills in from `known` the secrets that this kernel was not told of.

        Returns the origins of those still missing.
        """
        self._known = known
        self.secrets |= known.fillings(gap for gap in self.manifest.gaps if gap not in self.secrets)
        return sorted({gap.origin for gap in self.manifest.gaps if gap not in self.secrets})

    def forget_memory(self) -> None:
        if self._memory:
            self._memory.close()

    def listed(self) -> list[tuple[int, Entry]]:
        return [(at, entry) for at, entry in enumerate(self.manifest.entries) if entry.role != "definitions"]

    def named(self, names: Iterable[str]) -> list[int]:
        """Returns the places in the manifest of the entries with these names. `learner` names `learner.model` too."""
        wanted = set(names)
        # A name that the cell deleted or reused no longer means an input that is up to date already.
        still_meant = wanted - {name for _, entry in self.listed() if entry.group is None for name in entry.names}
        return [
            at
            for at, entry in self.listed()
            if (still_meant if entry.group in self._settled else wanted)
            & {*entry.names, *map(variable_of, entry.names)}
        ]

    def _room(self) -> float:
        return MemoryGauge().read().available * _SHARE_OF_RAM

    def _with_lenders(self, positions: Iterable[int]) -> set[int]:
        pending, found = list(positions), set()
        while pending:
            if (at := pending.pop()) not in found:
                found.add(at)
                pending += {lender for lender, _ in self.manifest.entries[at].borrows}
        return found

    def _size(self, positions: Iterable[int]) -> int:
        return sum(self.manifest.entries[at].size for at in positions)

    @contextlib.contextmanager
    def _sources(self, mapped: bool) -> Iterator[dict[str, Source]]:
        places = {entry.place for entry in self.manifest.entries}
        with contextlib.ExitStack() as stack:
            sources: dict[str, Source] = {}
            if "memory" in places and self._memory and not self._memory.closed:
                sources["memory"] = Source(self._memory.fileno(), mapped)
            if "disk" in places and (path := self.folder / self.manifest.file).exists():
                sources["disk"] = Source(stack.enter_context(open(path, "rb")).fileno(), mapped, self.secrets)
            yield sources

    def _with_their_groups(self, positions: Iterable[int], *, with_models: bool) -> list[int]:
        """Adds the inputs that share a changed part with these, and so change together with them.

        `with_models` also adds the trained input models that they hold.
        """
        entries, chosen = self.manifest.entries, set(positions)
        trained = {entry.group for entry in entries if entry.role == "trained" and with_models} - self._settled
        while True:
            groups = {entries[at].group for at in chosen} - {None}
            groups |= trained.intersection(group for at in chosen for group in entries[at].touches)
            if not (more := {at for at, entry in self.listed() if entry.group in groups} - chosen):
                return sorted(chosen)
            chosen |= more

    def apply_wanted(self, namespace: MutableMapping[str, Any], most: float) -> Applied:
        """Applies the results that a success brings back.

        What would need more RAM than there is, or than `most`, is mapped from its file.
        """
        chosen = self._with_their_groups((at for at, entry in self.listed() if entry.is_wanted), with_models=False)
        return self._apply(namespace, chosen, min(most, self._room()), Applied())

    def restore(self, namespace: MutableMapping[str, Any], positions: Iterable[int], most: float) -> Applied:
        chosen = self._with_their_groups(positions, with_models=True)
        return self._apply(namespace, chosen, min(most, self._room()), Applied())

    def _apply(self, namespace: MutableMapping[str, Any], chosen: list[int], room: float, applied: Applied) -> Applied:
        """Puts the chosen entries into the notebook. It applies all or nothing, except for entries that do not load."""
        entries = self.manifest.entries
        applied.is_mapped = self._size(self._with_lenders(chosen)) > room
        groups = {group for at in chosen if (group := entries[at].group) is not None}
        with self._sources(applied.is_mapped) as sources:
            is_all = len(chosen) + len(applied.failed) == len(self.listed()) and not self.manifest.checkpoint
            policy = Policy(groups, self._settled - groups, set(chosen), shares_globals=is_all and self.shares_globals)
            with Loader(self.manifest, sources, self.originals, namespace, policy) as loader:
                for at in chosen:
                    try:
                        loader.load(at)
                    except Exception as error:  # whatever the objects' own methods raise
                        applied.failed[at] = _unloadable(error)
                spoilt = {entries[at].group for at in chosen if at in applied.failed} - {None}
                if not spoilt:
                    self._commit(loader, namespace, [at for at in chosen if at not in applied.failed], applied)
                    self._settled |= set() if applied.taken_back else groups
                    return applied
        # Anew, since the others may have loaded as parts of originals that will now stay as they are.
        for at in chosen:
            if entries[at].group in spoilt:
                applied.failed.setdefault(at, "it changes together with one that failed")
        return self._apply(namespace, [at for at in chosen if at not in applied.failed], room, applied)

    def _commit(self, loader: Loader, namespace: MutableMapping[str, Any], chosen: list[int], applied: Applied) -> None:
        try:
            with loader.patching():
                self._fill_from_checkpoint(loader, chosen)
        except Exception as error:  # whatever the objects' own methods raise
            applied.taken_back = f"{type(error).__name__}: {error}"[:300]
            return
        for at in chosen:
            entry, (value, objects) = self.manifest.entries[at], loader.loaded[at]
            if entry.role == "deleted":
                self._diverted.get(entry.names[0], namespace).pop(entry.names[0], None)
            for name in entry.binds or self._stand_in_names(entry, value):
                # A wrapper that the notebook has around its model stays.
                target = self._diverted.get(name, namespace)
                if name not in target or unwrapped(target[name]) is not value:
                    target[name] = value
            self.originals.update({(at, place): objects[place] for place in sorted(self._lent[at])})
        for name in loader.globals_read.keys() - namespace.keys() - {"tpu"}:  # as in a kernel that is new
            namespace[name] = loader.globals_read[name]
        applied.entries = chosen

    def _stand_in_names(self, entry: Entry, value: Any) -> list[str]:
        """Names the copy of a trained input that is gone.

        Without `learner`, `learner.model` becomes `learner_model`.
        """
        is_copy = entry.role == "trained" and self.originals.get(entry.nodes[0]) is not value
        return [as_variable(entry.names[0])] if is_copy else []

    def _fill_from_checkpoint(self, loader: Loader, positions: list[int]) -> None:
        if self.manifest.checkpoint:
            from tpu_magic.checkpoints.reading import load_weights_into  # it needs torch

            loaded = ((self.manifest.entries[at].keyword, loader.loaded[at].value) for at in sorted(positions))
            load_weights_into(self._checkpoint(), {keyword: value for keyword, value in loaded if keyword}, self._known)

    def _checkpoint(self) -> Path:
        """Returns the path of the checkpoint that has the weights.

        One in the run's own folder has moved with it, as from a Kaggle notebook's output to another's input.
        """
        run = self.folder.parent
        if (self.folder / OWN_CHECKPOINT).exists():
            return self.folder / OWN_CHECKPOINT
        _, is_the_runs_own, below = self.manifest.checkpoint.rpartition(f"/{run.name}/")
        return run / below if is_the_runs_own else Path(self.manifest.checkpoint)
