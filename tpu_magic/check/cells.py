"""Splits a cell into its Python and its shell commands, keeping line numbers."""

import ast
import re
import warnings
from dataclasses import dataclass, field

from tpu_magic.source.ipython_syntax import asks_for_help, command_in

_PYTHON_MAGICS = ("time", "timeit", "capture", "prun", "tpu_train")
_SHELL_MAGICS = ("bash", "sh", "shell", "script", "system")
_MOST_BAD_LINES = 200


@dataclass
class Command:
    """A shell line or a magic, which may go on over several lines."""

    first_line: int
    last_line: int
    text: str


@dataclass
class CodeCell:
    """One cell, split into its Python and its commands."""

    # From 1, counting cells of every kind.
    number: int
    # Without their endings.
    lines: list[str]
    magic: str = ""
    tree: ast.Module = field(default_factory=lambda: ast.Module([], []))
    commands: list[Command] = field(default_factory=list)
    # The first line that is neither Python nor IPython.
    unreadable: int = 0

    @property
    def is_shell(self) -> bool:
        return self.magic in _SHELL_MAGICS

    @property
    def is_watched(self) -> bool:
        return self.magic == "tpu_train"


def parse_code_cell(number: int, source: str) -> CodeCell:
    cell = CodeCell(number, re.split(r"\r\n|\r|\n", source))
    python = list(cell.lines)
    first = next((index for index, line in enumerate(python) if line.strip()), 0)
    if header := re.match(r"\s*%%(\w+)(.*)", python[first]):
        cell.magic, python[first] = header[1], ""
        if cell.is_shell:
            for index in range(first + 1, len(python)):
                if python[index].strip():
                    _take_command(cell, python, index, python[index])
        if cell.magic not in _PYTHON_MAGICS and not (cell.magic == "writefile" and header[2].strip().endswith(".py")):
            return cell
    # Python says which lines are not Python. Guessing would take a `%` inside a string or bracket for a magic.
    for _ in range(min(len(python), _MOST_BAD_LINES) + 1):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                cell.tree = ast.parse("\n".join(python))
            break
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            _set_aside(cell, python, min(getattr(error, "lineno", None) or 1, len(python)) - 1)
    return cell


def _set_aside(cell: CodeCell, python: list[str], index: int) -> None:
    line = python[index]
    indent = line[: len(line) - len(line.lstrip())]
    if timed := re.match(r"(\s*)(%time(?:it)?\s+)(?=\w)", line):
        python[index] = timed[1] + "0;".ljust(len(timed[2])) + line[timed.end() :]  # columns stay as they were
    elif (command := command_in(line)) is not None:
        _take_command(cell, python, index, command)
        python[index] = indent + "pass"
    else:
        if not asks_for_help(line):
            cell.unreadable = cell.unreadable or index + 1
        stand_in = indent + ("if 1:" if line.rstrip().endswith(":") else "pass")
        python[index] = stand_in if line != stand_in else ""


def _take_command(cell: CodeCell, python: list[str], index: int, text: str) -> None:
    last = index
    while text.endswith("\\") and last + 1 < len(python):
        last += 1
        text, python[last] = f"{text[:-1]} {python[last].strip()}", ""
    if text := re.sub(r"(^|\s)#.*", "", text).strip():
        cell.commands.append(Command(index + 1, last + 1, text))
