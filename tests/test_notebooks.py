import nbformat
import pytest
from command_line import tpu_magic
from harness import ROOT
from shipped_notebooks import notebook_cells

from tpu_magic.machine.chips import find_chips

NOTEBOOKS = ROOT / "notebooks"
OLD_STYLE = [
    """VERSION = "nightly"  #@param ["1.5", "nightly"]
!curl https://example.org/pytorch/xla/master/contrib/scripts/env-setup.py -o pytorch-xla-env-setup.py
!python pytorch-xla-env-setup.py --version $VERSION""",
    """import os
os.environ["XRT_TPU_CONFIG"] = "localservice;0;localhost:51011"
import torch, torch_xla.core.xla_model as xm, torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.distributed.parallel_loader as pl
torch.manual_seed(0)
inputs = torch.randn(64, 2)
data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
WRAPPED, FLAGS = xmp.MpModelWrapper(torch.nn.Linear(2, 1)), {"lr": 0.1}""",
    """def _mp_fn(rank, flags):
    device = xm.xla_device()
    model = WRAPPED.to(device)
    sampler = torch.utils.data.DistributedSampler(data, num_replicas=xm.xrt_world_size(), rank=xm.get_ordinal())
    loader = torch.utils.data.DataLoader(data, batch_size=4, sampler=sampler)
    optimizer = torch.optim.SGD(model.parameters(), flags["lr"])
    for epoch in range(4):
        for x, y in pl.ParallelLoader(loader, [device]).per_device_loader(device):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            xm.optimizer_step(optimizer)
    xm.save(model.state_dict(), "model.pt")""",
    "%%time\nxmp.spawn(_mp_fn, args=(FLAGS,), nprocs=8, start_method='fork')",
]


def run_notebook(kernel, path):
    """As a batch run, on virtual cores."""
    kernel.set_limits(mismatch=1, doomed_rescuer=0.5)
    return [kernel.run(source, attended=False) for source in notebook_cells(path)]


@pytest.mark.heavy
def test_a_notebook_from_2021_is_migrated_and_trains(kernel):
    cells = list(map(nbformat.v4.new_code_cell, OLD_STYLE))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), kernel.directory / "old.ipynb")
    assert "Nothing is left to do" in tpu_magic("check", "old.ipynb", "--fix", "new.ipynb", cwd=kernel.directory).stdout
    assert tpu_magic("check", "new.ipynb", cwd=kernel.directory).returncode == 0
    run_notebook(kernel, kernel.directory / "new.ipynb")
    assert kernel.last("[core.steps for core in run.cores]") == [32, 32]
    assert kernel.value("torch.load('model.pt')['weight'].tolist()[0]") == pytest.approx([1, 1], abs=0.05)


@pytest.mark.heavy
def test_quickstart(kernel):
    run_notebook(kernel, NOTEBOOKS / "quickstart.ipynb")
    assert kernel.value("accuracy") >= 0.95 and kernel.last("(len(run.cores), run.warnings)") == (2, [])


def test_hang_recovery(kernel):
    assert (
        "succeeded on attempt 2, and we still have"
        in run_notebook(kernel, NOTEBOOKS / "hang_recovery.ipynb")[-1].stdout
    )


@pytest.mark.parametrize("name", ["hugging_face", "lightning"])
@pytest.mark.recipes
def test_framework_examples(kernel, name):
    cells = run_notebook(kernel, NOTEBOOKS / f"{name}.ipynb")
    losses = [value for _, value in kernel.last("run.metrics['loss']")]
    assert "accuracy" in cells[-1].stdout and sum(losses[-3:]) < sum(losses[:3]) and kernel.warnings() == {}


@pytest.mark.recipes
def test_the_selftest_on_virtual_cores(kernel):
    verdicts = run_notebook(kernel, NOTEBOOKS / "tpu_selftest.ipynb")[-1].stdout
    assert "FAILED" not in verdicts and (verdicts.count("passed"), verdicts.count("needs a TPU")) == (12, 4), verdicts
    assert "and XLA needs 0." in verdicts and "% asleep" in verdicts and "needs somebody to click" in verdicts
    assert "passed" in (kernel.directory / "tpu_selftest_report.ipynb").read_text()


def test_the_selftest_notes_a_click_while_a_cell_runs(kernel):
    first, *_, clicking, _ = notebook_cells(NOTEBOOKS / "tpu_selftest.ipynb")
    kernel.run(first)
    cell = kernel.start(clicking)
    kernel.click("Stop", during=cell)
    kernel.succeed(cell)
    assert "has not said that it draws them; the click has arrived" in kernel.value(
        "results['widgets while a cell runs']"
    )


@pytest.mark.tpu
@pytest.mark.skipif(find_chips() is None, reason="there is no TPU")
def test_the_selftest_on_a_tpu(new_kernel):
    kernel = new_kernel(PJRT_DEVICE="TPU")
    kernel.run("import os\nif 'TPU_ACCELERATOR_TYPE' not in os.environ:\n    del os.environ['TPU_SKIP_MDS_QUERY']")
    cells = nbformat.read(NOTEBOOKS / "tpu_selftest.ipynb", 4).cells
    results = [kernel.run(cell.source, attended=False) for cell in cells if cell.cell_type == "code"]
    assert "FAILED" not in results[-1].stdout
