"""`%tpu_runs` and `tpu-magic runs`."""

from pathlib import Path

from tpu_magic.record.store import all_records, pick
from tpu_magic.views import history


def show_runs(wanted: str | None, export: str | None) -> history.Bundle:
    records = all_records()
    if export:
        from tpu_magic.views.bug_report import export_report  # nbformat is slow to import

        return {"text/plain": export_report(pick(records, wanted), records, Path(export).expanduser())}
    return history.in_full(pick(records, wanted), records) if wanted else history.table(records)
