import contextlib
import itertools

import pytest
from cluster import Cluster
from harness import HAS_TORCH_TPU, PLAIN_IMPORTS, SESSION, Kernel, until

_numbers = itertools.count()


@pytest.fixture(scope="session")
def hidden(tmp_path_factory):
    """The hosts cannot see what the notebook has in here."""
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="session")
def cluster(hidden):
    with contextlib.closing(Cluster(hidden)) as started:
        yield started


@pytest.fixture
def folder(hidden):
    (made := hidden / str(next(_numbers))).mkdir()
    return made


def _start(cluster, folder):
    kernel = Kernel(folder, **cluster.credentials)
    # The first magic arms the guard, without which TorchTPU ends a kernel that imports torch.
    kernel.run(f"%load_ext tpu_magic\n{'%tpu_doctor' * HAS_TORCH_TPU}\n{PLAIN_IMPORTS}")
    kernel.setup = f"%tpu_setup --ray {cluster.address} --device cpu --cores 2"
    return kernel


@pytest.fixture(scope="session")
def _lasting(cluster, hidden):
    with contextlib.closing(_start(cluster, hidden)) as kernel:
        yield kernel


@pytest.fixture
def pod(_lasting, cluster, folder):
    """A kernel that is set up with 2 hosts of 2 cores. Core 0 is on host 1 under torch_xla."""
    kernel, _lasting.directory = _lasting, folder
    cluster.wait_until_ray_knows()
    kernel.run(f"__import__('gc').freeze()\n%reset -f\n{PLAIN_IMPORTS}\nos.chdir({str(folder)!r})\n{kernel.setup}")
    yield kernel
    for cell in [cell for cell in kernel.cells.values() if not cell.reply]:
        kernel.manager.interrupt_kernel()
        kernel.finish(cell)
    kernel.run(f"{SESSION}.kept_cores.end()")
    until(lambda: not cluster.workers(), "the workers to end", 30)


@pytest.fixture
def newcomer(_lasting, cluster, folder):
    """A kernel that is not set up, and a slice that is free."""
    _lasting.run(f"{SESSION}.close()")
    cluster.wait_until_ray_knows()
    with contextlib.closing(_start(cluster, folder)) as kernel:
        yield kernel
    until(lambda: not cluster.ours(), "all our processes on the hosts to end", 45)
