"""`--keep`: what stays on the cores, what ends them, and what is said then."""

import os
import signal

import psutil
import pytest
from harness import is_alive, tagged, until

DATA = """
torch.manual_seed(0)
X, Y = torch.randn(32, 4), torch.randn(32, 1)
model, data = nn.Linear(4, 1), TensorDataset(X, Y)
"""
START = """
tpu.replicate(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
batches = tpu.loader(data, batch_size=4)
def train():
    for x, y in batches:
        F.mse_loss(model(x), y).backward()
        tpu.step(optimizer)
"""
PIDS = "pids = tpu.gather(os.getpid())"


def keep(kernel, code="", flags=""):
    kernel.run(f"%%tpu_train --keep {flags}\n{PIDS}\n{code}")
    return kernel.value("pids")


def pids_now(kernel):
    kernel.run(f"%%tpu_train\n{PIDS}")
    return kernel.value("pids")


def test_training_in_three_cells_equals_training_in_one(keeper):
    keeper.run(f"{DATA}\nfirst = __import__('copy').deepcopy(model)")
    keeper.run(f"%%tpu_train\n{START}\ntrain(); train(); train()")
    keeper.run("whole, model = model, first\nsame = model")
    keeper.run(f"%%tpu_train --keep\n{START}\ntrain(); train()")
    evaluation = "%%tpu_train\nscores = tpu.predict(model, X, 8)"
    keeper.run(evaluation)
    assert keeper.value("torch.allclose(scores, model(X), atol=1e-6)")
    count = "import torch_xla.debug.metrics as met\ncompiles = met.metric_data('CompileTime')[0]"
    keeper.run(f"%%tpu_train\n{count}")
    before = keeper.value("compiles")
    keeper.run("%%tpu_train\ntrain()")
    keeper.run(evaluation)
    keeper.run(f"%%tpu_train\n{count}")
    assert keeper.value("compiles") == before
    assert keeper.value("model is same and torch.equal(model.weight, whole.weight)")
    assert keeper.value("torch.allclose(scores, model(X), atol=1e-6)")


def test_each_core_keeps_its_own_variables_tensors_and_iterators(keeper):
    pids = keep(keeper, "own = torch.full([2], tpu.rank, device=tpu.device)\nticks = iter(range(tpu.rank, 99, 10))")
    for turn in range(2):
        keeper.run("%%tpu_train\nseen = tpu.gather(next(ticks) + 100 * int(own[0]))")
        assert keeper.value("seen") == [10 * turn, 101 + 10 * turn]
    assert pids_now(keeper) == pids


def test_the_summary_and_the_doctor_say_what_is_held(keeper):
    summary = keeper.run("%%tpu_train --keep\npass").summary
    assert "The cores are kept, and hold" in summary and "of RAM" in summary and "--new-cores" in summary
    assert "The cores are kept, and hold" in keeper.run("%tpu_doctor").text


@pytest.mark.parametrize("mode", ["once", "spmd"])
def test_the_other_modes_keep_their_process(keeper, mode):
    keeper.run(f"%%tpu_train --keep --mode {mode}\nt = torch.ones(4, device=tpu.device) * 3\npid = os.getpid()")
    keeper.run("%%tpu_train\ntotal, again = float(t.sum()), os.getpid()")
    assert keeper.value("total, pid == again") == (12, True)


def test_a_kept_process_can_spawn_again(keeper):
    keeper.run("def work(index, n): print('sum', xm.all_reduce('sum', torch.tensor(n, device='xla')).item())")
    assert "sum 2" in keeper.run("%%tpu_train --keep\nn = 1\nxmp.spawn(work, args=(n,))").stdout
    assert "sum 4" in keeper.run("%%tpu_train\nn += 1\nxmp.spawn(work, args=(n,))").stdout


def test_call_runs_on_kept_cores_and_can_keep_them(keeper):
    keeper.run("import tpu_magic\ndef where(n): return os.getpid(), n")
    keeper.run("one, two = tpu_magic.call(where, 1, keep=True), tpu_magic.call(where, 2)")
    assert keeper.value("one[0] == two[0], one[1], two[1]") == (True, 1, 2)
    assert pids_now(keeper)[0] == keeper.value("one[0]")


@pytest.mark.parametrize("code", ["1 / 0", "mdoel", "if tpu.rank == 1: 1 / 0", "sys.exit(3)"])
def test_the_cores_survive_an_exception_that_leaves_them_in_step(keeper, code):
    keeper.run(DATA)
    pids = keep(keeper, START)
    cell, found = keeper.fail(f"%%tpu_train\ntrain()\nmark = tpu.rank\n{code}")
    assert found.code == "user-error" and "The cores are kept" in cell.summary
    keeper.run("before = model.weight.clone()")
    keeper.run("%%tpu_train\nmarks = tpu.gather(mark)\nweight = model.weight.detach().cpu()")
    assert keeper.value("marks") == [0, 1]
    assert keeper.value("torch.equal(weight, model.weight), torch.equal(weight, before)") == (True, False)
    assert pids_now(keeper) == pids


