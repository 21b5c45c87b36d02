import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from harness import is_alive, tagged, until

from tpu_magic.hosts.local.host import LocalHost
from tpu_magic.limits import Limits
from tpu_magic.machine.processes import MARKER, strays

# Each core starts loader workers, and a daemon that has left its session and cleared its environment.
FAMILY = """%%tpu_train --cores 2
import os, subprocess, time, torch
batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2))
daemon = subprocess.check_output(["sh", "-c", "setsid sleep 999 >/dev/null 2>&1 & echo $!"], env={})
with open(f"tmp{tpu.rank}", "wb") as file:
    file.write(daemon)
os.rename(f"tmp{tpu.rank}", f"daemon{tpu.rank}")
while not os.path.exists("go"):
    time.sleep(0.01)
"""


def start_family(kernel, ending=""):
    cell = kernel.start(FAMILY + ending)
    files = [kernel.directory / f"daemon{rank}" for rank in range(2)]
    kernel.until(lambda: all(file.exists() for file in files), during=cell)
    pids = [int(file.read_text()) for file in files] + [process.pid for process in kernel.workers()]
    assert len(pids) == 2 + 1 + 2 + 4 and all(map(is_alive, pids))
    return cell, pids


def footprint(kernel):
    processes = (psutil.Process(kernel.pid), kernel.launcher())
    maps = [mapping.path for process in processes for mapping in process.memory_maps() if "memfd" in mapping.path]
    return [process.num_fds() for process in processes], maps


@pytest.mark.parametrize("ending", ["success", "failure", "interrupt", "interrupts"])
def test_nothing_is_left_after(kernel, ending):
    kernel.run("%%tpu_train\npass")
    before = footprint(kernel)
    cell, pids = start_family(kernel, "1 / 0" if ending == "failure" else "result = torch.ones(10**6)")
    if ending.startswith("interrupt"):
        for _ in range(1 if ending == "interrupt" else 2):
            kernel.manager.interrupt_kernel()
    else:
        (kernel.directory / "go").touch()
    kernel.finish(cell)
    assert cell.ename == {"success": None, "failure": "RunError"}.get(ending, "KeyboardInterrupt")
    assert not any(map(is_alive, pids)) and footprint(kernel) == before
    assert kernel.last("run.status") == {"success": "succeeded", "failure": "failed"}.get(ending, "stopped")


def start_replacing_children(kernel, flags):
    cell = kernel.start(f"""%%tpu_train {flags}
import subprocess
while True:
    subprocess.run(["sh", "-c", "touch up; exec sleep 999"])
    open("went on", "w")
""")
    kernel.until((kernel.directory / "up").exists, during=cell)
    return cell


@pytest.mark.parametrize("flags", ["--cores 2", "--cores 1", "--mode once"])
def test_an_interrupted_cell_does_not_go_on_when_its_children_die(kernel, flags):
    cell, launcher = start_replacing_children(kernel, flags), kernel.launcher()
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell).ename == "KeyboardInterrupt" and kernel.launcher() == launcher
    assert not (kernel.directory / "went on").exists()


@pytest.mark.heavy
def test_an_orphaned_cell_does_not_go_on_when_its_children_die(new_kernel):
    kernel = new_kernel()
    kernel.run("%tpu_setup --device cpu --cores 1")
    start_replacing_children(kernel, "")
    launcher = kernel.launcher()
    os.kill(kernel.pid, signal.SIGSTOP)  # so that the job is on its own
    launcher.kill()
    until(lambda: not kernel.workers(), "the workers to end")
    assert not (kernel.directory / "went on").exists()


def test_nothing_is_left_after_the_launcher_is_killed(kernel):
    cell, pids = start_family(kernel)
    kernel.launcher().kill()
    kernel.finish(cell)
    assert not any(map(is_alive, pids))
    assert "starts the cores was killed by SIGKILL" in kernel.diagnosis().message
    # The next run needs a new launcher, which gives time to interrupt it as it starts.
    cell = kernel.start("%%tpu_train\npass")
    launcher = kernel.until(kernel.launcher, during=cell)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell).ename == "KeyboardInterrupt" and not is_alive(launcher.pid)
    kernel.run("%%tpu_train\nagain = 1")
    assert kernel.value("again") == 1


