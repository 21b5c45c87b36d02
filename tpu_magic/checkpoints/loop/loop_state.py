"""Finds what a loop has changed since it began, saves that, and gives it to the loop that resumes."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy
import torch

from tpu_magic.checkpoints.loop.inventory import Inventory, Part, set_attribute
from tpu_magic.checkpoints.loop.loop_values import decoded, encoded, put_into
from tpu_magic.checkpoints.state import Copier
from tpu_magic.transfer.models import is_model
from tpu_magic.transfer.places import MISSING
from tpu_magic.transfer.to_notebook.update_in_place import is_frame
from tpu_magic.units import MIB

# Up to this size, only an array's changed elements are saved. One fold's checkpoint then leaves the others' rows alone.
_LARGEST_COPY = 64 * MIB
# A dataset that grows by more than this is filling a cache.
LARGEST_IN_DATA = 64 * MIB


def _as_array(value: Any) -> Any:
    """Returns a view of a small array, tensor or column of numbers on the host, and None for anything else."""
    if type(value) is torch.Tensor and value.is_cpu and not value.requires_grad:
        with contextlib.suppress(TypeError, RuntimeError, BufferError):  # NumPy lacks its type
            value = torch.from_dlpack(value).numpy()
    elif is_frame(value) and value.ndim == 1:
        value = value.to_numpy()
    is_plain = isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf" and value.ndim
    return value if is_plain and value.nbytes <= _LARGEST_COPY else None


class LoopState:
    """Remembers a loop's parts as the loop begins, to find and restore its changes. It holds none of its objects."""

    def __init__(self, inventory: Inventory, assigned: Collection[str], passed: Collection[int]) -> None:
        self.assigned = {*assigned, *inventory.assigned}
        self._stamps = {path: inventory.stamp(part) for path, part in inventory.parts.items()}
        # The objects that a resumed loop will have as well, to load a state into. By path, the class of each.
        self._stateful = {
            path: type(part.value)
            for path, part in inventory.parts.items()
            if part.kind == "stateful"
            and id(part.value) not in passed
            and not (path in self.assigned and is_model(part.value))
        }
        self._unset = {path for path, part in inventory.parts.items() if part.value is None or part.value is MISSING}
        self._parents = {path: (part.parent.path, part.key) for path, part in inventory.parts.items() if part.parent}
        self._copies: dict[str, Any] = {}
        room = 4 * _LARGEST_COPY
        for path, part in inventory.parts.items():
            if (
                not (part.is_data or part.root.path in self.assigned)
                and (array := _as_array(part.value)) is not None
                and array.nbytes <= room
            ):
                self._copies[path], room = array.copy(), room - array.nbytes
        # What the runs before this one had changed, and of arrays, which elements.
        self.resumed: set[str] = set()
        self._written: dict[str, Any] = {}

    def changed(self, inventory: Inventory) -> Iterator[tuple[Part, Any]]:
        """Yields each changed part with its stamp, but none inside another, unless that has a state of its own."""
        whole: set[str] = set()
        for path, part in inventory.parts.items():
            if part.value is MISSING or any(holder.path in whole for holder in part.lineage()):
                continue
            stamp = inventory.stamp(part)
            is_assigned = path in self.assigned and (part.kind == "value" or type(part.value) in (dict, list))
            is_other = self._stamps.get(path, MISSING) != stamp or part.kind == "iterator"
            if is_assigned or is_other or path in self.resumed:
                if not (self.can_load(part) or (is_model(part.value) and part.place is None)):
                    whole.add(path)
                yield part, stamp

    def can_load(self, part: Part) -> bool:
        return part.kind == "stateful" and self._stateful.get(part.path) is type(part.value)

    def is_new(self, part: Part) -> bool:
        """Returns whether the part was unset as the loop began, as with a helper that is made at its first use."""
        return part.path in self._unset or part.path not in self._stamps

    def removed(self, inventory: Inventory) -> list[tuple[str, Any]]:
        """Returns the keys that the loop has removed from dicts, each with its dict's path."""
        gone = (self._parents[path] for path in self._parents.keys() - inventory.parts.keys())
        return [
            (path, key)
            for path, key in gone
            if path in inventory.parts and isinstance(inventory.parts[path].value, dict)
        ]

    def stored(self, part: Part, copier: Copier, models: list[Any]) -> dict[str, Any]:
        """Returns the part as a checkpoint stores it. Raises TypeError for what a checkpoint cannot hold."""
        place = {"holder": part.parent and part.parent.path, "key": encoded(part.key, copier, ())}
        first, array = self._copies.get(part.path), _as_array(part.value)
        if first is None or array is None or (first.shape, first.dtype) != (array.shape, array.dtype):
            return {**place, "value": encoded(part.value, copier, models)}
        written = ((array != first) & ((array == array) | (first == first))) | self._written.get(part.path, False)
        self._written[part.path] = written
        return {**place, "written": torch.from_numpy(written), "value": encoded(array[written], copier, ())}

    def restore(
        self, inventory: Inventory, path: str, saved: dict[str, Any], device: Callable[[], Any], models: list[Any]
    ) -> None:
        """Puts a stored part back.

        Raises LookupError, TypeError or ValueError where the loop has no such place any more.
        """
        part, value = inventory.parts.get(path), decoded(saved["value"], device, models)
        self.resumed.add(path)
        if part and "written" in saved:
            self._written[path] = written = saved["written"].numpy().copy()
            if (own := _as_array(part.value)) is None or own.shape != written.shape:
                raise ValueError("it has another shape now")
            own = own.copy() if is_frame(part.value) else own  # pandas may share a column among frames
            own[written] = value
            if not is_frame(part.value):
                return
            value = own
        is_rebound = path in self.assigned and part is not None and part.kind != "generator"
        if not (part and not is_rebound and put_into(part.value, value)):
            self._setter(inventory, part, saved)(value)

    def _setter(self, inventory: Inventory, part: Part | None, saved: dict[str, Any]) -> Callable[[Any], None]:
        if part and part.place:
            return part.place.set
        holder, key = inventory.parts[saved["holder"]].value, decoded(saved["key"], lambda: None, ())
        if isinstance(holder, dict | list) or is_frame(holder):
            return functools.partial(holder.__setitem__, key)
        return functools.partial(set_attribute, holder, key)
