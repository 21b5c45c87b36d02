"""A run that does not succeed still gives what it has trained."""

import re

import pytest
from harness import IMPORTS, until

# After n steps, the weight is exactly -n.
GIVEN = """
from tpu_magic import tpu
model = nn.Linear(1, 1, bias=False)
nn.init.zeros_(model.weight)
def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(1, device=tpu.device)).sum().backward()
    xm.optimizer_step(optimizer, barrier=True)
"""
START = """
optimizer = torch.optim.SGD(tpu.replicate(model).parameters(), 1.0)
history = []
for n in range(3):
    step(model, optimizer)
    history.append(n)
"""


@pytest.fixture
def kernel(kernel):
    kernel.run(GIVEN)
    return kernel


def rescued_step(cell):
    return int(re.search(r"(?:at|from) step ([\d,]+)", cell.summary)[1].replace(",", ""))


def keep(kernel):
    assert kernel.value("model.weight.item(), 'history' in globals()") == (0, False)
    kernel.click("Keep the weights")
    kernel.until(lambda: "Restored" in kernel.dashboard)
    return kernel.value("model.weight.item()")


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        ("", "prnit(history)"),
        ("--cores 1x2", "prnit(history)"),
        ("--mode spmd", "prnit(history)"),
        ("", "assert tpu.rank == 0\nstep(model, optimizer)"),
        ("", "xm.rendezvous('trained')\nif tpu.rank == 0: os.abort()\nxm.rendezvous('end')"),
        ("--on-hang stop", "if tpu.rank == 0: xm.rendezvous('alone')"),
    ],
    ids=["typo", "threads", "spmd", "one core", "crash", "hang"],
)
def test_a_failure_keeps_the_weights_and_the_data(kernel, flags, fault):
    kernel.set_limits(mismatch=1)
    cell, _ = kernel.fail(f"%%tpu_train {flags}{START}{fault}")
    assert rescued_step(cell) == 3 and kernel.last("run.results['model'].weight.item()") == -3
    assert keep(kernel) == -3 and kernel.value("history") == [0, 1, 2]


def test_a_core_that_is_behind_the_one_that_fails_may_catch_up(kernel):
    cell, _ = kernel.fail("""%%tpu_train
from tpu_magic.worker.core import current, c
class Late(torch.optim.SGD):
    def step(self):
        while tpu.rank == 0 and n == 2 and not current().slot[c.STOP_AT]: time.sleep(0.001)
        super().step()
optimizer = Late(tpu.replicate(model).parameters(), 1.0)
for n in range(3):
    step(model, optimizer)
assert tpu.rank == 0
xm.rendezvous("end")""")
    assert rescued_step(cell) == 3 and keep(kernel) == -3


@pytest.mark.parametrize(("flags", "by"), [("", "Interrupt"), ("--cores 1x2", "Interrupt"), ("", "Stop")])
def test_stopping_runs_finally_and_says_the_step(kernel, flags, by):
    cell = kernel.start(f"""%%tpu_train {flags}{START}
try:
    open(f"began-{{tpu.rank}}", "w")
    while True:
        step(model, optimizer)
finally:
    xm.save(model.state_dict(), "last.pt")
""")
    kernel.until(lambda: len(list(kernel.directory.glob("began-*"))) == 2, during=cell)
    kernel.manager.interrupt_kernel() if by == "Interrupt" else kernel.click("Stop")
    assert kernel.finish(cell).ename == ("KeyboardInterrupt" if by == "Interrupt" else "RunError")
    assert kernel.last("run.status") == "stopped"
    assert keep(kernel) == -rescued_step(cell) == kernel.value("torch.load('last.pt')['weight'].item()")


def test_the_error_shows_during_the_rescue_and_interrupt_skips_it(kernel):
    cell = kernel.start("""%%tpu_train
class Slow(nn.Linear):
    def __reduce_ex__(self, protocol):
        threading.Event().wait()
slow = Slow(1, 1)
raise ValueError("at once")
""")
    kernel.until(lambda: "ValueError: at once" in kernel.dashboard and "skips" in kernel.dashboard, during=cell)
    kernel.manager.interrupt_kernel()
    kernel.finish(cell)
    assert kernel.last("run.status, run.diagnosis.code, list(run.results)") == ("failed", "user-error", [])
    assert "An Interrupt skipped the rescue" in cell.summary


