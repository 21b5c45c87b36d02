"""Changes the variables that hold a choice of device: to the TPU while a cell runs, and back to the CPU afterwards.

The source of earlier cells says which variables those are. Nothing else tells a choice that fell on the CPU for lack of
a GPU from one that was meant.
"""

import argparse
import contextlib
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from tpu_magic.source.devices import is_named_like_a_device, names_a_gpu
from tpu_magic.transfer.models import is_model, is_optimizer, parameters_of, reachable
from tpu_magic.transfer.places import Place, item, places_in
from tpu_magic.worker.core import Core
from tpu_magic.worker.cuda.precision import NO_SCALING
from tpu_magic.worker.reporting.adaptations import note
from tpu_magic.worker.training.placement import move_in_place, move_tensor_in_place

_SEARCHED = 50_000
# Any other library, such as XGBoost, would take `cuda` for a real GPU.
_HOLDERS = (SimpleNamespace, argparse.Namespace, torch.nn.Module, Dataset, DataLoader)


def _is_a_holder(value: Any) -> bool:
    return issubclass(type(value), _HOLDERS)


def _kind(value: Any) -> str:
    """Returns the type of a device, or of a device's name."""
    if type(value) is torch.device:
        return str(value.type)
    if type(value) is str and len(value) < 10:
        return "cuda" if names_a_gpu(value) else value.partition(":")[0]
    return ""


class DeviceVariables:
    """Switches one core's device variables for one cell."""

    def __init__(self, core: Core) -> None:
        self._core, self._names, self._namespace = core, core.cell.device_names, vars(core.module)
        # What has been changed for the TPU: the place, its own value, and the value for the TPU.
        self._changed: list[tuple[Place, Any, Any]] = []
        # The notebook's own, such as a `device = "cuda"` that it has never used. They come back as they were.
        self._given: list[tuple[Place, Any]] = []

    @property
    def fell_on_the_cpu(self) -> bool:
        """Says whether an earlier cell may have put on the CPU what it meant for a GPU."""
        return bool(self._changed) or (self._core.job.mode == "single" and self._names.was_chosen_earlier)

    def _places(self) -> Iterator[tuple[Place, Any, bool]]:
        """Yields each place to look at, with its value and whether it is a variable."""
        variables = {n: value for n, value in list(self._namespace.items()) if type(n) is str and n[:2] != "__"}
        yield from ((item(self._namespace, name), value, True) for name, value in variables.items())
        yield from ((*found, False) for found in places_in(list(variables.values()), _is_a_holder, _SEARCHED))

    def _holds_a_device(self, name: str) -> bool:
        return (name in self._names.devices or is_named_like_a_device(name)) and "cpu" not in name.lower()

    def _is_flag(self, name: str, value: Any, state: bool) -> bool:
        return name in self._names.flags and type(value) in (bool, int) and value == state

    def to_the_tpu(self) -> None:
        names, variables = self._names, []
        if self._core.job.mode != "single" and not names.was_chosen_earlier:
            return self._note_given()
        for place, value, is_variable in list(self._places()):
            is_meant = place.name in (names.cpu_variables if is_variable else names.cpu_parts)
            if issubclass(type(value), torch.amp.GradScaler) and value.is_enabled():
                note(NO_SCALING)
                self._changed.append((item(vars(value), "_enabled"), True, False))
            elif _kind(value) == "cuda" or self._is_flag(place.name, value, True):
                self._given.append((place, value))
            elif self._is_flag(place.name, value, False):
                self._changed.append((place, value, type(value)(True)))
            elif _kind(value) == "cpu" and self._holds_a_device(place.name):
                if not is_meant or (not is_variable and place.name in names.devices and names.was_chosen_earlier):
                    self._changed.append((place, value, type(value)("cuda")))
                    variables.append(place.name)
        self._apply(for_the_tpu=True)
        if variables:
            note(f"`{variables[0]}` from an earlier cell is the TPU")

    def _note_given(self) -> None:
        self._given = [(place, value) for place, value, _ in self._places() if _kind(value) == "cuda"]

    def _apply(self, *, for_the_tpu: bool) -> None:
        """Switches what has been changed, unless the cell has given it another value."""
        for place, own, new in self._changed:
            before, after = (own, new) if for_the_tpu else (new, own)
            if place.get() is before:
                place.set(after)

    def to_the_host(self) -> None:
        """Switches the variables to the CPU, also those that the cell has set, for the next ordinary cell."""
        self._apply(for_the_tpu=False)
        found = [(place, value) for place, value, _ in self._places()]
        for place, value in found:
            if _kind(value) == "cuda" and self._holds_a_device(place.name):
                own = type(value)("cpu")
            elif self._is_flag(place.name, value, True):
                own = type(value)(False)
            else:
                continue
            if not any(known is value and other.name == place.name for other, known in self._given):
                self._changed.append((place, own, value))
                place.set(own)

    @contextlib.contextmanager
    def on_the_host(self) -> Iterator[None]:
        self.to_the_host()
        try:
            yield
        finally:
            self._apply(for_the_tpu=True)

    def move_models(self, names: Iterable[str]) -> None:
        """Moves the models that these variables hold, and their optimizers' parameters. Data moves as it is used."""
        target = self._core.runtime.device()
        values = {name: self._namespace[name] for name in sorted(names) if name in self._namespace}
        for _, value in list(reachable(values, _SEARCHED)):
            if (is_model(value) or is_optimizer(value)) and (weights := parameters_of(value)):
                if any(weight.is_meta for weight in weights) or not any(weight.is_cpu for weight in weights):
                    continue
                note("models from earlier cells are on the TPU")
                if is_model(value):
                    move_in_place(value, target)
                for weight in weights:
                    if weight.is_cpu and is_optimizer(value):
                        move_tensor_in_place(weight, target)
