"""Each fault on real processes. The watchdog's minutes are shortened to seconds."""

import pytest

LOOP = """
model = tpu.replicate(nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in {steps}:
    {fault}
    model(torch.ones(2).to(tpu.device)).sum().backward()
    xm.optimizer_step(optimizer)
    torch_xla.sync()
"""


def hang(kernel, layout, fault="pass", steps="range(5)", **limits):
    kernel.set_limits(
        **{"mismatch": 1, "idle": 3, "gap_factor": 0, "doomed_rescuer": 0.5, "silent_rescuer": 1, **limits}
    )
    cell, found = kernel.fail(f"%%tpu_train --cores {layout} --on-hang stop" + LOOP.format(steps=steps, fault=fault))
    assert kernel.last("run.status") == "hung"
    return cell, found


@pytest.mark.parametrize("layout", ["4", "2x2"])
def test_uneven_batch_counts(kernel, layout):
    cell, found = hang(kernel, layout, steps="range(3 if tpu.rank == 2 else 5)", idle=999)
    assert (found.code, found.cores) == ("collective-mismatch", [2])
    assert found.message.startswith("core 2 finished after 3 steps; cores 0-1, 3 wait for it.\n")
    assert found.message.endswith("line 7:  xm.optimizer_step(optimizer)") and "same number of batches" in found.fix
    assert cell.traceback.count("Stack of") == 1 and "Stack of cores 0-1, 3:" in cell.traceback


@pytest.mark.parametrize(
    ("layout", "fault", "culprit", "said"),
    [
        ("4", "if tpu.is_master and step == 2: xm.mesh_reduce('loss', 1, sum)", 0, "core 0 called rendezvous"),
        ("2", "if tpu.is_master and step == 2: xm.mesh_reduce('loss', 1, sum)", 0, "core 0 called rendezvous"),
        ("2x2", "(xm.all_gather if tpu.rank == 3 else lambda t: xm.all_reduce('sum', t))(model.bias)", 3, "all_gather"),
        ("4", "xm.all_reduce('sum', torch.ones(7 if tpu.rank == 1 else 2).to(tpu.device))", 1, "float32 [7]"),
        ("4", "xm.all_reduce('sum', [torch.ones(n).to(tpu.device) for n in (1, 2 + (tpu.rank == 1), 1)])", 1, "[3]"),
    ],
    ids=["master only", "master only of two", "kind", "shape", "shape within a list"],
)
def test_collectives_that_do_not_fit(kernel, layout, fault, culprit, said):
    _, found = hang(kernel, layout, fault, idle=999)
    assert (found.code, found.cores) == ("collective-mismatch", [culprit])
    assert said in found.message and f"line 5:  {fault}" in found.message


@pytest.mark.parametrize("layout", [pytest.param("4", marks=pytest.mark.heavy), "2x2"])
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("time.sleep(999)", "asleep"),
        ("all(True for _ in iter(int, 1))", "busy"),
        ("__import__('ctypes').PyDLL(None).sleep(999)", "holds the GIL"),
        ("os.kill(os.getpid(), signal.SIGSTOP)", "stopped by a signal"),
    ],
    ids=["asleep", "spinning", "GIL", "stopped"],
)
def test_a_core_that_stalls(kernel, layout, fault, said):
    kernel.use_clock(parties=4)
    _, found = hang(kernel, layout, f"if (tpu.rank, step) == (3, 2): {fault}", "clock.arriving_at(2, range(5))", busy=4)
    # A signal stops a whole process.
    culprits = [2, 3] if (layout, said) == ("2x2", "stopped by a signal") else [3]
    assert (found.code, found.cores) == ("stall", culprits)
    assert said in found.message and f"line 5:  if (tpu.rank, step) == (3, 2): {fault}" in found.message


