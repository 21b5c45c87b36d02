"""A fault in a notebook, with the edit that mends it if there is a safe one."""

from dataclasses import dataclass

from tpu_magic.diagnosis.catalogue import Diagnosis


@dataclass(frozen=True)
class Edit:
    """Lines count from 1 and columns are characters."""

    start: tuple[int, int]
    end: tuple[int, int]
    text: str
    needs_import: str = ""


@dataclass(frozen=True)
class Finding:
    """A fault at one line, with the edit that mends it if there is one."""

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
