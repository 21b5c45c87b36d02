"""Odd surroundings and large cells."""

import os
import subprocess
import sys

import pytest


def test_loader_workers_under_a_long_temporary_folder(kernel):
    folder = kernel.directory / ("t" * 100)
    folder.mkdir()
    kernel.run(f"os.environ['TMPDIR'] = {str(folder)!r}")
    kernel.run("%%tpu_train\ntotal = sum(int(x.sum()) for x in DataLoader(torch.arange(8), 2, num_workers=1))")
    assert kernel.value("total") == 28


@pytest.mark.parametrize("free", [0, 12, 30])
def test_few_descriptors_are_refused_and_none_stays_open(kernel, free):
    kernel.run(f"""import resource, tpu_magic
before, limits = sorted(map(int, os.listdir("/proc/self/fd"))), resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (len(before) + {free}, limits[1]))
try:
    get_ipython().run_cell_magic("tpu_train", "", "x = 1")
except tpu_magic.RunError as error:
    code = error.diagnosis.code
finally:
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
opened = len(os.listdir("/proc/self/fd")) - len(before)""")
    assert kernel.value("code, opened") == ("too-many-files", 0)


@pytest.mark.parametrize("flags", ["", "--keep --mode cores"])
def test_names_and_keys_that_are_no_text(keeper, flags):
    keeper.run("globals()[7] = 1")
    try:
        keeper.run(f"""%%tpu_train --name a {flags}
globals()[5], seen = 3, []
for epoch in tpu.epochs(2, key=os.fsdecode(b"caf\\xe9"), seen=seen, maximize="score"):
    seen.append(epoch), tpu.log(score=epoch)
""")
        assert keeper.value("seen") == [0, 1]
    finally:
        keeper.run("del globals()[7]")


def test_a_reader_that_leaves_early_gets_no_traceback():
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run(
        [sys.executable, "-m", "tpu_magic", "explain"], input=b"Killed", stdout=write, stderr=subprocess.PIPE
    )
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")
