"""Abuses one kernel with random faults, each followed by a good run, and checks that nothing builds up."""

from __future__ import annotations

import argparse
import contextlib
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from harness import IMPORTS, Kernel

from tpu_magic.units import MIB

CELL = """%%tpu_train --on-hang stop
batches = iter(DataLoader(range(9), num_workers=1))
tpu.gather(None)
reduced = xm.all_reduce("sum", torch.ones(1).to(tpu.device))
if tpu.rank == {rank}:
    {fault}
torch_xla.sync()
total = sum(tpu.gather(tpu.rank + int(payload[0])))
"""
# The line, and the status and code that it must give.
FAULTS = {
    "success": ("pass", "succeeded", None),
    "exception": ("1 / 0", "failed", "user-error"),
    "segfault": ("__import__('ctypes').string_at(0)", "failed", "core-crashed"),
    "SIGKILL": ("os.kill(os.getpid(), signal.SIGKILL)", "failed", "core-crashed"),
    "SIGSTOP": ("os.kill(os.getpid(), signal.SIGSTOP)", "hung", "stall"),
    "deadlock": ("xm.rendezvous('alone')", "hung", "collective-mismatch"),
    "lone read": ("reduced.item()", "hung", "collective-mismatch"),
    "lone save": ("torch.save(reduced / 4, 'lone.pt')", "hung", "collective-mismatch"),
    "other shape": ("reduced = xm.all_reduce('sum', reduced.expand(3))", "hung", "collective-mismatch"),
    "chatter": ("threading.Thread(target=chatter, daemon=True).start(); time.sleep(999)", "hung", "stall"),
    "polling": ("while True: torch_xla.sync(); print('waiting'); time.sleep(0.2)", "hung", "stall"),
    "Interrupt": ("time.sleep(999)", "stopped", "stopped"),
    "launcher killed": ("print('now'); time.sleep(999)", "failed", "core-crashed"),
}
KEPT_CELL = """%%tpu_train --on-hang stop
rank = {rank}
{fault}
"""
# The code, and whether the cores must survive it.
KEPT_FAULTS = {
    "typo": ("tpu.gather(0); mdoel", True),
    "exception on one": ("tpu.gather(0); 1 / (tpu.rank - rank)", True),
    "Interrupt": (
        "print('now')\nwhile True: xm.all_reduce('sum', torch.ones(1).to(tpu.device)); torch_xla.sync()",
        True,
    ),
    "exception before a collective": ("1 / (tpu.rank - rank); tpu.gather(0)", False),
    "SIGKILL": ("if tpu.rank == rank: os.kill(os.getpid(), signal.SIGKILL)", False),
    "deadlock": ("if tpu.rank == rank: xm.rendezvous('alone')", False),
}
KEPT_TRAINING = """%%tpu_train --mode cores
for x in tpu.loader(rows, batch_size=4):
    model(x).sum().backward()
    tpu.step(optimizer)
"""
CHATTER = """
def chatter():
    while True:
        print("still here", time.time())
        tpu.log(time=time.time())
        time.sleep(0.1)
"""
CORES = 4
ALLOWED_GROWTH = 20 * MIB


def footprint(kernel: Kernel) -> tuple[dict[str, int], int]:
    process = psutil.Process(kernel.pid)
    kernel.run("__import__('gc').collect();")
    counts = {"descriptors": process.num_fds(), "threads": process.num_threads(), "widgets": len(kernel.widgets)}
    return counts, process.memory_info().rss


def cycle(kernel: Kernel, name: str, chance: random.Random) -> None:
    (fault, status, code), rank = FAULTS[name], chance.randrange(CORES)
    before = kernel.last("run and run.id")
    cell = kernel.start(CELL.format(rank=rank, fault=fault))
    if name == "Interrupt":
        kernel.until(lambda: cell.messages >= 2)  # the kernel ignores an interrupt until the cell has begun
        time.sleep(0.02 + chance.random() * 0.8)
        kernel.manager.interrupt_kernel()
    elif name == "launcher killed":
        kernel.until(lambda: "now" in cell.stdout, during=cell)
        kernel.launcher().kill()
    kernel.finish(cell)
    found = kernel.last("(run.status, run.diagnosis and run.diagnosis.code, run.diagnosis and run.diagnosis.cores)")
    if name == "Interrupt":
        early = kernel.last("run.id") == before or found[:2] == ("stopped", None)
        assert cell.ename == "KeyboardInterrupt" and (early or found[0] == "stopped"), (found, cell.text)
    else:
        cores = {"success": None, "launcher killed": []}.get(name, [rank])
        assert found == (status, code, cores), (name, found, cell.text)
    assert kernel.workers() == [], name
    kernel.run("total = None")
    kernel.run(CELL.format(rank=0, fault="pass"))
    assert kernel.value("total") == 10 and kernel.workers() == [], name
    kernel.cells.clear()
    kernel.drawn.clear()


def random_faults(kernel: Kernel, cycles: int, seed: int) -> None:
    chance = random.Random(seed)
    kernel.set_limits(mismatch=1, idle=2.5, doomed_rescuer=0.5, stuck_rescuer=1)
    kernel.run("payload = np.ones(10**6)" + CHATTER)
    # Each kind once before the baseline, so that imports and caches do not count as growth.
    names = [*FAULTS, *(chance.choice(list(FAULTS)) for _ in range(cycles - len(FAULTS)))]
    for number, name in enumerate(names, start=1):
        cycle(kernel, name, chance)
        if number == len(FAULTS):
            counts, ram = footprint(kernel)
        if number % 25 == 0:
            print(f"  {number} cycles", flush=True)
    counts_after, ram_after = footprint(kernel)
    print(f"{len(names)} cycles, all diagnosed rightly: {dict(Counter(names))}")
    print(f"Kernel: {counts} -> {counts_after}; RAM {(ram_after - ram) / MIB:+.1f} MiB")
    assert counts_after == counts and ram_after - ram < ALLOWED_GROWTH


