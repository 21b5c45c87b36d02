"""Exports a run's record as one notebook, to attach to a bug report."""

import os
import re
from dataclasses import replace
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from tpu_magic.check.files import read_notebook, write_text
from tpu_magic.errors import BadUsage
from tpu_magic.masking import Masker, secret_values
from tpu_magic.protocol.frames import without_variables
from tpu_magic.record.store import Record
from tpu_magic.views.history import headline, saved_charts, sections, shortened
from tpu_magic.views.html import panel

_MARK = "tpu_magic_report"


def export_report(record: Record, records: list[Record], path: Path, with_output: bool) -> str:
    _check_target(path)
    diagnoses = "\n\n".join(map(str, filter(None, [record.diagnosis, *record.warnings]))) or "None."
    texts = {
        "Outcome": headline(record),
        "Diagnosis": diagnoses,
        **sections(record, records, with_numbers=False, with_output=with_output),
    }
    texts = {title: without_variables(text) for title, text in texts.items()}
    code = {"Definitions that the cell used": "\n\n\n".join(record.definitions.values()), "The cell": record.code}
    masked = Masker(secret_values(os.environ))
    masked("\n".join([*texts.values(), *code.values()]))  # learns all secrets before any cell is made
    cells = [
        new_markdown_cell(
            "# tpu_magic run report\n\nSecrets are masked where they were recognised. Read it before you share it."
        )
    ]
    for title, text in texts.items():
        # Longer than any run of backticks in the text, so that nothing in it can become markup.
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
        cells.append(new_markdown_cell(f"## {title}\n\n{fence}text\n{shortened(masked(text))}\n{fence}"))
    if drawn := saved_charts(replace(record, traces={masked(name): own for name, own in record.traces.items()})):
        # An output, since Markdown would find its own markup in a metric's name.
        output = new_output("display_data", {"text/html": panel(drawn), "text/plain": "Charts, in HTML."})
        cells += [new_markdown_cell("## Curves"), new_code_cell("", outputs=[output])]
    for title, source in code.items():
        if source:
            cells += [new_markdown_cell(f"## {title}"), new_code_cell(masked(source))]
    notebook = new_notebook(cells=cells, metadata={_MARK: {"format": 1}, "language_info": {"name": "python"}})
    write_text(path, nbformat.writes(notebook))
    return f"Wrote a report of run {record.id} to {path}. Read it before you share it."


def _check_target(path: Path) -> None:
    if path.suffix != ".ipynb":
        raise BadUsage(f"the report is a notebook, so its name must end in .ipynb, unlike {path}.")
    try:
        is_free = not path.exists() or not path.stat().st_size or _MARK in read_notebook(path).get("metadata", {})
    except BadUsage:
        is_free = False
    if not is_free:
        raise BadUsage(f"{path} exists and is not an earlier report. Choose another name.")
