"""Lets a framework's Trainer resume from its own checkpoints: ours only say where the newest of those is.

Names, `--start-over`, `--resume-from` and retries then work alike for a Trainer and for a plain loop.
"""

import contextlib
import os
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpu_magic.checkpoints.settings import keeping_changed
from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.worker.checkpointing.checkpoint import Checkpoints, Resumed
from tpu_magic.worker.checkpointing.series import Series
from tpu_magic.worker.checkpointing.training_state import Training
from tpu_magic.worker.core import Core
from tpu_magic.worker.reporting.exceptions import TimeUp

_SAMPLED = 2**20
# A device may be this many steps behind, and the first save takes an unknown share of the time.
_STEPS_AHEAD, _SHARE_FOR_SAVING, _LONGEST_SAVING = 32, 0.1, 120.0
_GONE = "give each fold an output folder of its own and keep it, or add `--start-over`."


def _fingerprint(path: Path) -> int | None:
    """Returns a checksum of both ends of each file, which is enough to tell that another run has written there."""
    if not path.exists():
        return None
    value = 0
    for file in sorted(filter(Path.is_file, [path, *path.glob("*")])):
        with open(file, "rb") as data:
            value = zlib.crc32(data.read(_SAMPLED), value)
            data.seek(max(0, file.stat().st_size - _SAMPLED))
            value = zlib.crc32(data.read(), value)
    return value


class TrainerResume:
    """Saves and resumes one call of `train` or `fit`, on one core. Every core must make the same calls."""

    def __init__(self, core: Core, model: Any, described: dict[str, Any], count: Any) -> None:
        """Starts a series. `described` is all that the model is trained with, and `count` says for how long."""
        core.slot[c.FITS] += 1
        core.emit(e.SavesInTime())
        self._core, self._series = core, Series(core, f"trainer-{core.slot[c.FITS]}")
        self._checkpoints = Checkpoints(core, self._series)
        core.runtime.sync()
        self._series.training = Training(core, {}, model=model, described=described, count=count)
        self._step_times: deque[float] = deque(maxlen=9)
        self._began = self._stepped_at = core.job.clock()
        # Of the checkpoint that was resumed from: its step, and the total at which its run ended by itself.
        self.step, self.ended_with = 0, None
        self.path: str | None = None

    def newest(self) -> str | None:
        core, resumed = self._core, self._checkpoints.load_newest({})
        if core.slot[c.OUT_OF_TIME]:  # an earlier fold has used it up
            raise TimeUp
        if resumed is None:
            return None
        if (found := core.agree_on_path("tpu.resume", self._find(resumed) if core.writes else None)) is None:
            message = f"The Trainer's checkpoint {resumed.notes['path']} is gone, or has been written over."
            raise RunError(finding("checkpoint-unusable", message, fix=_GONE))
        self.step, self.ended_with = resumed.position, resumed.notes["ended_with"]
        core.notify(f"The Trainer goes on from {found}.")
        self.path = str(found)
        return self.path

    def loading(self, optimizers: list[Any], schedulers: list[Any]) -> contextlib.AbstractContextManager[None]:
        """Returns a context for the Trainer's loading of these states, which keeps the settings that were changed."""
        tuned = {str(at): value for at, value in enumerate([*optimizers, *schedulers])}
        return keeping_changed(tuned) if self._checkpoints.has_changed else contextlib.nullcontext()

    @contextlib.contextmanager
    def refusing_code(self) -> Iterator[None]:
        """Turns a failure of `load_weights_only` on the Trainer's files into a diagnosis."""
        try:
            yield
        except Exception as error:  # unpickling a stranger's bytes raises anything
            message = f"The Trainer's checkpoint {self.path} is damaged, or holds pickled code. It is kept as it is."
            raise RunError(finding("checkpoint-unusable", message, details=str(error))) from None

    def _find(self, resumed: Resumed) -> Path | None:
        """Returns the Trainer's checkpoint: where it was, or beside ours if both have been moved."""
        places = (Path(resumed.notes["path"]), Path(os.path.normpath(resumed.path.parent / resumed.notes["relative"])))
        return next((path for path in places if _fingerprint(path) == resumed.notes["fingerprint"]), None)

    def mark(self, path: str | Path, step: int, ended_with: int | None = None) -> None:
        core, path = self._core, Path(path).absolute()
        core.runtime.sync()
        core.swap("tpu.checkpoint", None)  # each core may write a file of it
        core.share_files()
        fingerprint = _fingerprint(path) if core.writes else None
        if core.swap("tpu.checkpoint", fingerprint)[0] is not None:  # else it is on no disk, as with s3://
            relative = os.path.relpath(path, self._checkpoints.folder)
            notes = {"path": str(path), "relative": relative, "fingerprint": fingerprint, "ended_with": ended_with}
            self._checkpoints.write(step, {}, notes)

    @property
    def folder(self) -> Path:
        return self._checkpoints.folder

    def must_stop(self) -> bool:
        """Returns whether to save and end now, for --time-limit. Call it after each step but the last."""
        core, deadline = self._core, self._core.cell.deadline
        if deadline is None:
            return False
        now = core.job.clock()
        self._step_times.append(now - self._stepped_at)
        self._stepped_at, usual = now, sorted(self._step_times)[(len(self._step_times) - 1) // 2]
        allowed = deadline - self._began
        queued = min(usual * _STEPS_AHEAD, allowed * _SHARE_FOR_SAVING)
        margin = usual + queued + min(allowed * _SHARE_FOR_SAVING, _LONGEST_SAVING)
        if must := bool(core.swap("--time-limit", now + margin > deadline)[0]):
            core.slot[c.OUT_OF_TIME] = c.ENDED_FOR_TIME
        return must

    def close(self) -> None:
        self._series.close()
