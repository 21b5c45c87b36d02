"""Runs a core's cells: one, or on kept cores one after another.

For each cell, the core loads the inputs, runs the code, waits for the device, makes the last checks and sends the
results. Start with `run_cells`.
"""

import ast
import builtins
import contextlib
import io
import os
import select
import sys
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from tpu_magic.machine.processes import proportional_size
from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.protocol.frames import is_library
from tpu_magic.protocol.job import RETURN_VALUE, Program
from tpu_magic.transfer.kept.baseline import KeptBaseline, SharedObjects
from tpu_magic.transfer.kept.referenced_names import find_referenced_names
from tpu_magic.transfer.models import is_model
from tpu_magic.transfer.pickle_file import PickleFile
from tpu_magic.transfer.to_cores.pack import load_inputs
from tpu_magic.transfer.to_notebook.manifest import is_users
from tpu_magic.transfer.to_notebook.selection import Selection
from tpu_magic.worker.api import tpu
from tpu_magic.worker.checkpointing.background_writer import BackgroundWriter
from tpu_magic.worker.checkpointing.series import Series
from tpu_magic.worker.checks.checksums import send_checksums
from tpu_magic.worker.checks.missing_patches import check_imported_libraries
from tpu_magic.worker.checks.spoiled_run import FiniteWatch, GradientWatch
from tpu_magic.worker.commands import Commands
from tpu_magic.worker.core import Core, OpenFile, current, local_cores, set_local_cores
from tpu_magic.worker.cuda.mixing import mixing
from tpu_magic.worker.cuda.variables import DeviceVariables
from tpu_magic.worker.debugging.debugger import Debugger
from tpu_magic.worker.notebook_settings import follow_the_notebook
from tpu_magic.worker.reporting.exceptions import TimeUp, report_failure
from tpu_magic.worker.reporting.heartbeat import count_compiles_from_here, publish_compiles, publish_graphs
from tpu_magic.worker.reporting.output import display, redirect
from tpu_magic.worker.reporting.secrets import KnownSecrets
from tpu_magic.worker.results import ResultSender, Shards
from tpu_magic.worker.speed.buckets import Buckets
from tpu_magic.worker.speed.recording import Recompiles
from tpu_magic.worker.training.seeding import seed_at_the_start


