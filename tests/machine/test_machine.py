import errno
import json
import math
import os
import signal
import subprocess
import sys

import pytest
from command_line import tpu_magic
from harness import is_alive
from made_up_tpu import make_tpu

from tpu_magic.errors import BadUsage, SetupError
from tpu_magic.limits import Limits
from tpu_magic.machine.chips import find_chips
from tpu_magic.machine.holders import check_access
from tpu_magic.machine.layout import choose_device, layout_for
from tpu_magic.machine.processes import MARKER, new_marker
from tpu_magic.protocol.job import Layout
from tpu_magic.run.session import Session

V5E = Layout("tpu", 8, 1, "v5e")


@pytest.mark.parametrize(
    ("device", "count", "subsystem", "expected"),
    [
        ("0x0027", 4, "0x004e", Layout("tpu", 4, 2, "v2")),
        ("0x0027", 4, "0x004f", Layout("tpu", 4, 2, "v3")),
        ("0x005e", 4, "", Layout("tpu", 4, 1, "v4")),
        ("0x0063", 8, "", V5E),
        ("0x0062", 4, "", Layout("tpu", 4, 1, "v5p")),
        ("0x006f", 1, "", Layout("tpu", 1, 1, "v6e")),
    ],
)
def test_chips_are_found_on_pci(tmp_path, device, count, subsystem, expected):
    nodes = make_tpu(tmp_path, device, count, subsystem)
    chips = find_chips(tmp_path)
    assert list(chips.nodes) == nodes and choose_device("auto", chips, {}) == expected


@pytest.mark.parametrize(
    ("device", "environment", "said"),
    [
        ("auto", {"KAGGLE_KERNEL_RUN_TYPE": "Batch", "COLAB_RELEASE_TAG": "x"}, "Settings > Accelerator"),
        ("auto", {"COLAB_RELEASE_TAG": "x"}, "Change runtime type"),
        ("tpu", {}, "TPU VM"),
    ],
)
def test_no_tpu(device, environment, said):
    with pytest.raises(SetupError, match=f"(?s)no-tpu.*{said}"):
        choose_device(device, None, environment)
    assert choose_device("auto", None, {"KAGGLE_USERNAME": "x"}) == Layout("cpu", 8)


@pytest.mark.parametrize(
    "environment", [{"TPU_WORKER_HOSTNAMES": "a,b"}, {"TPU_HOST_BOUNDS": "2,2,1"}, {"TPU_ACCELERATOR_TYPE": "v6e-16"}]
)
def test_one_host_of_a_pod(tmp_path, environment):
    make_tpu(tmp_path, "0x006f", 4)
    with pytest.raises(SetupError, match="multi-host"):
        choose_device("auto", find_chips(tmp_path), environment)


def test_a_tpu_takes_one_core_or_all():
    assert (layout_for(V5E, (1, 1)).cores, layout_for(V5E, (4, 2))) == (1, V5E)
    with pytest.raises(BadUsage, match="1 or 8"):
        layout_for(V5E, (4, 1))


@pytest.fixture
def hold(tmp_path):
    node, started = make_tpu(tmp_path)[2], []

    def start(marker=None):
        with open(node) as file:
            environment = {MARKER: marker} if marker else {}
            started.append(
                subprocess.Popen([sys.executable, "-c", "__import__('time').sleep(999)"], stdin=file, env=environment)
            )
        return started[-1].pid

    yield start
    for process in started:
        process.kill()
        process.wait()


def session_on(root):
    session = Session()
    session.chips, session.limits = find_chips(root), Limits(handover=0)
    return session


@pytest.mark.parametrize(
    ("marker", "said"), [(None, "time.*sleep"), (new_marker(), "Another notebook")], ids=["stranger", "live"]
)
def test_a_holder_that_is_not_our_stray_is_named_and_left(tmp_path, hold, marker, said):
    pid = hold(marker)
    with pytest.raises(SetupError, match=f"(?s)device-busy.*{said}") as error:
        session_on(tmp_path).wait_for_chips(lambda: False)
    assert f"pid {pid}" in str(error.value) and is_alive(pid)


