"""Reports what takes the room in the folder of records and checkpoints."""

import shutil
from pathlib import Path

from tpu_magic.checkpoints.files import SET_ASIDE
from tpu_magic.machine.files import folder_size
from tpu_magic.record.pruning import is_an_offer
from tpu_magic.record.store import read_record, run_directories
from tpu_magic.units import size

_MOST_LINES = 8


def disk_use(home: Path) -> list[str]:
    """Returns a line for the whole folder and one for each of its largest parts, or nothing if it does not exist."""
    if not home.is_dir():
        return []
    counted: set[tuple[int, int]] = set()
    parts: dict[str, int] = {}

    def add(words: str, folder: Path, beside: int = 0) -> None:
        parts[words] = parts.get(words, 0) + folder_size(folder, counted) - beside

    for named in sorted((home / "checkpoints").glob("*/")):
        aside = sum(map(folder_size, named.glob(f"{SET_ASIDE}*")))
        parts[f"checkpoints/{named.name}/{SET_ASIDE}*: what --start-over has set aside, which you may delete"] = aside
        add(f"checkpoints/{named.name}: the checkpoints of --name {named.name}", named, aside)
    for run in run_directories(home / "runs"):
        is_offered = is_an_offer(read_record(run))
        add(f"runs/{run.name}: what this run has left to restore" if is_offered else "runs: records and results", run)
    for name in ("tensorboard", "compile-cache", "restart"):
        add(name, home / name)
    largest = sorted((pair for pair in parts.items() if pair[1] > 0), key=lambda pair: -pair[1])[:_MOST_LINES]
    whole = f"{size(sum(parts.values()))} in {home}, and {size(shutil.disk_usage(home).free)} free"
    return [whole, *(f"{size(room)} in {words}" for words, room in largest)]
