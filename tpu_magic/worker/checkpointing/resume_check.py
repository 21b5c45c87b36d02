"""Refuses to resume a checkpoint of another training."""

from pathlib import Path
from typing import Any, NamedTuple

from tpu_magic.checkpoints.comparison import COUNT, Differences, compare
from tpu_magic.checkpoints.settings import settings_of
from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.transfer.models import unwrapped
from tpu_magic.worker.checkpointing.training_state import Training
from tpu_magic.worker.core import Core
from tpu_magic.worker.results import ResultSender

_MOST_SHOWN = 8
_FOR_A_COPY = (
    "leave `--resume-from` out to start over, with `--start-over` if the name has checkpoints. Or add "
    "`--resume-anyway` to go on from the checkpoint's weights and position with what the cell has now."
)


class Settings(NamedTuple):
    """Holds settings of optimizers and schedulers: those to compare the cell's with, and those to save next."""

    saved: dict[str, str]
    kept: dict[str, str]


def has_the_same_cores(core: Core, count: int) -> bool:
    """Returns whether the run matches a checkpoint of `count` cores.

    In mode single, the whole batches are the same as on that many cores.
    """
    return count == core.world_size or (core.job.mode == "single" and count == core.job.layout.cores)


def check_resume(
    core: Core, training: Training, tuned: dict[str, Any], path: Path, saved: dict[str, Any], *, is_own: bool
) -> tuple[Settings, bool]:
    """Refuses another training's checkpoint.

    Returns the settings, and whether the training goes on with changed ones. This is a collective.
    """
    chosen, current = settings_of(tuned), settings_of(tuned, saved["states"])
    first, described = saved["settings"] or current, saved["training"] or {"settings": {}, "later_settings": {}}
    # An optimizer of the notebook's has come back from the run before, with the rate that this had reached.
    selection = core.state(ResultSender).selection
    given = {
        name: value for name, value in tuned.items() if selection and id(unwrapped(value)) in selection.baseline.numbers
    }
    reached = {
        label: value
        for label, value in settings_of(given).items()
        if value in (current.get(label), *described["later_settings"].get(label, ()))
    }
    found = Differences([], [])
    if not is_own:
        own = {**training.description()["settings"], **chosen}
        theirs = {**described["settings"], **first, **reached}
        if not saved["training"] and COUNT in own:  # an earlier release has not stored it
            theirs[COUNT] = ""
        found = compare(theirs, own)
        if training.is_training and not has_the_same_cores(core, len(saved["cores"])):
            found.changed.append(f"It was trained on {len(saved['cores'])} cores, and this run has {core.world_size}.")
    found.changed.extend(training.missing(saved))
    changed, rescheduled = core.swap("tpu.resume", found)[0]
    if changed:
        refuse_or_tell(core, path, changed)
    if rescheduled:
        core.notify(
            f"The schedule follows the new number of epochs from here on. {' '.join(rescheduled[:_MOST_SHOWN])}"
        )
    if not (changed or rescheduled) or is_own:
        return Settings(first, {**chosen, **first}), False
    return Settings({**first, **reached}, {**first, **{k: v for k, v in chosen.items() if k not in reached}}), True


def refuse_or_tell(core: Core, path: Path, lines: list[str]) -> None:
    shown = [
        *lines[:_MOST_SHOWN],
        *[f"There are {len(lines) - _MOST_SHOWN} more differences."] * (len(lines) > _MOST_SHOWN),
    ]
    listed = "".join(f"\n  {line}" for line in shown)
    if not core.cell.checkpoints.resumes_anyway:
        fix = _FOR_A_COPY if core.cell.checkpoints.resume_from else ""
        raise RunError(
            finding("resume-changed", f"Resuming {path} would not continue the same training.{listed}", fix=fix)
        )
    core.notify(f"The run has resumed anyway, and so is not the same training.{listed}")
