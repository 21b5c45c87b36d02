import math
import re
import subprocess
import sys

import pytest
from harness import SESSION, clean_environment, tagged, until

from tpu_magic.protocol.job import Layout
from tpu_magic.protocol.outcome import Run
from tpu_magic.protocol.snapshot import Core, Snapshot
from tpu_magic.views import dashboard
from tpu_magic.views.scene import Heading, Scene

WAIT = "\nwhile not os.path.exists('go'):\n    time.sleep(0.02)\n"


def release(kernel, cell):
    (kernel.directory / "go").touch()
    assert kernel.finish(cell).status == "ok", cell.text


@pytest.mark.parametrize("layout", ["1", "2"])
def test_the_curves_are_right_and_cost_no_graph(kernel, layout):
    loop = f"""%%tpu_train --cores {layout}
import torch_xla.debug.metrics as metrics
weight = nn.Parameter(torch.ones(1).to(tpu.device))
optimizer, backward = torch.optim.SGD([weight], 0.25), {{backward}}
for step in range(12):
    optimizer.zero_grad()
    loss = (weight * weight).sum()
    backward(loss)
    xm.optimizer_step(optimizer)
    {{log}}
    torch_xla.sync()
    time.sleep(0.05)
torch_xla.sync(wait=True)
counts = [metrics.counter_value(name) for name in ("UncachedCompile", "CachedCompile", "aten::_local_scalar_dense")]
"""
    kernel.run(loop.format(backward="torch.autograd.backward", log="pass"))
    unwatched = kernel.value("counts")
    assert kernel.last("run.metrics") == {}
    kernel.run(loop.format(backward="torch.Tensor.backward", log="if step % 4 == 3: tpu.log(again=loss, lr=step)"))
    assert kernel.value("counts") == unwatched
    assert kernel.last("run.metrics") == {
        "loss": [(step + 1, 0.25**step) for step in range(12)],
        "again": [(step + 1, 0.25**step) for step in (3, 7, 11)],
        "lr": [(step + 1, step) for step in (3, 7, 11)],
    }


def test_markup_stays_text_and_non_finite_values_draw(kernel):
    cell = kernel.start("""%%tpu_train
for value in (1, float("nan"), float("inf"), -1e308, 1e308, float("nan")):
    tpu.log(**{"<img src=x>": value})
tpu.log(last=1)
print("\\r<script>", end="")
while not os.path.exists("go"):
    time.sleep(0.02)
raise ValueError("<script>alert(1)</script>")
""")
    kernel.until(lambda: "&lt;script&gt;" in kernel.dashboard and 'aria-label="last"' in kernel.dashboard, during=cell)
    (kernel.directory / "go").touch()
    assert kernel.finish(cell).ename == "RunError"
    assert not any("<img" in html or "<script" in html for html in [*kernel.drawn, cell.html])
    assert "&lt;img src=x&gt;" in cell.html and "&lt;script&gt;alert(1)" in cell.html
    numbers = re.findall(r"[ML]([^ML ]+) ([^MLVh]+)", "".join(re.findall(r'<path d="([^"]*)"', cell.html)))
    assert len(numbers) == 7 and all(math.isfinite(float(number)) for pair in numbers for number in pair)


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_tqdm_shows_on_the_dashboard_and_floods_nothing(kernel, module):
    kernel.run(f"from {module} import tqdm")
    cell = kernel.start("""%%tpu_train
for batch in tqdm(DataLoader(range(50), num_workers=2), desc="<b>epoch"):
    time.sleep(0.02)
    while batch == 45 and not os.path.exists("go"):
        time.sleep(0.02)
""")
    kernel.until(lambda: re.search(r"&lt;b&gt;epoch.*[1-4]\d/50", kernel.dashboard), during=cell)
    kernel.until(lambda: kernel.dashboard.count("batch 46/50") == 2, during=cell)
    kernel.until(lambda: kernel.dashboard.count("with 2 workers") == 2, during=cell)
    release(kernel, cell)
    assert re.fullmatch(r"\[core 0\] <b>epoch: 100%.* 50/50 .*\n", cell.stderr) and cell.stdout == ""


