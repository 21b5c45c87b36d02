"""A function that the cell spawns, and the way its trained weights find back to the cell's models."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

from tpu_magic.transfer.models import ModelState, find_models, structure, tensors_of
from tpu_magic.transfer.parcel import Packed, Parcel, write_parcel
from tpu_magic.transfer.pickling import Unpickler
from tpu_magic.transfer.results import CpuPickler
from tpu_magic.transfer.thread_copy import copy_for_thread
from tpu_magic.wire.channels import memory_file
from tpu_magic.worker.core import live
from tpu_magic.worker.failure import TimeUp
from tpu_magic.worker.seat import Seat


class Trained:
    """Core 0's weights, applied only when the cell ends, so that the cell runs as it would unwatched."""

    def __init__(self, seat: Seat) -> None:
        self._states: dict[int, tuple[Any, ModelState, Any]] = {}

    def keep(self, model: Any, state: ModelState) -> None:
        self._states[id(model)] = (model, state, _revision(model))

    def apply(self) -> None:
        for model, state, revision in self._states.values():
            if _revision(model) == revision:  # if the cell has loaded weights since, it knows better
                state.apply(model)


def _revision(model: Any) -> list[tuple[int, int]]:
    return [(id(tensor), tensor._version) for tensor in tensors_of(model).values()]


class SpawnedFunction:
    def __init__(self, body: Seat, function: Callable[..., Any], args: Any) -> None:
        self._body = body
        reachable = {**vars(body.module), **{f"argument {index}": arg for index, arg in enumerate(args)}}
        models = [model for _, model in find_models(reachable)]
        self._structures = [structure(model) for model in models]
        self._original = (function, tuple(args), models)
        self._copies: dict[int, Any] = {}
        self._fd = memory_file("trained")
        self._time_up = False

    def prepare(self, seats: list[Seat]) -> None:
        """In each process, before its threads start."""
        seats[0].module = self._body.module
        for seat in seats[1:]:
            self._copies[seat.index] = copy_for_thread(self._original, vars(self._body.module), vars(seat.module))

    def run(self, seat: Seat) -> None:
        function, args, models = self._copies.get(seat.index, self._original)

        def call() -> None:
            try:
                function(seat.rank, *args)
            except TimeUp:
                self._time_up = True
            except SystemExit as exit:
                if exit.code not in (None, 0):
                    raise

        live(seat, call, lambda: self._deliver(seat, models))

    def _deliver(self, seat: Seat, models: list[Any]) -> None:
        if seat.rank != 0:
            return
        entries = {}
        in_own_process = seat.exchange is not None
        for index, model in enumerate(models if in_own_process and seat.job.results.names != [] else []):
            on_device = any(tensor.is_xla for tensor in tensors_of(model).values())
            if on_device:
                try:
                    entries[str(index)] = self._pack(seat, model, self._structures[index])
                except Exception:
                    seat.notify(
                        f"The weights that the spawned function gave a {type(model).__name__} stay on the "
                        "cores: the model is too large, or its layers or ties changed. Save them with xm.save."
                    )
        write_parcel(self._fd, entries, self._time_up)

    @staticmethod
    def _pack(seat: Seat, model: Any, expected: Any) -> Packed:
        if structure(model) != expected:
            raise ValueError
        target = Packed(seat.job.results.limit)
        CpuPickler(target, {}, {}).dump(ModelState.of(model))
        return target

    def collect(self) -> None:
        """In the job's process, after the cores have finished."""
        with contextlib.closing(Parcel(self._fd)) as parcel:
            for name in parcel.names():
                state = Unpickler(parcel.stream(name), parcel.copies(name), str).load()
                self._body.state(Trained).keep(self._original[2][int(name)], state)
        os.close(self._fd)
        if parcel.note:
            raise TimeUp