def test_the_first_cell_can_fail_and_keep_its_cores(keeper):
    keeper.fail("%%tpu_train --keep\nslow_to_make = iter([7])\ntypo")
    assert "7" in keeper.run("%%tpu_train\nprint(next(slow_to_make))").stdout


def test_a_cell_that_never_starts_leaves_the_cores_alone(keeper):
    pids = keep(keeper)
    keeper.run("lock = threading.Lock()")
    assert keeper.fail("%%tpu_train\nlock")[1].code == "cannot-send"
    assert keeper.attempt("%%tpu_train\nif").status == "error"
    assert pids_now(keeper) == pids


@pytest.mark.parametrize("loop", ["train()", "time.sleep(0.01)", "tpu.gather(torch.ones(1))", "pass"])
def test_the_cores_survive_an_interrupt(keeper, loop):
    keeper.run(DATA)
    pids = keep(keeper, START + "train()")
    cell = keeper.start(f"%%tpu_train\ntrain()\nprint('going', flush=True)\nwhile True:\n    {loop}")
    keeper.until(lambda: "going" in cell.stdout, during=cell)
    keeper.manager.interrupt_kernel()
    assert "The cores are kept" in keeper.finish(cell).text
    keeper.run("%%tpu_train\ntrain()\nweights = tpu.gather(model.weight.detach())")
    assert keeper.value("torch.equal(weights[0], weights[1])")
    assert pids_now(keeper) == pids


def test_an_interrupt_does_not_come_between_a_collective_and_its_sync_on_one_core_alone(keeper):
    keeper.set_limits(next_call=999)
    cell = keeper.start("""%%tpu_train --keep
from tpu_magic.protocol.counters import BARRED_CALL, HEARTBEAT
from tpu_magic.worker.core import current
xm.all_reduce("sum", torch.ones(1).to(tpu.device))
if tpu.is_master: torch_xla.sync()
print("going")
while current().slot[BARRED_CALL] <= 0: time.sleep(0.01)
beats = current().slot[HEARTBEAT]
while current().slot[HEARTBEAT] < beats + 3: time.sleep(0.01)  # so that its thread has seen the command
torch_xla.sync()
tpu.gather(0)
""")
    keeper.until(lambda: "going" in cell.stdout, during=cell)
    keeper.manager.interrupt_kernel()
    assert "The cores are kept" in keeper.finish(cell).text and "line 11:  tpu.gather(0)" in cell.traceback


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("if tpu.rank == 1: 1 / 0\ntrain()", "ZeroDivisionError"),
        ("float(model.bias); tpu.gather(0)\nif tpu.rank == 0: os.kill(os.getpid(), 9)", "SIGKILL"),
        ("if tpu.rank == 0: tpu.gather(torch.ones(1))", "collective-mismatch"),
    ],
)
def test_cores_that_are_out_of_step_end_and_the_next_cell_says_so(keeper, code, cause):
    keeper.run(DATA)
    keeper.set_limits(mismatch=1)
    keep(keeper, START + "train()")
    cell, _ = keeper.fail(f"%%tpu_train --on-hang stop\ntrain()\n{code}")
    assert "could not be kept" in cell.summary and keeper.workers() == []
    keeper.run("before = model.weight.clone()\n%tpu_runs --restore")
    assert not keeper.value("torch.equal(before, model.weight)")
    cell, found = keeper.fail("%%tpu_train\nprint('it', 'ran')")
    assert found.code == "cores-lost" and "it ran" not in cell.text
    assert cause in found.message and "optimizer" in found.message and "batches" in found.message
    assert "runs on new cores" in keeper.run("%%tpu_train\npass").text


def test_a_corrected_cell_that_needs_nothing_of_the_lost_cores_runs(keeper):
    keeper.run(DATA)
    cell = f"%%tpu_train --keep\n{START}\nassert tpu.rank < LIMIT\ntrain()"
    assert "could not be kept" in keeper.fail(cell.replace("LIMIT", "1"))[0].summary
    assert "The cores are kept" in keeper.run(cell.replace("LIMIT", "2")).summary


def test_a_variable_that_a_cell_assigns_anew_is_freed_at_once(keeper):
    keep(keeper, "models = [tpu.replicate(nn.Linear(1, 1))]\nos.watched = __import__('weakref').ref(models[0].weight)")
    keeper.run("%%tpu_train\nmodels = None\nis_free = os.watched() is None")
    assert keeper.value("is_free")


def test_a_core_that_dies_while_idle_is_named(keeper):
    pids = keep(keeper, "table = iter([1])")
    os.kill(pids[1], signal.SIGKILL)
    until(lambda: not is_alive(pids[1]))
    assert "Lost" in keeper.run("%tpu_doctor").text
    _, found = keeper.fail("%%tpu_train\npass")
    assert found.code == "cores-lost" and "core 1" in found.message and "table" in found.message
    assert keeper.workers() == []


