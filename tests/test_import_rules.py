"""import-linter holds the layers. These are the rules that it cannot state."""

import ast
import subprocess
import sys

import pytest
from harness import ROOT, clean_environment


def imports(pattern):
    paths = sorted((ROOT / "tpu_magic").glob(pattern))
    assert paths, f"no file is named {pattern}"
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((path.name, f"{node.module}.{alias.name}") for alias in node.names)


def offenders(pattern, *forbidden):
    prefixes = tuple(f"{name}." for name in forbidden)
    return [(file, name) for file, name in imports(pattern) if f"{name}.".startswith(prefixes)]


def test_an_offender_would_be_found():
    assert ("runtime.py", "torch_xla") in offenders("backends/xla/*.py", "torch_xla")
    with pytest.raises(AssertionError):
        offenders("nowhere/*.py", "torch_xla")


@pytest.mark.parametrize(
    "folder", ["worker", "ipc", "protocol", "backends/xla", "backends/torch_tpu", "transfer", "checkpoints"]
)
def test_workers_import_no_shell_and_nothing_of_the_kernels_side(folder):
    ours = (f"tpu_magic.{name}" for name in ("setup", "run", "watch", "views", "ipython", "record", "check", "hosts"))
    found = offenders(f"{folder}/**/*.py", "IPython", "ipywidgets", *ours)
    # Each of these is imported on first use.
    debugger = {("core_pdb.py", "IPython"), ("core_pdb.py", "IPython.core.debugger.Pdb")}
    names = {name.rpartition(".")[2] for _, name in set(found) - debugger}
    assert names <= {"DisplayFormatter", "print_figure"}


@pytest.mark.parametrize("folder", ["views", "run", "setup"])
def test_nothing_above_the_host_sees_a_process(folder):
    live = ("psutil", "signal", "subprocess", "tpu_magic.ipc.channels.CounterFile", "tpu_magic.worker")
    assert offenders(f"{folder}/**/*.py", *live) == []
    # The lock on a --name asks whether the kernel that holds it lives.
    assert {file for file, _ in offenders(f"{folder}/**/*.py", "tpu_magic.machine.processes")} <= {
        "checkpoint_folder.py"
    }


@pytest.mark.parametrize(
    "name",
    "backends/xla/packages backends/xla/environment machine/layout source/names".split()
    + "backends/environment backends/torch_tpu/packages backends/torch_tpu/environment".split()
    + "protocol/snapshot install/plan".split(),
)
def test_pure_modules_have_no_clock_and_no_io(name):
    assert offenders(f"{name}.py", "time", "os", "pathlib", "subprocess", "psutil") == []


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("tpu_magic.ipython.magics, tpu_magic.cli, tpu_magic.ipython.commands", ["torch", "torch_xla", "numpy"]),
        ("tpu_magic.worker.launcher", ["torch", "numpy"]),
        ("tpu_magic.worker.launcher, tpu_magic.worker.job", ["IPython", "torch_xla"]),
        ("tpu_magic.backends.xla.runtime", ["IPython", "tpu_magic.backends.xla.virtual.plugin"]),
    ],
)
def test_what_importing_really_loads(modules, absent):
    script = f"import sys, {modules}; print([name for name in {absent} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], env=clean_environment(), text=True) == "[]\n"
