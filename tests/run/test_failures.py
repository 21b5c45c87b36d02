import pytest

WAIT = "xm.rendezvous('the others wait here')"


@pytest.mark.parametrize("layout", ["4", "2x2"])
def test_an_exception_shows_its_core_and_lines_while_the_others_wait(kernel, layout):
    kernel.run("model = nn.Linear(1, 1)\nbefore, kept = model.weight.item(), 1\ndef helper(x):\n    return 1 / x")
    number = kernel.value("len(In) - 2")
    cell, found = kernel.fail(f"""%%tpu_train --cores {layout}
nn.init.zeros_(model.weight)
kept = created = 2
helper(tpu.rank - 3)
{WAIT}
""")
    assert (found.code, found.cores) == ("user-error", [3])
    assert found.message == f"core 3 raised ZeroDivisionError: division by zero\n  Cell {number}, line 4:  return 1 / x"
    assert f"Cell {number + 2}, line 4, in <module>\n    helper(tpu.rank - 3)" in cell.traceback
    assert "tpu_magic" not in cell.traceback and "concurrent" not in cell.traceback
    assert kernel.value("model.weight.item() == before, kept, 'created' in dir()") == (True, 1, False)
    assert kernel.last("run.status") == "failed"


def test_the_first_exception_wins(kernel):
    _, found = kernel.fail("""%%tpu_train --cores 1x2
from tpu_magic.worker.core import local_cores, c
while tpu.rank == 0 and local_cores()[1].slot[c.STAGE] != c.Stage.FAILED:
    time.sleep(0.001)
raise ValueError(f"from {tpu.rank}")
""")
    assert found.cores == [1] and "from 1" in found.message


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_in_the_device_loaders_thread(kernel, workers):
    _, found = kernel.fail(f"""%%tpu_train
class Data(Dataset):
    def __len__(self): return 8
    def __getitem__(self, index):
        if (index, rank) == (5, 1):
            raise KeyError("bad sample")
        return index
rank = tpu.rank
for batch in pl.MpDeviceLoader(DataLoader(Data(), num_workers={workers}), tpu.device):
    {WAIT}
""")
    assert (found.code, found.cores) == ("user-error", [1])
    assert 'line 6:  raise KeyError("bad sample")' in found.message


def test_an_exception_in_a_spawned_function_or_the_body(kernel):
    _, found = kernel.fail(f"%%tpu_train\ndef train(index):\n    assert index == 0\n    {WAIT}\nxmp.spawn(train)")
    assert found.cores == [1] and "line 3:  assert index == 0" in found.message
    _, found = kernel.fail("%%tpu_train\nxmp.spawn(abs)\nsys.exit(3)")
    assert found.cores == [] and found.message.startswith("the cell raised SystemExit: 3")


@pytest.mark.parametrize(
    ("layout", "line", "said"),
    [
        ("4", "ctypes.string_at(0)", "SIGSEGV"),
        ("2x2", "ctypes.string_at(0)", "SIGSEGV"),
        ("4", "os.abort()", "SIGABRT"),
        ("4", "os.kill(os.getpid(), signal.SIGKILL)", "SIGKILL"),
        ("2x2", "os._exit(3)", "exited with code 3"),
        ("4", "os._exit(0)", "exited with code 0"),
    ],
)
def test_a_death_is_reported_with_core_cause_and_line(kernel, layout, line, said):
    _, found = kernel.fail(f"%%tpu_train --cores {layout}\nimport ctypes\nif tpu.rank == 3:\n    {line}\n{WAIT}")
    assert (found.code, found.cores) == ("core-crashed", [3])
    assert said in found.message and f"line 4:  {line}" in found.message


def test_a_death_of_the_only_core_or_of_a_core_with_a_blocked_worker(kernel):
    _, found = kernel.fail("%%tpu_train --mode cores --cores 1\nimport ctypes\nctypes.string_at(0)")
    assert found.cores == [0] and "line 3:  ctypes.string_at(0)" in found.message
    _, found = kernel.fail(f"""%%tpu_train --mode cores
batches = iter(DataLoader(range(9), num_workers=1, collate_fn=lambda _: time.sleep(999)))
if tpu.rank == 1:
    os._exit(7)
{WAIT}
""")
    assert found.cores == [1] and "code 7" in found.message


def test_run_error_carries_the_diagnosis(kernel):
    kernel.run("""
import tpu_magic
try:
    get_ipython().run_cell_magic("tpu_train", "", "raise RuntimeError('RESOURCE_EXHAUSTED: Error allocating 2G')")
except tpu_magic.RunError as error:
    caught = error
""")
    assert kernel.value("caught.diagnosis is tpu_magic.last_run().diagnosis, caught.diagnosis.code") == (
        True,
        "hbm-oom",
    )


def test_asking_for_input_says_that_the_cores_have_none(kernel):
    _, found = kernel.fail("%%tpu_train\nname = input('Name? ')")
    assert found.code == "user-error" and "no keyboard" in found.fix


@pytest.mark.parametrize(("then", "code"), [("pass", "tensorflow-conflict"), ("train()", "core-crashed")])
def test_a_crash_is_named_after_a_warning_only_if_that_came_just_before(kernel, then, code):
    _, found = kernel.fail(f"""%%tpu_train --mode cores --cores 1
def train():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
    while not os.path.exists(__import__("glob").glob(".tpu_magic/runs/*")[0] + "/core-0.log"):
        time.sleep(0.01)
    for _ in range(3):
        optimizer.step()
print("UserWarning: `tensorflow` can conflict with `torch-xla`. Prefer `tensorflow-cpu`", file=sys.stderr)
{then}
os.abort()
""")
    assert found.code == code