def kept_faults(kernel: Kernel, cycles: int, seed: int) -> None:
    """After each fault the cores have kept their variables, or the next cell says that they are gone."""
    chance, fates = random.Random(seed), Counter[str]()
    for name in [*KEPT_FAULTS, *(chance.choice(list(KEPT_FAULTS)) for _ in range(cycles - len(KEPT_FAULTS)))]:
        if not kernel.workers():
            kernel.run("%%tpu_train --mode cores --keep\nticks = iter(range(10**6))")
        kernel.run("%%tpu_train --mode cores\nbefore = next(ticks)")
        fault, survives = KEPT_FAULTS[name]
        cell = kernel.start(KEPT_CELL.format(rank=chance.randrange(CORES), fault=fault))
        if name == "Interrupt":
            kernel.until(lambda cell=cell: "now" in cell.stdout, during=cell)
            time.sleep(chance.random() * 0.3)
            kernel.manager.interrupt_kernel()
        kernel.finish(cell)
        after = kernel.attempt("%%tpu_train\nafter = tpu.gather(next(ticks))")
        if survives:
            assert after.status == "ok" and kernel.value(f"after == [before + 1] * {CORES}"), (name, cell.text)
        else:
            assert kernel.diagnosis().code == "cores-lost" and kernel.workers() == [], (name, cell.text)
        fates["kept" if survives else "lost"] += 1
        kernel.cells.clear()
        kernel.drawn.clear()
    print(f"{fates.total()} faults on kept cores, each with the right fate: {dict(fates)}")


def many_kept_cells(kernel: Kernel, cells: int) -> None:
    def of_cores() -> tuple[int, int]:
        cores = kernel.workers()
        return sum(core.num_fds() for core in cores), sum(core.memory_full_info().pss for core in cores)

    def run(count: int) -> None:
        for _ in range(count):
            kernel.run("rows = torch.rand(8 * 4, 2**14)")
            kernel.run(KEPT_TRAINING)
            kernel.cells.clear()
            kernel.drawn.clear()

    kernel.run("model = nn.Linear(2**14, 1)")
    making = "optimizer = torch.optim.Adam(tpu.replicate(model).parameters())"
    kernel.run(f"%%tpu_train --mode cores --keep --new-cores\n{making}")
    run(20)
    (counts, ram), (descriptors, cores_ram) = footprint(kernel), of_cores()
    run(cells)
    (counts_after, ram_after), (descriptors_after, cores_ram_after) = footprint(kernel), of_cores()
    print(f"{cells} cells on kept cores. Kernel: {counts} -> {counts_after}; RAM {(ram_after - ram) / MIB:+.1f} MiB")
    print(f"  Cores: {descriptors} -> {descriptors_after} descriptors; {(cores_ram_after - cores_ram) / MIB:+.1f} MiB")
    assert counts_after == counts and ram_after - ram < ALLOWED_GROWTH
    assert descriptors_after <= descriptors and cores_ram_after - cores_ram < CORES * ALLOWED_GROWTH
    kernel.run("%tpu_reset")
    assert kernel.workers() == []


def a_million_steps(kernel: Kernel) -> None:
    kernel.set_limits()
    _, ram = footprint(kernel)
    cell = kernel.run("""%%tpu_train --mode cores --cores 1
class Idle(torch.optim.Optimizer):
    def step(self): pass
optimizer = Idle([nn.Parameter(torch.ones(1).to(tpu.device))], {})
for step in range(10**6):
    optimizer.step()
    tpu.log(value=step)
    print("step", step)
""")
    growth, saved = footprint(kernel)[1] - ram, len(cell.stdout) + len(cell.html)
    print(f"A million steps: the kernel grew {growth / MIB:.1f} MiB, and the cell saves {saved / 1024:.0f} KiB")
    assert kernel.last("(run.cores[0].steps, run.metrics['value'][-1])") == (10**6, (10**6, 999_999))
    assert growth < 2 * ALLOWED_GROWTH and saved < MIB


def two_kernels(kernel: Kernel, other: Kernel) -> None:
    cell = kernel.start("%%tpu_train --mode cores\nprint('up')\nwhile not os.path.exists('go'):\n    time.sleep(0.05)")
    kernel.until(lambda: "up" in cell.stdout, during=cell)
    other.run("%load_ext tpu_magic\n%tpu_setup --device cpu --cores 2")
    other.fail("%%tpu_train --mode cores\n1 / 0")
    assert "running" in other.run("%tpu_runs --all").summary
    other.run("%unload_ext tpu_magic")
    (kernel.directory / "go").touch()
    assert kernel.finish(cell).status == "ok"
    print("Two kernels in one folder: neither disturbed the other")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        kernel, other = (stack.enter_context(contextlib.closing(Kernel(Path(folder)))) for _ in range(2))
        kernel.run(f"%load_ext tpu_magic\n%tpu_setup --device cpu --cores {CORES}\n{IMPORTS}")
        random_faults(kernel, options.cycles, options.seed)
        kept_faults(kernel, options.cycles // 4, options.seed)
        many_kept_cells(kernel, options.cycles * 5 // 2)
        a_million_steps(kernel)
        two_kernels(kernel, other)


if __name__ == "__main__":
    main()
