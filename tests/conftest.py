import os
import socket
import sys

import pytest
from harness import DEVICES, HAS_TORCH_TPU, IMPORTS, PLAIN_IMPORTS, SESSION, Kernel
from hypothesis import settings

os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_sessionstart():
    if HAS_TORCH_TPU and [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("TorchTPU may start only where loopback is the one network: use `make test-torch-tpu`.", 1)


@pytest.fixture(scope="session")
def shared_kernel(tmp_path_factory):
    """Importing torch twice takes longer than most tests, so they share a kernel."""
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    kernel.run(f"%load_ext tpu_magic\n{IMPORTS}\nos.at_first = dict(os.environ)")
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel, tmp_path):
    """Set up with 2 virtual cores, with the usual imports and no other names, in `tmp_path`."""
    yield from _as_new(shared_kernel, tmp_path, IMPORTS)


def _as_new(kernel, tmp_path, imports, ends_kept_cores=False):
    kernel.directory = tmp_path
    kernel.widgets.clear()  # libraries in earlier tests leave their progress bars open
    # %reset collects garbage, which takes half a second unless the libraries' objects are left out.
    kernel.run(f"__import__('gc').freeze()\n%reset -f\n{imports}\nos.chdir({str(tmp_path)!r})")
    kernel.run(f"{SESSION}.clock = time.monotonic\n{SESSION}.run_index.__init__(__import__('pathlib').Path.cwd())")
    kernel.set_limits()
    kernel.run("os.environ.clear()\nos.environ.update(os.at_first)\n%tpu_setup --device cpu --cores 2")
    kernel.drawn.clear()
    yield kernel
    running = [cell for cell in kernel.cells.values() if not cell.reply]
    if running:
        kernel.manager.interrupt_kernel()
        kernel.finish(running[-1])
    kernel.cells.clear()
    if ends_kept_cores:
        kernel.run(f"{SESSION}.kept_cores.end()")
    assert kernel.workers() == []


@pytest.fixture(scope="session", params=DEVICES)
def shared_on_each_device(request, tmp_path_factory):
    if request.param == "xla":
        yield request.getfixturevalue("shared_kernel"), "xla"
        return
    kernel = Kernel(tmp_path_factory.mktemp("kernel"), **DEVICES[request.param])
    kernel.run(f"%load_ext tpu_magic\n%tpu_doctor\n{PLAIN_IMPORTS}\nos.at_first = dict(os.environ)")
    yield kernel, request.param
    kernel.close()


@pytest.fixture
def either(shared_on_each_device, tmp_path):
    """As `keeper`, on each device that this environment's backend has. Its name is `either.device`."""
    kernel, kernel.device = shared_on_each_device
    yield from _as_new(kernel, tmp_path, PLAIN_IMPORTS, ends_kept_cores=True)


@pytest.fixture
def keeper(kernel):
    """For tests that keep cores. Those are ended before the check for leftover processes."""
    yield kernel
    for cell in [cell for cell in kernel.cells.values() if not cell.reply]:
        kernel.manager.interrupt_kernel()
        kernel.finish(cell)
    kernel.run(f"{SESSION}.kept_cores.end()")


@pytest.fixture
def new_kernel(tmp_path):
    """Starts kernels with the extension loaded. Closing one checks that it leaves no process."""
    kernels = []

    def start(python=sys.executable, **settings):
        kernels.append(Kernel(tmp_path, python, **settings))
        kernels[-1].run("%load_ext tpu_magic")
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.close()
