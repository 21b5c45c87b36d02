"""What `Host` and `Runtime` promise to a CoreGroup. Each pair of host and backend must pass these."""

import os
import sys
import uuid

import pytest
from harness import HAS_TORCH_TPU, TAG, clean_environment, tagged

from tpu_magic.backends.torch_tpu.profile import TorchTpuProfile
from tpu_magic.backends.xla.profile import XlaProfile
from tpu_magic.hosts.local.host import LocalHost
from tpu_magic.ipc.channels import memory_file
from tpu_magic.options import RunOptions
from tpu_magic.protocol.frames import Sources
from tpu_magic.protocol.job import Cell, Job, Layout, Program
from tpu_magic.run.core_group import CoreGroup
from tpu_magic.watch.monitor import Monitor


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    profile, tag = TorchTpuProfile() if HAS_TORCH_TPU else XlaProfile(), uuid.uuid4().hex
    host, folder = LocalHost(profile), str(tmp_path_factory.mktemp("job"))

    def start_group(mode, layout):
        job = Job(mode, layout, folder, sys.path, profile.environment(clean_environment(**{TAG: tag}), layout))
        output = {}

        def note(decision):
            for rank, data in decision.output:
                output[rank] = output.get(rank, b"") + data

        group = CoreGroup(host, job)
        return group, group.opened(note), output

    yield start_group
    assert [process.ppid() for process in tagged(tag)] == [os.getpid()]  # only the launcher
    host.close()
    assert tagged(tag) == []


def run(group, source, is_last=False):
    cell = Cell(Program("<cell>", source), Sources({"<cell>": ("Cell", source)}), is_last=is_last)
    with open(memory_file("inputs"), "rb") as inputs:
        return group.run(cell, inputs, Monitor(group.job, cell, RunOptions(), group.job.clock()), lambda: 0)


@pytest.mark.parametrize(
    ("mode", "layout", "expected"),
    [
        ("cores", Layout("cpu", 2), {0: b"[1.0, 2.0]\n", 1: b"[1.0, 2.0]\n"}),
        ("cores", Layout("cpu", 1, 2), {0: b"[1.0, 2.0]\n", 1: b"[1.0, 2.0]\n"}),
        ("once", Layout("cpu", 2), {None: b"[1.0]\n"}),
        *[("spmd", Layout("cpu", 2), {0: b"[1.0]\n"})] * (not HAS_TORCH_TPU),
    ],
)
def test_a_second_cell_finds_each_cores_own_variables(start, mode, layout, expected):
    group, opened, output = start(mode, layout)
    with opened:
        first = run(group, "import torch\nmine = torch.tensor(tpu.rank + 1.0).to(tpu.device)")
        assert (first.status, group.state) == ("succeeded", "idle")
        second = run(group, "print(tpu.gather(mine.item()))", is_last=True)
        assert second.status == "succeeded", second.diagnosis
    last_lines = {rank: data.splitlines(keepends=True)[-1] for rank, data in output.items()}
    assert (last_lines, group.state) == (expected, "stopped")


def test_a_failure_breaks_the_group(start):
    group, opened, _ = start("cores", Layout("cpu", 2))
    with opened:
        cause = run(group, "1 / (1 - tpu.rank)\ntpu.gather(0)").diagnosis
        assert (cause.code, cause.cores, group.state) == ("user-error", [1], "broken")
        with pytest.raises(RuntimeError, match="broken cannot submit"):
            run(group, "pass")