class _MainOfEachThread(ModuleType):
    """Stands for the `__main__` of the calling thread's core.

    pickle finds a notebook class through sys.modules, and two cores in one process have one each.
    """

    def __getattribute__(self, name: str) -> Any:
        return getattr(current().module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(current().module, name, value)


def install_main() -> None:
    sys.modules["__main__"] = local_cores()[0].module if len(local_cores()) == 1 else _MainOfEachThread("__main__")


def _no_ipython() -> None:
    raise NameError("get_ipython, and so `!command` and `%magic`, is not available on the cores")


class InputFiles:
    """Keeps the input files of a core's cells open for as long as its variables have data in them."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._open: list[tuple[PickleFile, OpenFile]] = []

    def open_newest(self) -> PickleFile:
        file = self._core.context.files[0]
        self._open.append((PickleFile(file.fd), file))
        return self._open[-1][0]

    def is_written(self, buffer: memoryview) -> bool | None:
        """Returns False for a buffer that was never written to, and otherwise None.

        An earlier cell may have done the writing, so the bytes must then be compared.
        """
        return False if any(pickle_file.is_written(buffer) is False for pickle_file, _ in self._open) else None

    def release_unused(self) -> None:
        self._open = [pair for pair in self._open if not pair[0].release()]


class LoadedProgram:
    """Loads a cell's inputs into the core's namespace, runs the cell, and sends its results."""

    def __init__(self, core: Core) -> None:
        self._core, program, rules, kept_update = core, core.cell.program, core.cell.results, core.cell.kept_update
        self._namespace = namespace = vars(core.module)
        namespace["__builtins__"] = builtins
        if program.argv is None:
            namespace.update({"tpu": tpu, "display": display, "get_ipython": _no_ipython, **namespace})
        else:
            namespace["__file__"] = program.filename
        input_files, runtime, shared = core.lasting_state(InputFiles), core.runtime, core.lasting_state(SharedObjects)
        received = load_inputs(
            input_files.open_newest(), namespace, shared.table.get, lambda model: runtime.replicate(model, 1)
        )
        for name in kept_update.outdated - received.values.keys() if kept_update else ():
            namespace.pop(name, None)
        # The cell never reads these. If one is gone afterwards, its `del` was reached.
        self._placeholders = dict.fromkeys(rules.deletable - namespace.keys(), object())
        namespace.update(self._placeholders)
        self._used = {*received.values, *(kept_update.reached if kept_update else ())}
        self._shared_keys = [*received.shared, *(kept_update.objects if kept_update else ())]
        shared.forget(kept_update.unshared if kept_update else frozenset())
        shared.begin_cell(received.shared, namespace, kept_update.assigned - self._used if kept_update else ())
        self._selection: Selection | None = None
        if rules.folder:
            kept_baseline = (
                KeptBaseline(namespace, received, kept_update, shared, input_files.is_written, runtime.revision)
                if kept_update
                else None
            )
            self._selection = Selection(namespace, received, rules, kept_baseline)
            core.state(ResultSender).expect(self._selection)
        self._last_value: Any = None

    def ending(self) -> e.CellEnded:
        """Returns the event from which the kernel learns what variables a kept core has after the cell."""
        namespace = self._namespace
        self._core.state(DeviceVariables).to_the_host()
        for name, placeholder in self._placeholders.items():
            if namespace.get(name) is placeholder:
                del namespace[name]
        bound = frozenset(filter(is_users, self._selection.bound() if self._selection else ()))
        core, shared, names = (
            self._core,
            self._core.lasting_state(SharedObjects),
            (bound | self._used) & namespace.keys(),
        )
        shared.add_new({name: namespace[name] for name in names}, self._shared_keys, core.cell.run_id)
        referenced = find_referenced_names(namespace, names, shared.keys_by_id()) if core.rank == 0 else {}
        self._selection = self._last_value = None  # a traceback may hold this object
        if core.rank == 0:  # it has sent its results, and its objects are the ones that count
            core.state(ResultSender).let_go()
        return e.CellEnded(frozenset(namespace), bound, referenced, shared.promise())

    def run(self) -> None:
        statements, last = _compile(self._core.cell.program)
        core, devices = self._core, self._core.state(DeviceVariables)
        devices.to_the_tpu()
        is_single = core.job.mode == "single"
        if is_single and devices.fell_on_the_cpu:
            devices.move_models(self._used)
        try:
            with mixing(core, is_needed=is_single or devices.fell_on_the_cpu):
                exec(statements, self._namespace)
                if last:
                    self._last_value = eval(last, self._namespace)
        except TimeUp:
            pass
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise

    def send_results(self) -> None:
        # A worker's exit closes no file, and in a notebook nobody closes one.
        for value in list(self._namespace.values()):
            if issubclass(type(value), io.IOBase):
                with contextlib.suppress(OSError, ValueError):
                    value.flush()
        core = self._core
        if core.cell.results.only_in_a_rescue and not core.slot[c.COMMAND]:
            return
        if self._selection and core.world_size > 1:
            made = self._selection.bound() | {name for name in self._used if is_model(self._namespace.get(name))}
            values = {name: self._namespace[name] for name in made if is_users(name)}
            core.fault_guard.call("comparing the results", send_checksums, core, values, self._selection.baseline)
        if core.rank != 0:
            return core.lasting_state(Shards).post()
        core.state(ResultSender).send_results()
        with contextlib.suppress(Exception):  # a broken __repr__ must not cost the results
            if self._last_value is not None:
                display(self._last_value)
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                display(*map(pyplot.figure, pyplot.get_fignums()))


def _compile(program: Program) -> tuple[Any, Any]:
    """Returns the code, and apart from it a cell's closing expression, whose value a notebook shows."""
    tree, last = ast.parse(program.source, program.filename), None
    shows_value = program.argv is None and not program.source.rstrip().endswith(";")
    if shows_value and tree.body and isinstance(final := tree.body[-1], ast.Expr):
        tree.body.pop()
        last = compile(ast.Expression(final.value), program.filename, "eval", program.flags, dont_inherit=True)
    return compile(tree, program.filename, "exec", program.flags, dont_inherit=True), last


def take_over_process(cores: list[Core]) -> None:
    """Makes this process belong to these cores, with their output streams and their `__main__`."""
    set_local_cores(cores)
    for core in reversed(cores):
        core.bind_thread()
    redirect(cores[0].streams)
    install_main()


def run_user_code(
    core: Core, run: Callable[[], None], send_results: Callable[[], None], job_process: Core | None = None
) -> None:
    """Runs the user's code on a core, and concludes. `job_process` is passed if the cell has spawned this core."""
    check_imported_libraries(core)
    seed_at_the_start(core, job_process)
    # Starting together keeps one core from drawing random numbers while its sibling thread still seeds.
    if core.exchange:
        core.slot[c.WAIT] = c.IN_COLLECTIVE
        core.exchange.barrier(core.place, range(core.exchange.cores))
        core.slot[c.WAIT] = c.NOT_WAITING
    core.enter(c.Stage.RUNNING)
    if core.runtime.is_lazy:
        core.state(Recompiles).start()
    try:
        run()
    finally:
        core.state(Recompiles).stop()
        core.state(Debugger).detach()
    core.enter(c.Stage.RETURNED)
    if core.slot[c.STAYS]:
        core.state(Commands).disarm()
    conclude(core, send_results)


def conclude(core: Core, send_results: Callable[[], None]) -> None:
    """Waits for the device and for a checkpoint that is being written, makes the last checks, and sends the results."""
    # On every core: the last step's collective is still pending, and core 0 cannot finish it alone.
    core.runtime.finish(core)
    core.state(BackgroundWriter).wait()
    core.state(Series).close()
    core.scalars.publish()
    if not core.last_error:
        core.fault_guard.call("checking the gradients", core.state(GradientWatch).close)
        core.state(FiniteWatch).close()
    publish_compiles(core)
    publish_graphs(core)
    if core.slot[c.STEPS] or not core.is_job_process or core.job.mode != "once":
        core.state(Buckets).close()
    core.fault_guard.call("looking for secrets", core.lasting_state(KnownSecrets).search)
    if not core.cell.kept_update:  # it takes longer the more there is, and the host has been looking by then
        core.emit(e.RamUsed(proportional_size(os.getpid())))
    send_results()
    core.enter(c.Stage.DONE)


class EditedModules:
    """Tells the user when kept cores run an old version of a module.

    Reloading it for them would leave the objects of its old classes unfit to come back.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        # By name: the spec, which a reload replaces, and the file's time.
        self._loaded: dict[str, tuple[Any, int]] = {}

    def _modules(self) -> Iterator[tuple[str, Any, int]]:
        for name, module in list(sys.modules.items()) if self._core.rank == 0 else ():
            spec = vars(module).get("__spec__") if type(module) is type(sys) else None
            if spec and spec.has_location and not is_library(spec.origin) and os.path.exists(spec.origin):
                yield name, spec, os.stat(spec.origin).st_mtime_ns

    def note(self) -> None:
        """Records, after a cell, the file time of each module that it has imported or reloaded."""
        for name, spec, edited_at in self._modules():
            if name not in self._loaded or self._loaded[name][0] is not spec:
                self._loaded[name] = (spec, edited_at)

    def tell(self) -> None:
        """Names, before a cell, each module whose file has changed since it was imported."""
        for name, (spec, edited_at) in self._loaded.items():
            if os.path.exists(spec.origin) and os.stat(spec.origin).st_mtime_ns != edited_at:
                self._core.notify(
                    f"{os.path.basename(spec.origin)} has changed since the kept cores imported it. To run the new "
                    f"code, call `importlib.reload({name})` in the cell, or add `--new-cores`."
                )


def run_cells(core: Core) -> None:
    while not core.cell.is_last:
        core.emit(_run_and_stay(core))
        _wait_for_the_others(core)
        core.state(ResultSender).let_go()
        if core.rank:
            core.lasting_state(SharedObjects).promise()
        core.lasting_state(InputFiles).release_unused()
        if not core.context.receive_cell():
            return
        core.begin_cell()
        count_compiles_from_here(core)
    core.slot[c.STAYS] = 0
    program = _load(core)
    run_user_code(core, program.run, program.send_results)


def _wait_for_the_others(core: Core) -> None:
    """Waits until all cores are done. If one of them fails or hangs, the rescue may take this core's results."""
    while not core.context.is_idle() and not select.select([core.context.channels.cells], [], [], 0.02)[0]:
        pass


def _load(core: Core) -> LoadedProgram:
    core.enter(c.Stage.LOADING)
    if kept_update := core.cell.kept_update:
        follow_the_notebook(kept_update.process_changes)
        core.fault_guard.call("looking for edited modules", core.lasting_state(EditedModules).tell)
    return LoadedProgram(core)


def _run_and_stay(core: Core) -> e.CellEnded:
    core.slot[c.STAYS], pid, program = 1, os.getpid(), None
    commands = core.state(Commands)
    core.before_call.append(commands.before_call)
    try:
        program = _load(core)
        run_user_code(core, program.run, program.send_results)
    except BaseException as error:
        if os.getpid() != pid:  # a fork of the user's
            raise
        report_failure(core, error, commands.disarm)
    if core.slot[c.STAGE] == c.Stage.FAILED:
        while core.slot[c.COMMAND] != c.RESYNC:  # or the kernel ends this process
            time.sleep(0.005)
        core.enter(c.Stage.RETURNED)
        conclude(core, core.lasting_state(Shards).post if core.rank else commands.send_all)
    core.fault_guard.call("looking for edited modules", core.lasting_state(EditedModules).note)
    if core.cell.program.is_call:
        vars(core.module).pop(RETURN_VALUE, None)
    return program.ending() if program else e.CellEnded(frozenset(vars(core.module)))
