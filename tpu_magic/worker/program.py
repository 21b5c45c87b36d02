"""Runs the cell or script on one seat."""

import ast
import builtins
import contextlib
import io
import sys
from types import ModuleType
from typing import Any

from tpu_magic.protocol import board as b
from tpu_magic.protocol.job import Program
from tpu_magic.transfer.inputs import load_inputs
from tpu_magic.transfer.selection import Selection
from tpu_magic.worker.api import tpu
from tpu_magic.worker.delivery import Delivery
from tpu_magic.worker.failure import TimeUp
from tpu_magic.worker.output import display
from tpu_magic.worker.seat import Seat, current, seats
from tpu_magic.worker.shards import Shards


class _MainOfEachThread(ModuleType):
    """pickle finds a notebook class through sys.modules, and two cores in one process have one each."""

    def __getattribute__(self, name: str) -> Any:
        return getattr(current().module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(current().module, name, value)


def install_main() -> None:
    sys.modules["__main__"] = seats()[0].module if len(seats()) == 1 else _MainOfEachThread("__main__")


def _no_ipython() -> None:
    raise NameError("get_ipython, and so `!command` and `%magic`, is not available on the cores")


class LoadedProgram:
    """A cell whose inputs are in the seat's namespace."""

    def __init__(self, seat: Seat) -> None:
        self._seat, program = seat, seat.cell.program
        self._namespace = vars(seat.module)
        self._namespace["__builtins__"] = builtins
        if program.argv is None:
            self._namespace.update(tpu=tpu, display=display, get_ipython=_no_ipython)
        else:
            self._namespace["__file__"] = program.filename
        received = load_inputs(seat.inputs, self._namespace)
        # The cell never reads these. That one is gone afterwards shows that its `del` was reached.
        self._namespace.update(dict.fromkeys(seat.cell.results.deletable - self._namespace.keys(), object()))
        if seat.cell.results.folder:
            seat.state(Delivery).expect(Selection(self._namespace, received, seat.cell.results))
        self._last_value: Any = None

    def run(self) -> None:
        statements, last = _compile(self._seat.cell.program)
        try:
            exec(statements, self._namespace)
            if last:
                self._last_value = eval(last, self._namespace)
        except TimeUp:
            pass
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise

    def deliver(self) -> None:
        # A worker's exit closes no file, and in a notebook nobody closes one.
        for value in list(self._namespace.values()):
            if issubclass(type(value), io.IOBase):
                with contextlib.suppress(OSError, ValueError):
                    value.flush()
        seat = self._seat
        if seat.cell.results.only_in_a_rescue and not seat.slot[b.ORDER]:
            return
        if seat.rank != 0:
            return seat.state(Shards).post()
        seat.state(Delivery).deliver()
        with contextlib.suppress(Exception):  # a broken __repr__ must not cost the results
            if self._last_value is not None:
                display(self._last_value)
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                display(*map(pyplot.figure, pyplot.get_fignums()))


def _compile(program: Program) -> tuple[Any, Any]:
    """The code, and apart from it a cell's closing expression, whose value a notebook shows."""
    tree, last = ast.parse(program.source, program.filename), None
    shows_value = program.argv is None and not program.source.rstrip().endswith(";")
    if shows_value and tree.body and isinstance(final := tree.body[-1], ast.Expr):
        tree.body.pop()
        last = compile(ast.Expression(final.value), program.filename, "eval", program.flags, dont_inherit=True)
    return compile(tree, program.filename, "exec", program.flags, dont_inherit=True), last
