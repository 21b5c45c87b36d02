"""Runs the cell or script on one seat."""

import ast
import builtins
import contextlib
import io
import sys
from types import ModuleType
from typing import Any

from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.protocol.job import Program
from tpu_magic.transfer.carried import Carried, SharedObjects
from tpu_magic.transfer.inputs import load_inputs
from tpu_magic.transfer.leads import find_leads
from tpu_magic.transfer.models import is_model
from tpu_magic.transfer.parcel import Parcel
from tpu_magic.transfer.selection import Selection
from tpu_magic.transfer.store import is_users
from tpu_magic.worker.api import tpu
from tpu_magic.worker.checksums import send_checksums
from tpu_magic.worker.cuda.mixing import mixing
from tpu_magic.worker.cuda.variables import DeviceVariables
from tpu_magic.worker.delivery import Delivery
from tpu_magic.worker.failure import TimeUp
from tpu_magic.worker.output import display
from tpu_magic.worker.seat import OpenFile, Seat, current, seats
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


class Parcels:
    """The inputs of a core's cells, for as long as its variables have data in them."""

    is_lasting = True

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._open: list[tuple[Parcel, OpenFile]] = []

    def open_newest(self) -> Parcel:
        file = self._seat.shared.files[0]
        self._open.append((Parcel(file.fd), file))
        return self._open[-1][0]

    def is_written(self, buffer: memoryview) -> bool | None:
        """None also for one that has been: an earlier cell may have done that, so its bytes must be compared."""
        return False if any(parcel.is_written(buffer) is False for parcel, _ in self._open) else None

    def release_unused(self) -> None:
        self._open = [pair for pair in self._open if not pair[0].release()]


class LoadedProgram:
    """A cell whose inputs are in the seat's namespace."""

    def __init__(self, seat: Seat) -> None:
        self._seat, program, rules, sequel = seat, seat.cell.program, seat.cell.results, seat.cell.sequel
        self._namespace = namespace = vars(seat.module)
        namespace["__builtins__"] = builtins
        if program.argv is None:
            namespace.update({"tpu": tpu, "display": display, "get_ipython": _no_ipython, **namespace})
        else:
            namespace["__file__"] = program.filename
        parcels, runtime, shared = seat.state(Parcels), seat.runtime, seat.state(SharedObjects)
        received = load_inputs(
            parcels.open_newest(), namespace, shared.table.get, lambda model: runtime.replicate(model, 1)
        )
        for name in sequel.outdated - received.values.keys() if sequel else ():
            namespace.pop(name, None)
        # The cell never reads these. That one is gone afterwards shows that its `del` was reached.
        self._placeholders = dict.fromkeys(rules.deletable - namespace.keys(), object())
        namespace.update(self._placeholders)
        self._used = {*received.values, *(sequel.reached if sequel else ())}
        self._shared_keys = [*received.shared, *(sequel.objects if sequel else ())]
        shared.forget(sequel.unshared if sequel else frozenset())
        shared.begin_cell(received.shared, namespace, sequel.assigned - self._used if sequel else ())
        self._selection: Selection | None = None
        if rules.folder:
            carried = (
                Carried(namespace, received, sequel, shared, parcels.is_written, runtime.revision) if sequel else None
            )
            self._selection = Selection(namespace, received, rules, carried)
            seat.state(Delivery).expect(self._selection)
        self._last_value: Any = None

    def ending(self) -> e.CellEnded:
        """For the kernel, which follows the variables of kept cores."""
        namespace = self._namespace
        self._seat.state(DeviceVariables).to_the_host()
        for name, placeholder in self._placeholders.items():
            if namespace.get(name) is placeholder:
                del namespace[name]
        bound = frozenset(filter(is_users, self._selection.bound() if self._selection else ()))
        seat, shared, names = self._seat, self._seat.state(SharedObjects), (bound | self._used) & namespace.keys()
        shared.add_new({name: namespace[name] for name in names}, self._shared_keys, seat.cell.run_id)
        leads = find_leads(namespace, names, shared.keys_by_id()) if seat.rank == 0 else {}
        self._selection = self._last_value = None  # a traceback may hold this object
        if seat.rank == 0:  # it has given its results, and its objects are the ones that count
            seat.state(Delivery).let_go()
        return e.CellEnded(frozenset(namespace), bound, leads, shared.promise())

    def run(self) -> None:
        statements, last = _compile(self._seat.cell.program)
        seat, devices = self._seat, self._seat.state(DeviceVariables)
        devices.to_the_tpu()
        is_single = seat.job.mode == "single"
        if is_single and devices.fell_on_the_cpu:
            devices.move_models(self._used)
        try:
            with mixing(seat, is_needed=is_single or devices.fell_on_the_cpu):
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
        if self._selection and seat.world_size > 1:
            made = self._selection.bound() | {name for name in self._used if is_model(self._namespace.get(name))}
            values = {name: self._namespace[name] for name in made if is_users(name)}
            seat.fuses.call("comparing the results", send_checksums, seat, values)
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
