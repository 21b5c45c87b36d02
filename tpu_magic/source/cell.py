"""Turns the text of a cell into Python, or says why it cannot run, as when a line needs IPython."""

from __future__ import annotations
import __future__

import ast
import linecache
import os
import re
import textwrap

from tpu_magic.errors import BadUsage
from tpu_magic.protocol.job import Program

_COMMAND = re.compile(
    r"(?:[\w.,\s]+=\s*)?[!%]+\s*(.*)|((?:pip3?|conda|ls|cd|env) +(?![=(,.:]\s|[=(]|[-+*/|]=|if |and |or |in ).*)"
)


def command_in(line: str) -> str | None:
    """Returns the text of the line's `!command` or `%magic`, also of the usual ones typed without the sign."""
    match = _COMMAND.fullmatch(line.lstrip())
    return match and (match[1] or match[2] or "")


def asks_for_help(line: str) -> bool:
    return line.strip().startswith("?") or line.strip().endswith("?")


def cell_program(label: str, cell: str, shell_flags: int) -> Program:
    if re.match(r"(\s*\n)?[ \t]+\S", cell):  # IPython lets a pasted block keep its indentation
        cell = textwrap.dedent(cell)
    # The magic's own line counts, so that line numbers are those of the editor.
    name = f"<{label}, tpu_train {os.urandom(2).hex()}>"
    return Program(name, "\n" + cell, flags=shell_flags & __future__.annotations.compiler_flag)


def parse_cell(program: Program) -> ast.Module:
    try:
        # Compiling finds more than parsing does, such as a `return` outside a function.
        compile(program.source, program.filename, "exec", dont_inherit=True)
    except SyntaxError as error:
        line = linecache.getline(program.filename, error.lineno or 0).strip()
        if line.startswith("%%") and not line.startswith("%%tpu_train"):
            raise BadUsage(f"line {error.lineno} (`{line}`) is a cell magic. Put it above %%tpu_train.") from None
        if command_in(line) is not None or asks_for_help(line):
            raise BadUsage(
                f"line {error.lineno} (`{line}`) needs IPython, which the cores do not run. Move it to a "
                "cell of its own, or use plain Python, such as subprocess.run() or time.perf_counter()."
            ) from None
        raise
    tree = ast.parse(program.source)
    if not tree.body:
        raise BadUsage("the cell is empty. Put the training code on the lines below %%tpu_train.")
    return tree
