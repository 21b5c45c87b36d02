"""The values of a past map, from the records of its items."""

from collections.abc import Callable, Mapping
from typing import Any

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import BadUsage, RunError
from tpu_magic.protocol.job import RETURN_VALUE
from tpu_magic.record.results import Results
from tpu_magic.record.store import ITEMS, RESULTS, Record, read_record, run_directories


def map_results(record: Record, errors: Mapping[int, Exception], unmask: Callable[[Results], object]) -> list[Any]:
    """A value or an exception for each item. `errors` are those that this kernel still has."""
    items = sorted(map(read_record, run_directories(record.directory / ITEMS)), key=lambda item: item.started)
    if not items:
        raise BadUsage(f"map {record.id} has no results: no item was started, or they have been pruned.")
    newest = {int(item.settings["item"]): item for item in items if not item.damage}
    return [errors.get(at) or _outcome(newest.get(at), unmask) for at in range(int(record.settings["items"]))]


def _outcome(item: Record | None, unmask: Callable[[Results], object]) -> Any:
    if item is None:
        return RunError(finding("stopped", "The item was never started."))
    if item.diagnosis or item.status == "killed":
        return RunError(item.diagnosis or finding("stopped", "The kernel died while the item ran."))
    try:
        unmask(results := Results.read(item.directory / RESULTS))
        return results[RETURN_VALUE]
    except Exception as error:  # whatever the objects' own methods raise
        return RunError(finding("results-left", f"The value of run {item.id} cannot be loaded: {error!r}"))