def test_a_retry_waits_for_chips_that_are_slow_to_be_released(tmp_path, hold):
    pid, looks = hold(None), []

    def release_at_the_third_look():
        looks.append(None)
        if len(looks) == 3:
            os.kill(pid, signal.SIGKILL)
        return 0

    session_on(tmp_path).wait_for_chips(release_at_the_third_look, were_ours=True)
    assert len(looks) >= 3


def busy_for(looks, monkeypatch):
    """As the driver does while it tears down a killed process's chips."""
    real, refusals = os.open, []

    def open_unless_busy(path, *args, **kwargs):
        if "/dev/vfio/" in str(path) and len(refusals) < looks:
            refusals.append(path)
            raise OSError(errno.EBUSY, "Device or resource busy")
        return real(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", open_unless_busy)
    return refusals


def test_a_run_waits_for_chips_that_are_busy_although_nobody_has_them_open(tmp_path, monkeypatch):
    make_tpu(tmp_path)
    session, refusals = session_on(tmp_path), busy_for(5, monkeypatch)
    session.wait_for_chips(lambda: False)
    assert len(refusals) == 5
    busy_for(math.inf, monkeypatch)
    session.limits = Limits(teardown=0)
    with pytest.raises(SetupError, match="device-busy.*no process that we can see"):
        session.wait_for_chips(lambda: False)


@pytest.mark.parametrize(("device", "count", "given"), [("0x0063", 8, 1), ("0x006f", 8, 4), ("0x005e", 4, 2)])
def test_a_container_has_the_chips_that_it_was_given(tmp_path, device, count, given):
    nodes = make_tpu(tmp_path, device, count)
    for node in nodes[:-given]:
        node.unlink()
    chips = find_chips(tmp_path)
    assert (chips.count, list(chips.nodes), check_access(chips)) == (given, nodes[-given:], None)
    assert choose_device("auto", chips, {}).is_part_of_a_host
    for node in nodes[-given:]:
        node.unlink()
    assert check_access(find_chips(tmp_path)).code == "device-permission"


def test_doctor_shows_the_limits_under_which_libtpu_cannot_start(tmp_path):
    make_tpu(tmp_path)
    command = f"ulimit -l 64 -v {2**26}; exec {sys.executable} -m tpu_magic doctor --root {tmp_path}"
    report = subprocess.run(["bash", "-c", command], capture_output=True, text=True, cwd=tmp_path).stdout
    assert "(memlock) 64 KiB, address space 64 GiB" in report.replace(".0", "") and "memlock=-1" in report


def test_the_stray_of_a_dead_kernel_is_reaped(tmp_path, hold):
    pid = hold(f"{os.getpid()}.1:same-pid-but-another-start")
    session_on(tmp_path).wait_for_chips(lambda: False)
    assert not is_alive(pid)


def test_permission(tmp_path, monkeypatch):
    make_tpu(tmp_path)
    assert check_access(find_chips(tmp_path)) is None
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may open anything
    assert check_access(find_chips(tmp_path)).code == "device-permission"


def test_doctor(tmp_path, hold):
    assert tpu_magic("doctor", "--root", tmp_path / "sys", cwd=tmp_path).returncode == 0
    assert tpu_magic("doctor", "--root", "nowhere", cwd=tmp_path).returncode == 2
    pid = hold()
    result = tpu_magic("doctor", "--json", "--root", tmp_path, cwd=tmp_path, XRT_TPU_CONFIG="x")
    findings = {finding["code"]: finding for finding in json.loads(result.stdout)["findings"]}
    assert result.returncode == 1 and findings.keys() >= {"device-busy", "legacy-xrt"}
    assert f"kill {pid}" in findings["device-busy"]["fix"] and is_alive(pid)


def test_a_dry_run_for_the_tpu_prints_the_plan(tmp_path, capsys):
    from tpu_magic.options import SetupOptions
    from tpu_magic.setup.setup import Setup
    from tpu_magic.views.checklist import Checklist

    make_tpu(tmp_path)
    session = Session(tmp_path)
    Setup(session, SetupOptions(dry_run=True), Checklist()).run()
    output = capsys.readouterr().out
    assert "8 cores of a TPU v5e" in output and "Dry run" in output and not session.is_set_up
