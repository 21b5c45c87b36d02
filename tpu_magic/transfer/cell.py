"""Turns the text of a cell into Python, or says why it cannot run."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Callable

from tpu_magic.errors import BadUsage
from tpu_magic.wire.job import Program


def parse_cell(program: Program, transform: Callable[[str], str]) -> ast.Module:
    """`transform` is IPython's translation of its own syntax into Python."""
    try:
        # Compiling finds more than parsing does, such as a `return` outside a function.
        compile(program.source, program.filename, "exec", dont_inherit=True)
    except SyntaxError as error:
        line = linecache.getline(program.filename, error.lineno or 0).strip()
        if _is_ipython_syntax(line, transform):
            raise BadUsage(
                f"line {error.lineno} (`{line}`) needs IPython, which the cores do not run. Move it to a "
                "cell of its own, or use plain Python, such as subprocess.run() or time.perf_counter()."
            ) from None
        raise
    tree = ast.parse(program.source)
    if not tree.body:
        raise BadUsage("the cell is empty. Put the training code on the lines below %%tpu_train.")
    return tree


def _is_ipython_syntax(line: str, transform: Callable[[str], str]) -> bool:
    return bool(line) and "get_ipython()" not in line and "get_ipython()" in transform(line)
