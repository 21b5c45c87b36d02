"""Defines a fault in a notebook, and the edit that mends it."""

import ast
from dataclasses import dataclass

from tpu_magic.check.cells import CodeCell
from tpu_magic.diagnosis.catalogue import Diagnosis


@dataclass(frozen=True)
class Edit:
    """Replaces a stretch of a cell with `text`. Lines count from 1, and columns are characters."""

    start: tuple[int, int]
    end: tuple[int, int]
    text: str
    needs_import: str = ""
    # What to tell the user, where no finding does.
    note: str = ""


@dataclass(frozen=True)
class Finding:
    """Describes a fault at one line, with the edit that mends it if there is a safe one."""

    cell: int
    line: int
    diagnosis: Diagnosis
    edit: Edit | None = None

    def as_json(self) -> dict[str, object]:
        found = self.diagnosis
        return {"code": found.code, "message": found.message, "fix": found.fix, "cell": self.cell, "line": self.line}

    def __str__(self) -> str:
        found = self.diagnosis
        return f"Cell {self.cell}, line {self.line} ({found.code}): {found.message}\n  Fix: {found.fix}"


def replacing(cell: CodeCell, node: ast.expr | ast.stmt | ast.keyword, text: str, needs_import: str = "") -> Edit:
    def position(line: int, byte: int) -> tuple[int, int]:
        return line, len(cell.lines[line - 1].encode(errors="replace")[:byte].decode(errors="replace"))

    end = position(node.end_lineno or node.lineno, node.end_col_offset or 0)
    return Edit(position(node.lineno, node.col_offset), end, text, needs_import)


def dropping(cell: CodeCell, statement: ast.stmt) -> Edit:
    edit = replacing(cell, statement, "pass")
    if cell.lines[edit.end[0] - 1][edit.end[1] :].lstrip().startswith(";"):
        return edit
    return Edit(edit.start, edit.end, f"{'pass  ' if statement.col_offset else ''}# {ast.unparse(statement)}")