def test_phases_and_cores_that_share_a_process(kernel):
    cell = kernel.start("""%%tpu_train --cores 2x2
def wait(*_):
    while not os.path.exists("go"):
        time.sleep(0.02)
if tpu.rank == 1:
    list(DataLoader([0], collate_fn=wait))
if tpu.rank == 2:
    torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1).step()
    wait()
if tpu.rank:
    xm.all_reduce("sum", torch.ones(1).to(tpu.device), groups=[[1, 2, 3]])
""")
    phases = ["done", "waiting for data", "training", "waiting at a collective"]
    kernel.until(lambda: re.findall(r"&#9679;</span> ([^<]+)", kernel.dashboard) == phases, during=cell)
    kernel.until(lambda: re.findall(r"shared with core (\d)", kernel.dashboard) == ["0", "2"], during=cell)
    release(kernel, cell)


def test_a_batch_run_gets_plain_lines_and_a_static_summary(kernel):
    cell = kernel.start("%%tpu_train" + WAIT, attended=False)
    kernel.until(lambda: re.search(r"\[.* s\] cores 0-1 running \| 0 steps \| RAM", cell.stdout), during=cell)
    assert kernel.widgets == {}
    release(kernel, cell)
    assert "Succeeded" in cell.html and "succeeded" in cell.summary


def test_terminal_ipython(tmp_path):
    (tmp_path / "cell.ipy").write_text(
        "%load_ext tpu_magic\n%tpu_setup --device cpu --cores 2\n"
        f"{SESSION}.clock = float\n"  # it stands still, so a line waits for all cores
        "get_ipython().run_cell_magic('tpu_train', '', 'print(\"hello\"); x = 5')\nprint('x is', x)"
    )
    environment = clean_environment(HARNESS_TAG=str(tmp_path))
    command = [sys.executable, "-m", "IPython", "--HistoryManager.enabled=False", "cell.ipy"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert all(part in output for part in ("[cores 0-1] hello", "succeeded", "x is 5")), output
    until(lambda: not tagged(str(tmp_path)), "the launcher to end")


@pytest.mark.parametrize(
    ("broken", "activity"),
    [
        ("views.dashboard.running", "drawing"),
        ("watch.picture.Picture.update", "following the cores"),
        ("watch.monitor.judge", "checking for a hang"),
        ("hosts.local.process_tree.ProcessTree.refresh", "measuring the RAM"),
        ("record.writer.Recorder.sample", "recording"),
    ],
)
def test_a_fault_of_ours_does_not_stop_the_training(kernel, broken, activity):
    kernel.run(f"""
import tpu_magic
def fault(*args, **kwargs):
    open("go", "w").close()
    raise ValueError
working, tpu_magic.{broken} = tpu_magic.{broken}, fault
""")
    cell = kernel.attempt(f"%%tpu_train{WAIT}result = 1")
    kernel.run(f"tpu_magic.{broken} = working")
    assert kernel.value("result") == 1 and f"had a fault while {activity}" in cell.summary


def test_reading_stacks_adds_no_compile(kernel):
    kernel.run("""%%tpu_train --cores 1
import torch_xla.debug.metrics as metrics
from tpu_magic.worker import agent, seat
def sample():
    while not done:
        agent._sample(seat.current())
def step(x):
    scratch = x * 2
    time.sleep(0.0001)
    return scratch + 1
sys.setswitchinterval(1e-5)
done, x = False, torch.ones(2).to(tpu.device)
threading.Thread(target=sample).start()
for _ in range(300):
    x = step(x)
    torch_xla.sync()
done, compiles = True, metrics.counter_value("UncachedCompile")
""")
    assert kernel.value("compiles") == 1


def test_hbm_shows_where_the_runtime_gives_it(tmp_path):
    def drawn(**hbm):
        snapshot = Snapshot(1, (Core(0, **hbm),), Core(None))
        return dashboard.running(
            Scene(Heading(Layout("tpu", 1, 1, "v5e"), "cores"), Run("x", tmp_path), snapshot), True
        )

    assert "HBM" not in drawn() and "2.0 GiB of 16.0 GiB" in drawn(hbm_used=2**31, hbm_limit=2**34)
