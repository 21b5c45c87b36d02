import re


def test_the_ram_limit_warns_and_then_stops_naming_the_workers(kernel):
    _, found = kernel.fail("""%%tpu_train --mode cores --ram-limit 2GiB
hoard = []
def load(_):
    if len(hoard) < 50:
        hoard.append(np.ones(2**21))
    time.sleep(0.2)
for _ in DataLoader(range(10**6), num_workers=3, collate_fn=load):
    pass
""")
    assert found.code == "host-oom" and "2 × 3 loader workers" in found.message
    assert re.match(r"num_workers=[012] would fit", found.fix) and "ram-pressure" in kernel.warnings()


def test_a_kill_by_the_system_is_recognised_and_the_next_is_forestalled(kernel):
    # A real one cannot be provoked safely, so the system's count of them comes from a made-up tree.
    (kernel.directory / "proc").mkdir()
    (kernel.directory / "proc/meminfo").write_text("MemTotal: 9000000 kB\nMemFree: 8000000 kB\n")
    (kernel.directory / "proc/vmstat").write_text("oom_kill 0\n")
    kernel.run("""
import pathlib
from tpu_magic.machine.memory import MemoryGauge
real, MemoryGauge.__init__.__defaults__ = MemoryGauge.__init__.__defaults__, (pathlib.Path.cwd(),)
""")
    cell = kernel.attempt("""%%tpu_train
if tpu.rank == 1:
    pathlib.Path("proc/vmstat").write_text("oom_kill 1")
    os.kill(os.getpid(), signal.SIGKILL)
""")
    killed = kernel.diagnosis()
    cell = kernel.start("%%tpu_train\ntime.sleep(999)")
    kernel.until(lambda: "of 8.6 GiB" in kernel.dashboard, during=cell)
    for free, expected in ((900000, lambda: "ram-pressure" in kernel.dashboard), (1000, lambda: cell.reply)):
        (kernel.directory / "new").write_text(f"MemTotal: 9000000 kB\nMemFree: {free} kB\n")
        (kernel.directory / "new").rename(kernel.directory / "proc/meminfo")
        kernel.until(expected, during=cell)
    kernel.finish(cell)
    kernel.run("MemoryGauge.__init__.__defaults__ = real")
    assert (killed.code, killed.cores) == ("host-oom", [1]) and "The system ran out of RAM" in killed.message
    assert "stopped to save the kernel" in kernel.diagnosis().message
