import ast
import subprocess
import sys
from pathlib import Path

import pytest
from harness import clean_environment

PACKAGE = Path(__file__).parents[2] / "tpu_magic"
PURE = """diagnosis/rules diagnosis/catalogue setup/plan setup/builds setup/environment setup/choose transfer/names
    watch/verdict watch/ledger watch/ram_guard watch/pace watch/lines watch/snapshot run/alarm run/retries""".split()
KERNEL_SIDE = ("run", "watch", "views", "kernel", "record", "notebook", "session", "magics")


def imports(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    return names


def offenders(paths, *forbidden):
    prefixes = tuple(f"{name}." for name in forbidden)
    return [(path.name, name) for path in paths for name in imports(path) if f"{name}.".startswith(prefixes)]


def test_only_xla_imports_torch_xla():
    assert offenders((path for path in PACKAGE.rglob("*.py") if path.parent.name != "xla"), "torch_xla") == []


@pytest.mark.parametrize("folder", ["worker", "wire", "xla", "transfer"])
def test_workers_import_no_ipython_and_nothing_of_the_kernels_side(folder):
    ours = (f"tpu_magic.{name}" for name in KERNEL_SIDE)
    assert offenders((PACKAGE / folder).glob("*.py"), "IPython", "ipywidgets", *ours) == []


def test_views_see_no_processes():
    live = (
        "watch.sampler",
        "watch.tree",
        "wire.channels",
        "wire.board",
        "run.attempt",
        "run.launcher",
        "session",
        "worker",
    )
    assert offenders((PACKAGE / "views").glob("*.py"), "psutil", *(f"tpu_magic.{name}" for name in live)) == []


def test_pure_modules_have_no_clock_and_no_io():
    assert offenders((PACKAGE / f"{name}.py" for name in PURE), "time", "os", "pathlib", "subprocess", "psutil") == []


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("tpu_magic.magics, tpu_magic.cli, tpu_magic.kernel.commands", ["torch", "torch_xla", "numpy"]),
        ("tpu_magic.worker.launcher, tpu_magic.worker.job", ["IPython", "tpu_magic.xla.virtual"]),
    ],
)
def test_what_importing_really_loads(modules, absent):
    script = f"import sys, {modules}; print([name for name in {absent} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", script], env=clean_environment(), text=True) == "[]\n"
