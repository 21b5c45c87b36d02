"""Keeps the records, results and unnamed checkpoints of past runs within bounds.

An "offer" is what a run has left that only the disk has, such as a failed run's weights. See `is_an_offer`.
"""

import functools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tpu_magic.checkpoints.files import all_checkpoints, link_checkpoint
from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.machine.files import folder_size
from tpu_magic.machine.processes import is_alive
from tpu_magic.record.store import CHECKPOINTS, ITEMS, MANIFEST, RESULTS, Record, read_record, run_directories
from tpu_magic.units import GIB, size

MOST_RUNS, MOST_BYTES = 50, GIB
MOST_RESULTS = 20
# A checkpoint of a --name, among the results that get their weights from it.
OWN_CHECKPOINT = "checkpoint.pt"
# Of the room that the disk would have without them: for what only the disk has, and for the other results.
_SHARE_FOR_OFFERS, _SHARE_FOR_RESULTS = 0.5, 0.25
_BULK = (RESULTS, CHECKPOINTS, ITEMS)


def prune(newest: Path, most_runs: int = MOST_RUNS, most_bytes: int = MOST_BYTES) -> list[str]:
    """Removes old records and results, and returns a notice for each offer that is lost.

    Named checkpoints live in another folder, and are left alone.
    """
    others = [directory for directory in run_directories(newest.parent) if directory != newest]
    notices = list(_prune_results([newest, *others]))
    for count, directory in enumerate(others, start=2):
        own = sum(path.stat().st_size for path in directory.iterdir() if path.is_file())
        own += folder_size(directory / "replaced")
        if count <= most_runs and own <= most_bytes:
            most_bytes -= own
        elif not _has_bulk(directory) and read_record(directory).status != "running":
            shutil.rmtree(directory, ignore_errors=True)
    return notices


def _has_bulk(directory: Path) -> bool:
    return any((directory / name).is_dir() for name in _BULK)


def _prune_results(directories: list[Path]) -> Iterator[str]:
    """Removes the oldest results.

    Successes never push out what a failed run or map has left, which the notebook lacks.
    """
    records = [read_record(directory) for directory in directories if _has_bulk(directory)]
    records.sort(key=lambda record: (record.directory == directories[0], record.id[:15], record.started), reverse=True)
    sizes = {record.id: _bulk_size(record) for record in records}
    room: float = shutil.disk_usage(directories[0]).free + sum(sizes.values())
    offers = {record.id: record for record in records if is_an_offer(record)}
    having = [record for record in records if record.has_results]
    latest = {record.owner: record.id for record in reversed(having) if is_alive(record.owner)}
    spared = {*latest.values(), *(record.id for record in having[:1]), *list(offers)[:1]}
    for tier, most, share in (
        (list(offers.values()), MOST_RUNS, _SHARE_FOR_OFFERS),
        ([record for record in records if record.id not in offers], MOST_RESULTS, _SHARE_FOR_RESULTS),
    ):
        left = room * share
        for count, record in enumerate(tier, start=1):
            if record.id in spared or record.status == "running":
                continue
            if count <= most and sizes[record.id] <= left:
                left -= sizes[record.id]
                continue
            for name in _BULK:
                shutil.rmtree(record.directory / name, ignore_errors=True)
            if record.id in offers:
                yield f"What the failed run {record.id} had left ({size(sizes[record.id])}) is removed, to make room."
        room -= room * share - left


def is_an_offer(record: Record) -> bool:
    """Says whether the run has left something to restore.

    That is checkpoints, or if the run did not succeed, a model or a map's items.
    """
    if record.status == "succeeded" and not all_checkpoints(record.directory / CHECKPOINTS):
        return False
    if record.is_a_map or all_checkpoints(record.directory / CHECKPOINTS):
        return True
    entries = _manifest(record.directory).get("entries", ())
    return any(entry.get("has_model") or entry.get("role") in ("trained", "model") for entry in entries)


def _manifest(directory: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((directory / RESULTS / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _bulk_size(record: Record) -> int:
    of_items = folder_size if record.status == "running" else _size_when_over
    own = folder_size(record.directory / RESULTS) + folder_size(record.directory / CHECKPOINTS)
    return own + of_items(record.directory / ITEMS)


# A map may have 10,000 items.
_size_when_over = functools.lru_cache(maxsize=256)(folder_size)


def secure_offers(runs: Path, named: Path) -> None:
    """Links each checkpoint in `named` into the results that need it, before a run moves or replaces it."""
    for directory in run_directories(runs):
        source, own = Path(_manifest(directory).get("checkpoint", "")), directory / RESULTS / OWN_CHECKPOINT
        if source.is_relative_to(named) and not own.exists():
            try:
                link_checkpoint(source, own)
            except FileNotFoundError:
                continue
            except OSError as error:
                message = (
                    f"{source} has the weights of run {directory.name}, and could not be copied: {error.strerror}."
                )
                raise RunError(finding("checkpoint-failed", message)) from None
