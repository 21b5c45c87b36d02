import pytest

MARK = """
def mark(index, name="a"):
    total = xm.all_reduce("sum", torch.ones(1).to(torch_xla.device())).item()
    open(f"{name}-{index}-{total:.0f}", "w").close()
"""


def marks(kernel):
    return sorted(path.name for path in kernel.directory.glob("?-*"))


@pytest.mark.parametrize(
    "launch",
    [
        "xmp.spawn(mark, nprocs=8)",
        "xmp.spawn(mark, args=(), start_method='fork')",
        "torch_xla.launch(lambda index: mark(index), start_method='spawn')",
        "from torch_xla.distributed.xla_multiprocessing import spawn as go\ngo(mark, start_method='forkserver')",
    ],
)
def test_a_pasted_launch_runs_unchanged(kernel, launch):
    cell = kernel.run(f"%%tpu_train --cores 2\n{MARK}\nprint('before')\n{launch}\nprint('after')")
    assert marks(kernel) == ["a-0-2", "a-1-2"]
    assert cell.stdout == "before\nafter\n" and "mode once (chosen by auto)" in cell.summary


def test_a_launch_in_an_earlier_function_and_a_second_launch(kernel):
    kernel.run(f"{MARK}\ndef launch(name):\n    xmp.spawn(mark, args=(name,), nprocs=8)")
    cell = kernel.run("%%tpu_train\nlaunch('a')\nlaunch('b')\nfrom_the_body = 7")
    assert marks(kernel) == ["a-0-2", "a-1-2", "b-0-2", "b-1-2"]
    assert kernel.value("from_the_body") == 7 and "nprocs=8" in cell.summary


def test_one_process_runs_in_the_cell_itself(kernel):
    kernel.run("%%tpu_train\nseen = []\nxmp.spawn(lambda index: seen.append(xr.world_size()), nprocs=1)")
    assert kernel.value("seen") == [1] and kernel.last("len(run.cores)") == 1


def test_the_cores_run_under_the_real_spawn(kernel):
    kernel.run(
        "%%tpu_train --mode cores\nimport traceback\nstack = [(f.filename, f.name) for f in traceback.extract_stack()]"
    )
    assert any(file.endswith("_internal/pjrt.py") and name == "_thread_fn" for file, name in kernel.value("stack"))


@pytest.mark.parametrize("body", ["train(tpu.rank)", "xmp.spawn(train)"])
def test_threads_do_not_share_a_model(kernel, body):
    kernel.run("""
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))
    def owner(self):
        return RANK
model, serial = Net(), xmp.MpSerialExecutor()
def train(index):
    global RANK
    RANK = index
    with torch.no_grad():
        model.to(torch_xla.device()).weight += index + 1
    xm.rendezvous("all have written")
    assert (model.weight.item(), model.owner()) == (index + 1, index)
    serial.run(lambda: torch.save(Net(), f"{index}.pt"))
""")
    kernel.run(f"%%tpu_train --cores 2x2\n{body}")
    assert kernel.value("model.weight.item(), type(torch.load('3.pt', weights_only=False)) is Net") == (
        1,
        True,
    )


def test_weights_that_the_cell_loads_after_its_spawn_win(kernel):
    kernel.run("model = nn.Linear(1, 1, bias=False)")
    kernel.run("""%%tpu_train
xmp.spawn(lambda index: nn.init.constant_(model.to(torch_xla.device()).weight, 3))
model.load_state_dict({"weight": torch.tensor([[9.0]])})
""")
    assert kernel.value("model.weight.item()") == 9


@pytest.mark.parametrize(
    ("cell", "code"),
    [
        ("%%tpu_train --mode cores\nxmp.spawn(print)", "nested-spawn"),
        ("%%tpu_train\ntorch_xla.device()\nxmp.spawn(print)", "runtime-initialized"),
        ("%%tpu_train\nxr.use_spmd()\nxmp.spawn(print)", "spmd-with-spawn"),
    ],
)
def test_a_launch_that_cannot_work_is_explained(kernel, cell, code):
    _, found = kernel.fail(cell)
    assert found.code == code and "xmp.spawn(print)" in found.message


@pytest.mark.heavy
def test_after_the_kernel_has_used_autograd_openmp_and_xla(new_kernel):
    kernel = new_kernel()
    kernel.run("""
import torch, torch_xla
(torch.randn(600, 600, requires_grad=True) @ torch.randn(600, 600)).sum().backward()
on_device = torch.ones(2).to(torch_xla.device()) + 1
on_device.cpu()
%tpu_setup --device cpu --cores 2
""")
    kernel.run("""%%tpu_train
w = torch.ones(2).to(tpu.device).requires_grad_()
(w * (torch.ones(600, 600) @ torch.ones(600, 600))[0, 0]).sum().backward()
grad = w.grad
""")
    assert kernel.value("grad.tolist()") == [600, 600]
    _, found = kernel.fail("%%tpu_train\nprint(on_device)")
    assert found.code == "cannot-send" and "`on_device`" in found.message and ".cpu()" in found.fix


@pytest.mark.heavy
def test_the_launcher_stays_warm_until_an_import_time_variable_changes(kernel):
    kernel.run("%%tpu_train\npass")
    first = kernel.launcher().pid
    kernel.run("os.environ['MY_SETTING'] = '1'")
    kernel.run("%%tpu_train\npass")
    assert kernel.launcher().pid == first
    kernel.run("os.environ['OMP_NUM_THREADS'] = '1'")
    kernel.run("%%tpu_train --cores 1\nthreads = torch.get_num_threads()")
    assert kernel.launcher().pid != first and kernel.value("threads") == 1


def test_cores_of_one_process_fork_their_loader_workers_in_turn(kernel):
    kernel.run("""%%tpu_train --cores 1x2
forking, seen = [], []
def before():
    forking.append(1)
    time.sleep(0.1)  # lets the other core get here, if it can
    seen.append(len(forking))
os.register_at_fork(before=before, after_in_parent=forking.pop)
tpu.gather(None)
batches = len(list(DataLoader(range(4), num_workers=2)))
tpu.gather(None)
""")
    assert kernel.value("batches, seen") == (4, [1] * 4)


@pytest.mark.parametrize(
    "job",
    [
        "class Job:\n    def start(self):\n# at the margin\n        xmp.spawn(print)",
        "class Job:\n    def __init__(self): self.launch = xmp.spawn\n    def start(self): self.launch(print)",
        "import functools\nclass Job: pass\nJob.start = staticmethod(functools.partial(xmp.spawn, print))",
    ],
    ids=["a line at the margin", "an attribute", "a partial"],
)
def test_auto_finds_a_launch_in_an_object(kernel, job):
    kernel.run(f"{job}\njob = Job()")
    cell = kernel.run("%%tpu_train\njob.start()")
    assert "mode once" in cell.summary and "[core 1] 1" in cell.stdout


def test_torch_xla_counts_only_the_chips_that_a_container_was_given(kernel):
    kernel.run("""%%tpu_train --mode once
count = torch_xla._internal.tpu.num_available_chips
on_the_bus = count()
vars(sys.modules["tpu_magic.worker.core"].current().job.layout)["is_part_of_a_host"] = True
given = count()""")
    assert kernel.value("on_the_bus, given") == (0, 2)