@pytest.mark.parametrize(
    "loader", ["DataLoader(Data(), num_workers=2)", "tpu.loader(Data(), 1, num_workers=1)", "tpu.loader(Data(), 1)"]
)
def test_a_blocked_loader(kernel, loader):
    kernel.set_limits(idle=2.5)
    kernel.use_clock()
    _, found = kernel.fail(f"""%%tpu_train --on-hang stop
class Data(Dataset):
    def __len__(self): return 40
    def __getitem__(self, index):
        if rank == 1 and index > 20:
            clock.arrive(), threading.Event().wait()
        return index
rank = tpu.rank
for batch in {loader}:
    xm.rendezvous("step")
""")
    assert (found.code, found.cores) == ("loader-stall", [1])
    assert "line 6:  clock.arrive(), threading.Event().wait()" in found.message
    assert "line 9:  for batch in" in found.message


def test_a_start_that_never_completes(kernel):
    clock = kernel.use_clock(parties=2)
    (kernel.directory / "slow_start.py").write_text(f"""import os, time
from clock import Clock
from pathlib import PosixPath
if rank := os.environ.get("PJRT_LOCAL_PROCESS_RANK"):
    {clock}.arrive()
if rank == "1":
    time.sleep(999)
""")
    kernel.run("import slow_start")
    kernel.set_limits(startup=2)
    _, found = kernel.fail("%%tpu_train --mode cores --on-hang stop\nprint(slow_start)")
    assert (found.code, found.cores) == ("startup-timeout", [1])
    assert "slow_start.py, line 7:  time.sleep(999)" in found.message


@pytest.mark.parametrize("line", ["work(tpu.rank)", "xmp.spawn(work)"])
def test_an_exit_that_never_completes_keeps_the_results(kernel, line):
    kernel.set_limits(exit=2)
    kernel.run(f"""%%tpu_train
def linger():
    time.sleep(999)
def work(index):
    if index == 1:
        threading.Thread(target=linger).start()
{line}
result = 42
""")
    warning = kernel.warnings()["exit-stall"]
    assert warning.cores == [1] and "line 3:  time.sleep(999)" in warning.message
    assert kernel.value("result") == 42 and kernel.last("run.status") == "succeeded"


def test_hang_timeout_counts_a_busy_core_and_a_batch_run_stops_at_once(kernel):
    kernel.use_clock(parties=2)
    _, found = kernel.fail("%%tpu_train --hang-timeout 2\nclock.arrive()\nwhile tpu.rank:\n    pass", attended=False)
    assert (found.code, found.cores) == ("stall", [1]) and kernel.last("run.status") == "hung"


LONE_READ = """%%tpu_train --cores {layout} --on-hang stop
model = tpu.replicate(nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(8):
    loss = model(torch.ones(2).to(tpu.device)).sum()
    loss.backward()
    xm.optimizer_step(optimizer)
    mean = xm.all_reduce("sum", loss.detach()) / tpu.world_size
    {everywhere}
    if step == 3 and tpu.rank == {rank}: {read}
    torch_xla.sync()
{end}
"""


@pytest.mark.parametrize(
    ("layout", "rank", "read", "everywhere", "end"),
    [
        ("2", 0, "mean.item()", "pass", ""),
        ("2x2", 3, "print(f'{mean:.2f}')", "mean.item()", "xm.rendezvous('end')"),
        ("2", 0, "xm.save(model.state_dict(), 'w.pt')", "del mean", "tpu.gather(0)"),
        ("2", 1, "torch.save(model.state_dict(), 'w.pt')", "del mean", ""),
        ("2", 0, "print(model.bias)", "pass", ""),
    ],
    ids=["item", "beside a read on all", "xm.save", "torch.save", "print"],
)
def test_a_read_on_one_core_is_named_by_its_line(kernel, layout, rank, read, everywhere, end):
    kernel.set_limits(mismatch=1, doomed_rescuer=0.5)
    _, found = kernel.fail(LONE_READ.format(layout=layout, rank=rank, read=read, everywhere=everywhere, end=end))
    assert (found.code, found.cores) == ("collective-mismatch", [rank])
    assert found.message.startswith(f"Only core {rank} read") and found.message.endswith(read)


def test_a_read_of_a_result_that_the_other_cores_drop(kernel):
    kernel.set_limits(mismatch=1, doomed_rescuer=0.5)
    _, found = kernel.fail("""%%tpu_train --on-hang stop
def evaluate():
    total = xm.all_reduce("sum", torch.ones(1).to(tpu.device))
    if tpu.is_master: total.item()
evaluate()
torch_xla.sync()
""")
    assert (found.code, found.cores) == ("collective-mismatch", [0]) and "line 4:  if tpu" in found.message