def test_a_second_interrupt_ends_a_finally_that_never_does(kernel):
    kernel.set_limits(unwind=999)
    cell = kernel.start("""%%tpu_train
try:
    open(f"began-{tpu.rank}", "w"), time.sleep(999)
finally:
    open("unwinding", "w"), time.sleep(999)
""")
    for name in ("began-0", "unwinding"):
        until((kernel.directory / name).exists)
        kernel.manager.interrupt_kernel()
    assert kernel.finish(cell).ename == "KeyboardInterrupt" and "A second Interrupt skipped the rescue" in cell.summary


def test_a_time_limit_between_checkpoints(kernel):
    clock = kernel.use_clock(parties=99)
    cell = kernel.start(f"%%tpu_train --time-limit 1h{START}open(f'began-{{tpu.rank}}', 'w')\ntime.sleep(999)")
    kernel.until(lambda: len(list(kernel.directory.glob("began-*"))) == 2, during=cell)
    clock.skip(3601)
    assert kernel.finish(cell).ename == "RunError" and keep(kernel) == -3


def test_a_model_that_only_a_spawned_function_has(kernel):
    kernel.fail("""%%tpu_train
def work(index):
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    step(tpu.replicate(net), torch.optim.SGD(net.parameters(), 1.0))
    prnit()
xmp.spawn(work)
""")
    kernel.run("%tpu_runs --restore")
    assert kernel.value("net.weight.item()") == -1


@pytest.mark.parametrize("made", ["", "\nmodel = nn.Linear(1, 1, bias=False)\nnn.init.zeros_(model.weight)"])
def test_dead_cores_leave_the_last_checkpoint(kernel, made):
    cell, _ = kernel.fail(f"""%%tpu_train --cores 1{made}{START}
tpu.checkpoint(1, model=model, optimizer=optimizer)
step(model, optimizer)
os.abort()
""")
    assert "The last checkpoint, from step 3, has model" in cell.summary and keep(kernel) == -3


def test_a_retry_that_gets_less_far_does_not_cost_the_first_attempts_weights(kernel):
    cell, _ = kernel.fail(f"""%%tpu_train --retries 1
assert tpu.attempt == 1{START}
xm.rendezvous("trained")
if tpu.rank == 0: os.abort()
xm.rendezvous("end")
""")
    assert "An earlier attempt got further" in cell.summary and rescued_step(cell) == 3 and keep(kernel) == -3


def test_a_fault_in_preparing_for_a_rescue_does_not_end_the_training(kernel):
    cell = kernel.run(f"""%%tpu_train{START}
class Odd(nn.Linear):
    def state_dict(self):
        return super().state_dict()
tpu.checkpoint(1, model=model, odd=Odd(1, 1))
step(model, optimizer)
""")
    assert "only tpu.resume can load" in cell.summary and kernel.value("model.weight.item()") == -4


@pytest.mark.heavy
def test_a_restore_after_the_kernel_was_killed(new_kernel):
    kernel = new_kernel()
    kernel.run(f"{IMPORTS}{GIVEN}\n%tpu_setup --device cpu --cores 1")
    cell = kernel.start(f"%%tpu_train{START}tpu.checkpoint(1, model=model)\ntime.sleep(999)")
    kernel.until(lambda: list(kernel.directory.rglob("results.json")), during=cell)
    kernel.restart(now=True)
    kernel.run("%load_ext tpu_magic")
    kernel.run("%tpu_runs --restore")
    assert kernel.value("model.weight.item()") == -3


def test_the_next_run_turns_the_button_into_its_line(kernel):
    kernel.fail(f"%%tpu_train{START}prnit()")
    cell = kernel.run("%%tpu_train\npass")
    assert kernel.buttons == {}
    kernel.run(re.search(r"`(%tpu_runs .*?)`", cell.displays[0]["text/plain"])[1])
    assert kernel.value("model.weight.item()") == -3


@pytest.mark.heavy
def test_a_rescue_waits_for_a_graph_that_is_being_compiled(kernel):
    kernel.set_limits(unwind=0.1)
    cell = kernel.start(f"""%%tpu_train --mode spmd{START}
x = torch.ones(4, 4, device=tpu.device) * model.weight
for layer in range(400):
    x = torch.softmax(x @ x.t(), layer % 2).sin() + x.cumsum(0) / 4
optimizer.zero_grad()
(model.weight.sum() + 0 * x.sum()).backward()
xm.optimizer_step(optimizer)
open("traced", "w").close()
torch_xla.sync()
time.sleep(999)""")
    kernel.until((kernel.directory / "traced").exists, during=cell)
    kernel.manager.interrupt_kernel()
    kernel.finish(cell)
    assert keep(kernel) == -4