@pytest.mark.parametrize(
    "ending",
    [
        "kill",
        *(pytest.param(own, marks=pytest.mark.heavy) for own in ("restart", "kill both", "kill both in mid clean-up")),
    ],
)
def test_nothing_outlives_the_kernel(new_kernel, ending):
    kernel = new_kernel()
    kernel.run("%tpu_setup --device cpu --cores 1")
    _, pids = start_family(kernel)
    pids.append(kernel.launcher().pid)
    if ending == "restart":
        kernel.restart()
    else:
        if ending == "kill both in mid clean-up":
            launcher = kernel.launcher()
            for process in (launcher, *launcher.children()):
                process.suspend()
        for pid in [kernel.pid, *(pids[-1:] if "both" in ending else [])]:
            os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(is_alive, pids)), "the workers to end", 60)
    expected = [kernel.pid] if ending == "restart" else []
    until(lambda: [process.pid for process in tagged(kernel.tag)] == expected, "whoever ended them to end", 60)


@pytest.mark.parametrize("flags", ["--cores 2", "--cores 2x2", "--cores 1", "--mode once"])
def test_workers_exit_as_python_does_with_hooks_run_and_pools_closed(kernel, flags):
    cell = kernel.run(f"""%%tpu_train {flags}
import atexit, concurrent.futures, joblib
atexit.register(print, "the hook ran")
if tpu.is_master:  # joblib cannot start its pool from two threads at once
    pool = concurrent.futures.ProcessPoolExecutor(1)
    sizes = [pool.submit(abs, -1).result(), *joblib.Parallel(2)([joblib.delayed(abs)(-2)])]
""")
    assert kernel.value("sizes") == [1, 2] and kernel.warnings() == {}
    assert "the hook ran" in cell.stdout


@pytest.mark.parametrize("ending", ["pass", "1 / 0", "unsendable", "print('up'); time.sleep(999)"])
def test_deleting_the_data_frees_it_however_the_run_ended(kernel, ending):
    kernel.run("import gc, weakref\ndata, unsendable = np.ones(10**6), threading.Lock()\nheld = weakref.ref(data)")
    cell = kernel.start(f"%%tpu_train\nlen(data)\n{ending}")
    if "sleep" in ending:
        kernel.until(lambda: "up" in cell.stdout, during=cell)
        kernel.manager.interrupt_kernel()
    assert (kernel.finish(cell).status == "ok") == (ending == "pass")
    kernel.run("del data\ngc.collect();")
    assert kernel.value("held() is None")


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), signal.SIGKILL)", "1 / 0", "pass"])
def test_a_run_leaves_no_temporary_files_but_those_that_a_success_has_kept(kernel, ending):
    kernel.attempt(f"""%%tpu_train
import multiprocessing.util, tempfile
list(DataLoader(torch.ones(4), num_workers=1))
if tpu.rank == 0:
    made = tempfile.mkdtemp(), multiprocessing.util.get_temp_dir(), tempfile.gettempdir()
    open("made", "w").write(" ".join(made))
    {ending}
""")
    own, sockets, shared = map(Path, (kernel.directory / "made").read_text().split())
    assert str(shared) == kernel.value("__import__('tempfile').gettempdir()") and own.parent.parent == shared
    assert not sockets.exists() and own.parent.exists() == own.exists() == (ending == "pass")
    shutil.rmtree(own.parent, ignore_errors=True)


@pytest.mark.parametrize("is_late", [False, True])
def test_a_stray_is_ended_with_the_programs_that_it_started(monkeypatch, is_late):
    """A late one is not in the first look, as when its kernel dies during the clean-up after another."""
    command = ["sh", "-c", "env -i sh -c 'echo $$; exec sleep 999' & wait"]
    with (
        subprocess.Popen(["sleep", "999"]) as earlier,
        subprocess.Popen(command, env={MARKER: "0.0:dead"}, stdout=subprocess.PIPE) as stray,
    ):
        program = stray.stdout.readline()  # empty if another test's setup has come first
        looks = [[psutil.Process(earlier.pid)]] * is_late
        monkeypatch.setattr("tpu_magic.hosts.local.host.strays", lambda: looks.pop() if looks else strays())
        LocalHost(None).end_strays(Limits())
        earlier.kill()
    until(lambda: not (program and is_alive(int(program))), "the program to end")