def test_a_core_that_waits_in_a_read_is_not_blamed(kernel):
    kernel.set_limits(idle=2, stuck_rescuer=0.5)
    kernel.use_clock(parties=2)
    _, found = kernel.fail("""%%tpu_train --on-hang stop
total = torch.ops._c10d_functional.all_reduce(torch.ones(1).to(tpu.device), "sum", "")
clock.arrive()
if tpu.rank == 1: time.sleep(999)
total.item()
""")
    assert (found.code, found.cores) == ("stall", [1]) and "core 0 waits for it" in found.message


BACKGROUND = """%%tpu_train --mode cores --on-hang stop {flags}
from tqdm import tqdm
# torch_xla raises in a thread whose tensor another thread's sync has taken, and the clock would then never start.
turn = threading.RLock()
def sync_in_turn(*args, sync=torch_xla.sync, **kwargs):
    with turn: sync(*args, **kwargs)
torch_xla.sync = sync_in_turn
def chatter(device):
    for count in tqdm(range(10**6)):
        print("still here", count)
        tpu.log(count=count)
        with turn: (torch.ones(1).to(device) + 1).item()
        torch_xla.sync()
        count == 1 and clock.arrive()
        time.sleep(0.1)
threading.Thread(target=chatter, args=(tpu.device,), daemon=True).start()
{fault}
"""


@pytest.mark.parametrize(
    ("flags", "fault", "code"),
    [
        ("--hang-timeout 2", "threading.Event().wait()", "stall"),
        ("", "tpu.rank or tpu.gather(0)", "collective-mismatch"),
    ],
)
def test_a_background_thread_hides_no_hang(kernel, flags, fault, code):
    kernel.set_limits(mismatch=1)
    kernel.use_clock(parties=2)
    _, found = kernel.fail(BACKGROUND.format(flags=flags, fault=fault))
    assert found.code == code and f"line 17:  {fault}" in found.message


@pytest.mark.heavy
@pytest.mark.parametrize("log", ["", ">> helper.log"], ids=["to the screen", "to a file"])
def test_a_helper_program_that_keeps_a_log_hides_no_hang(kernel, log):
    kernel.set_limits(idle=2.5)
    helper = "import time\\nwhile True: print(time.time(), flush=True); time.sleep(0.2)"
    _, found = kernel.fail(f"""%%tpu_train --on-hang stop
__import__("subprocess").Popen(f"exec {{sys.executable}} -c '{helper}' {log}", shell=True)
threading.Event().wait()
""")
    assert found.code == "stall" and "threading.Event().wait()" in found.message


@pytest.mark.heavy
@pytest.mark.parametrize(
    "poll", ["torch_xla.sync()", "print('waiting for', 'the file')", "print('Retrying', f'({time.time()})')"]
)
def test_polling_is_no_progress(kernel, poll):
    kernel.set_limits(idle=2.5)
    _, found = kernel.fail(
        f"%%tpu_train --mode cores --on-hang stop\nwhile not os.path.exists('never'): {poll}; time.sleep(0.2)"
    )
    assert (found.code, found.cores) == ("stall", [0, 1])


def test_stopping_early_on_one_core_gets_its_own_fix(kernel):
    fault = "if tpu.is_master and step == 2: break"
    _, found = hang(kernel, "2", fault, "(n for n, _ in enumerate(tpu.loader(torch.ones(10), 1)))", idle=999)
    assert found.cores == [0] and "any(tpu.gather(" in found.fix and "tpu.loader" not in found.fix


def test_the_alarm_is_also_a_plain_line(kernel):
    kernel.set_limits(idle=1.5)
    cell = kernel.start("%%tpu_train --cores 1\nwhile not os.path.exists('go'): time.sleep(0.2)")
    kernel.until(lambda: "Interrupt resets it now" in cell.stderr, during=cell)
    (kernel.directory / "go").touch()
    assert kernel.succeed(cell).stderr.count("Hang (stall): ") == 1 and "line 2:  while not" in cell.stderr
