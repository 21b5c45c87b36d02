"""`tpu.checkpoint` and `tpu.resume`. Both are collectives; core 0 does the writing and the choosing."""

from __future__ import annotations

import zipfile
from collections import deque
from pathlib import Path
from typing import Any

import torch

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.transfer.ambient import random_states, restore_random_states
from tpu_magic.wire.checkpoint_files import add_checkpoint, newest_first
from tpu_magic.worker import state
from tpu_magic.worker.failure import TimeUp
from tpu_magic.worker.loader import Position, Positions
from tpu_magic.worker.seat import Seat
from tpu_magic.xla import runtime

FORMAT = 1
# The next stretch may take this much longer than the longest recent one.
_SLACK = 1.25
# Seconds for ending and bringing the results back.
_ENDING = 1.0


class Checkpoints:
    def __init__(self, seat: Seat) -> None:
        self._seat, self._folder = seat, Path(seat.job.checkpoints)
        self._saved_at = seat.started_at
        self._stretches: deque[float] = deque(maxlen=3)
        self._position: Any = None

    def save(self, position: Any, stateful: dict[str, Any]) -> None:
        seat = self._seat
        for name, value in stateful.items():
            state.check_stateful(name, value)
        position = state.storable(position, "The position")
        runtime.sync()
        # A position that stays the same through an epoch is an epoch's number; one that moves counts steps.
        counts_steps, self._position = repr(position) != repr(self._position), position
        own = {
            "random": random_states(),
            "xla_seed": runtime.device_seed(),
            "loaders": {key: (p.epoch, p.batches, counts_steps) for key, p in seat.state(Positions).items()},
        }
        cores = seat.swap("tpu.checkpoint", own)
        if seat.rank == 0:
            states = {name: state.state_of(name, value) for name, value in stateful.items()}
            self._write({"format": FORMAT, "position": position, "states": states, "cores": cores})
        if seat.swap("tpu.checkpoint", seat.rank == 0 and self._is_the_last_that_fits())[0]:
            seat.emit("time-up")
            raise TimeUp

    def _write(self, contents: dict[str, Any]) -> None:
        try:
            path = add_checkpoint(self._folder, lambda file: torch.save(contents, file))
        except (OSError, RuntimeError) as error:  # torch words a failed write as a RuntimeError
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            message = f"A checkpoint could not be written to {self._folder}: {cause}. The earlier ones are intact."
            self._seat.warn(finding("checkpoint-failed", message))
        else:
            self._seat.emit("checkpoint", path=str(path), position=repr(contents["position"])[:100])

    def _is_the_last_that_fits(self) -> bool:
        now, deadline = self._seat.job.clock(), self._seat.job.deadline
        self._stretches.append(now - self._saved_at)
        self._saved_at = now
        return deadline is not None and now + max(self._stretches) * _SLACK + _ENDING > deadline

    def resume(self, stateful: dict[str, Any]) -> Any:
        seat = self._seat
        for name, value in stateful.items():
            state.check_stateful(name, value)
        runtime.sync()
        path = seat.swap("tpu.resume", self._newest_whole() if seat.rank == 0 else None)[0]
        if path is None:
            return 0
        saved = self._read(path, stateful)
        for name, value in stateful.items():
            state.restore(value, saved["states"][name])
        runtime.sync()
        if len(saved["cores"]) == seat.world_size:
            self._restore_core(saved["cores"][seat.rank])
        else:
            seat.notify("The checkpoint is from another number of cores, so random state and data order start anew.")
        seat.swap("tpu.resume", None)  # cores of one process share the generators that were just set
        seat.notify(f"Resumed at position {saved['position']!r}, from {path}.")
        self._position = saved["position"]
        return saved["position"]

    def _newest_whole(self) -> Path | None:
        paths = newest_first(self._folder)
        whole = next(filter(_is_whole, paths), None)
        if paths and whole is None:
            raise RunError(finding("checkpoint-unusable", f"Every checkpoint in {self._folder} is damaged."))
        for damaged in paths[: paths.index(whole) if whole else 0]:
            damaged.rename(damaged.with_suffix(".pt.damaged"))
            self._seat.warn(finding("checkpoint-damaged", f"{damaged} is damaged, so the one before it is used."))
        return whole

    @staticmethod
    def _read(path: Path, stateful: dict[str, Any]) -> dict[str, Any]:
        try:
            try:
                saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
                version = saved["format"]
            except Exception:
                raise state.Misfit("tpu.checkpoint did not write it, or it holds pickled code") from None
            if version != FORMAT:
                raise state.Misfit(f"it has format {version}, from a newer tpu_magic")
            for name, value in stateful.items():
                if name not in saved["states"]:
                    raise state.Misfit(f"it has no `{name}`, only {', '.join(saved['states']) or 'a position'}")
                state.check_fit(name, value, saved["states"][name])
        except state.Misfit as misfit:
            message = f"The checkpoint {path} does not fit: {misfit}. It is kept as it is."
            raise RunError(finding("checkpoint-unusable", message)) from None
        return {**saved, "states": state.revived(saved["states"]), "position": state.revived(saved["position"])}

    def _restore_core(self, own: dict[str, Any]) -> None:
        restore_random_states(own["random"])
        runtime.set_device_seed(own["xla_seed"])
        for key, (epoch, batches, counts_steps) in own["loaders"].items():
            position = self._seat.state(Positions).setdefault(key, Position())
            position.epoch, position.batches = epoch, batches
            position.resumed, position.skip_empty_rest = batches > 0, counts_steps


def _is_whole(path: Path) -> bool:
    """torch.load does not check the archive's checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except PermissionError:
        raise
    except Exception:
        return False
