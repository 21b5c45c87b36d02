"""`tpu-magic check`: the faults of a notebook, and a migrated copy of it."""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_magic.check.cells import CodeCell, parse_code_cell
from tpu_magic.check.code import CodeChecker
from tpu_magic.check.files import source_of, write_text
from tpu_magic.check.findings import Edit, Finding
from tpu_magic.check.recipes import check_commands, installs_torch, removal
from tpu_magic.errors import BadUsage

_SETUP = ["%load_ext tpu_magic\n", "%tpu_setup"]


@dataclass
class Checked:
    """A notebook's cells, and what is wrong in them."""

    cells: list[CodeCell]
    findings: list[Finding]

    @property
    def notes(self) -> list[str]:
        unreadable = (cell for cell in self.cells if cell.unreadable)
        return [
            f"Cell {c.number}, line {c.unreadable} is not valid Python, so it was checked only in part."
            for c in unreadable
        ]


def check_notebook(notebook: dict[str, Any]) -> Checked:
    numbered = enumerate(notebook["cells"], start=1)
    cells = [parse_code_cell(number, source_of(cell)) for number, cell in numbered if cell.get("cell_type") == "code"]
    found = {
        (f.cell, f.line, f.diagnosis.message, f.edit): f for f in (*check_commands(cells), *CodeChecker(cells).check())
    }
    return Checked(cells, sorted(found.values(), key=lambda finding: (finding.cell, finding.line)))


def migrate(notebook: dict[str, Any], checked: Checked, original: Path, target: Path) -> list[str]:
    """Writes the copy, and returns what needs a person. Their cell numbers are the copy's."""
    if target.exists() and target.samefile(original):
        raise BadUsage(f"--fix would overwrite {original} itself. Give another name for the copy.")
    migrated, checker = copy.deepcopy(notebook), CodeChecker(checked.cells)
    for cell in checked.cells:
        edits = {finding.edit for finding in checked.findings if finding.cell == cell.number and finding.edit}
        edits.update(removal(cell, command) for command in cell.commands if installs_torch(command))
        lines = _edited(cell, edits)
        if checker.launches(cell) and _can_be_watched(lines, cell):
            lines = ["%%tpu_train", *(line for line in lines if not line.strip().startswith("%%time"))]
        if lines != cell.lines:
            _set_source(migrated["cells"][cell.number - 1], lines)
    if not any(command.text.startswith("tpu_setup") for cell in checked.cells for command in cell.commands):
        _add_setup(migrated, checked.cells)
    write_text(target, json.dumps(migrated, indent=1, ensure_ascii=False))
    again = check_notebook(migrated)
    checker = CodeChecker(again.cells)
    unwatched = [cell.number for cell in again.cells if not cell.is_watched and checker.launches(cell)]
    return [
        *map(str, again.findings),
        *(f"Cell {n} launches training: move its magics and shell lines out, and add %%tpu_train." for n in unwatched),
        *again.notes,
    ]


def _can_be_watched(lines: list[str], cell: CodeCell) -> bool:
    rest = parse_code_cell(0, "\n".join(lines))
    has_magics = rest.commands or any(re.match(r"\s*%time", line) for line in lines)
    return cell.magic in ("", "time") and not has_magics and not rest.unreadable


def _edited(cell: CodeCell, edits: set[Edit]) -> list[str]:
    lines, edited_from = list(cell.lines), (len(cell.lines) + 1, 0)
    for edit in sorted(edits, key=lambda edit: (edit.end, -edit.start[0], -edit.start[1]), reverse=True):
        if edit.end <= edited_from:  # one inside a statement that was dropped is moot
            (first, start), (last, end), edited_from = edit.start, edit.end, edit.start
            lines[first - 1 : last] = (lines[first - 1][:start] + edit.text + lines[last - 1][end:]).split("\n")
    must_lead = (i for i, line in enumerate(lines, 1) if line.lstrip().startswith(("%%", "from __future__", "#@title")))
    top = max(must_lead, default=0)
    lines[top:top] = sorted({edit.needs_import for edit in edits} - {"", *lines})
    return lines


def _set_source(cell: dict[str, Any], lines: list[str]) -> None:
    ending = "\r\n" if "\r\n" in source_of(cell) else "\n"
    pieces = [line + ending for line in lines[:-1]] + [line for line in lines[-1:] if line]
    cell["source"] = pieces if isinstance(cell["source"], list) else "".join(pieces)


def _add_setup(notebook: dict[str, Any], cells: list[CodeCell]) -> None:
    setup: dict[str, Any] = {
        "cell_type": "code",
        "execution_count": None,
        "metadata": {},
        "outputs": [],
        "source": _SETUP,
    }
    if notebook.get("nbformat_minor", 0) >= 5:
        setup["id"] = "tpu-magic-setup"
    notebook["cells"].insert(cells[0].number - 1 if cells else len(notebook["cells"]), setup)