def test_idle_cores_are_no_hang_however_long_they_wait(keeper):
    clock = keeper.use_clock()
    pids = keep(keeper)
    clock.skip(10**6)
    assert pids_now(keeper) == pids and keeper.warnings() == {}
    assert {psutil.Process(pid).status() for pid in pids} == {psutil.STATUS_SLEEPING}


def test_new_cores_ends_the_kept_ones_and_their_variables(keeper):
    pids = keep(keeper, "only_there = threading.Lock()")
    cell, _ = keeper.fail("%%tpu_train --new-cores\nonly_there")
    assert "NameError" in cell.traceback and not any(map(is_alive, pids)) and keeper.workers() == []


def test_a_reset_ends_them_and_no_later_cell_complains(keeper):
    keep(keeper, "lock, count = threading.Lock(), 1")
    said = keeper.run("%tpu_reset").text
    assert "gone with them: lock." in said
    assert keeper.workers() == []
    assert "kept" not in keeper.run("%%tpu_train\npass").text


@pytest.mark.parametrize("how", ["shutdown", "kill", "unload"])
@pytest.mark.heavy
def test_they_end_with_the_kernel_or_the_extension(new_kernel, how):
    kernel = new_kernel()
    kernel.run("%tpu_setup --device cpu --cores 2")
    kernel.run("%%tpu_train --mode cores --keep\nimport subprocess\nchild = subprocess.Popen(['sleep', '999'])")
    assert len(kernel.workers()) >= 4
    if how == "unload":
        kernel.run("%unload_ext tpu_magic")
        assert kernel.workers() == []
    else:
        kernel.client.shutdown() if how == "shutdown" else os.kill(kernel.pid, signal.SIGKILL)
        until(lambda: not tagged(kernel.tag), "every process to end")


def test_what_the_kept_cores_cannot_do_is_refused_and_they_stay(keeper):
    pids = keep(keeper)
    (keeper.directory / "script.py").write_text("print('hello')")
    for code in (
        "%%tpu_train --cores 1\npass",
        "%%tpu_train --mode spmd\npass",
        "%%tpu_train\nxmp.spawn(print)",
        "%%tpu_train --retries 1\npass",
        "%tpu_run script.py",
    ):
        cell = keeper.attempt(code)
        assert cell.status == "error" and "--new-cores" in cell.text, cell.text
    assert "new_cores=True" in keeper.attempt("__import__('tpu_magic').map(abs, [1])").text
    assert "%tpu_reset" in keeper.attempt("%tpu_setup --device cpu --cores 4").text
    keeper.run("%tpu_setup --device cpu --cores 2")
    keeper.run("%%tpu_train --cores 2 --keep\npass")
    assert pids_now(keeper) == pids
    assert "hello" in keeper.run("%tpu_run --new-cores script.py").stdout
    assert keeper.workers() == []


def test_a_first_cell_is_retried_and_then_keeps_its_cores(keeper):
    crash_once = "if tpu.rank == 0 and not os.path.exists('crashed'): open('crashed', 'w'); os.kill(os.getpid(), 11)"
    pids = keep(keeper, crash_once, "--retries 1")
    assert keeper.last("run.attempts") == 2
    assert pids_now(keeper) == pids


def test_each_cell_has_its_own_steps_and_metrics(keeper):
    keeper.run(DATA)
    keep(keeper, START + "train(); train(); tpu.log(first=1)")
    keeper.run("%%tpu_train\ntrain(); tpu.log(second=2)")
    assert keeper.last("[core.steps for core in run.cores], sorted(run.metrics.keys() & {'first', 'second'})") == (
        [4, 4],
        ["second"],
    )


def test_a_named_run_checkpoints_on_kept_cores_and_resumes_on_new_ones(keeper):
    keeper.run(DATA + "first = __import__('copy').deepcopy(model)")
    loop = "for epoch in tpu.epochs({}, model=model, optimizer=optimizer):\n    train(); print('epoch', epoch)"
    keep(keeper, START)
    keeper.run(f"%%tpu_train --name job\n{loop.format(2)}")
    keeper.run("trained, model = model, first")
    cell = keeper.run(f"%%tpu_train --name job --new-cores\n{START}\n{loop.format(2)}")
    assert "epoch" not in cell.stdout and keeper.value("torch.equal(model.weight, trained.weight)")


def test_many_cells_leave_no_descriptors_or_threads_behind(keeper):
    def counts():
        return {p.pid: (p.num_fds(), p.num_threads()) for p in map(psutil.Process, pids)}

    def run(cells):
        for _ in range(cells):
            keeper.run("rows = torch.rand(8, 2**14)")
            keeper.run("%%tpu_train\nn = sum(len(b) for b in tpu.loader(rows, batch_size=4))")

    pids = keep(keeper)
    run(4)
    before = counts()
    run(8)
    until(lambda: all(now[0] <= before[pid][0] + 1 and now[1] <= before[pid][1] + 2 for pid, now in counts().items()))
