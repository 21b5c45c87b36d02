"""What the other modes have works in mode single too."""

import re

import pytest

DATA = """
import tpu_magic
torch.manual_seed(0)
X = torch.randn(32, 3)
data, model = TensorDataset(X, X.sum(1, keepdim=True)), nn.Linear(3, 1)
def train(model, optimizer, shuffle=True):
    for x, y in DataLoader(data, 8, shuffle):
        optimizer.zero_grad()
        F.mse_loss(model(x.cuda()), y.cuda()).backward()
        optimizer.step()
"""
START = "optimizer = torch.optim.SGD(model.cuda().parameters(), 0.1, momentum=0.9)\n"
WEIGHTS = "model.weight.flatten().tolist()"


@pytest.fixture
def kernel(keeper):
    keeper.run(DATA)
    return keeper


def test_the_dashboard_has_a_line_for_each_chip(kernel):
    cell = kernel.start(f"%%tpu_train --cores 4\n{START}train(model, optimizer)\nwhile not os.path.exists('go'): pass")
    shares = [("0", "0 to 1"), ("1", "2 to 3"), ("2", "4 to 5"), ("3", "6 to 7")]
    kernel.until(lambda: re.findall(r"chip (\d).*?rows (\d to \d) of 8", kernel.dashboard) == shares, during=cell)
    (kernel.directory / "go").touch()
    assert "chip 3" in kernel.succeed(cell).html and kernel.last("len(run.metrics['loss'])") == 4
    assert kernel.value("tpu_magic.runs()[0].mode") == "single"


def test_a_hang_is_named_and_the_weights_are_rescued(kernel):
    cell, found = kernel.fail(f"%%tpu_train --hang-timeout 2\n{START}train(model, optimizer)\ntime.sleep(999)", False)
    assert found.code == "stall" and "line 4:  time.sleep(999)" in found.message and "at step 4: model" in cell.summary
    kernel.run("before = F.mse_loss(model(X), data[:][1]).item()\n%tpu_runs --restore")
    assert kernel.value("F.mse_loss(model(X), data[:][1]).item() < before / 2")


def test_a_retry_ends_as_an_undisturbed_run(kernel):
    code = f"""%%tpu_train --retries 1 --seed 0
model = nn.Sequential(nn.Dropout(), nn.Linear(3, 1))
{START}for epoch in tpu.epochs(3, model=model, optimizer=optimizer):
    train(model, optimizer)
    if (epoch, tpu.attempt) == (CRASH, 1): os._exit(1)"""
    kernel.run(code.replace("CRASH", "None"))
    undisturbed = kernel.value("model[1].weight.tolist()")
    kernel.run(code.replace("CRASH", "1"))
    assert kernel.value("model[1].weight.tolist()") == undisturbed and kernel.last("run.attempts") == 2


def test_a_checkpoint_of_mode_cores_resumes_in_mid_epoch(kernel):
    code = """optimizer = torch.optim.SGD(tpu.replicate(model).parameters(), 0.1, momentum=0.9)
loader, step = tpu.loader(data, 4, shuffle=True), tpu.resume(model=model, optimizer=optimizer)
while step < END:
    for x, y in loader:
        F.mse_loss(model(x), y).backward()
        tpu.step(optimizer)
        tpu.checkpoint(step := step + 1, model=model, optimizer=optimizer)
        if step == END: break"""
    kernel.run(f"%%tpu_train --mode cores --name a\nEND = 6\n{code}")
    kernel.run(f"%%tpu_train --name a\nEND = 9\n{code}")
    assert kernel.last("run.mode, run.cores[0].steps") == ("single", 3)
    resumed = kernel.value(WEIGHTS)
    kernel.run(DATA)
    kernel.run(f"%%tpu_train --mode cores\nEND = 9\n{code}")
    assert resumed == pytest.approx(kernel.value(WEIGHTS), abs=1e-5)


def test_the_best_epoch_is_chosen_by_all_of_the_data(kernel):
    kernel.run("""%%tpu_train
model = nn.Linear(1, 1).cuda()
for epoch in tpu.epochs(2, maximize="right", model=model):
    model.bias.data.fill_(epoch)
    rights = torch.tensor([[1, 0, 1, 0], [0, 1, 1, 1]])[epoch]
    tpu.log(right=sum(batch.sum() for batch in tpu.loader(rights, 1)))""")
    assert kernel.value("model.bias.item()") == 1


def test_a_call_and_a_script_train_as_a_cell_does(kernel):
    fit = f"def fit(model):\n    {START}    train(model, optimizer, False)\n    return {WEIGHTS}\n"
    kernel.run(f"{fit}weights = tpu_magic.call(fit, model)")
    assert kernel.last("run.mode") == "single" and kernel.value(f"weights == {WEIGHTS}")
    imports = "import torch, torch.nn as nn, torch.nn.functional as F\nfrom torch.utils.data import *"
    (kernel.directory / "train.py").write_text(f"{imports}{DATA}{fit}print(fit(model))")
    assert kernel.run("%tpu_run train.py").stdout == f"{kernel.value('weights')}\n"
    assert kernel.last("run.mode") == "single"


def test_a_module_that_speaks_of_cores_is_run_on_each(kernel):
    (kernel.directory / "per_core.py").write_text("from tpu_magic import tpu\ndef ranks(): return tpu.gather(tpu.rank)")
    kernel.run("%%tpu_train\nimport per_core\nranks = per_core.ranks()")
    assert kernel.value("ranks") == [0, 1]


def test_the_debugger_reads_a_split_batch(kernel):
    cell = kernel.start("%%tpu_train\nfor x in DataLoader(range(4), 4):\n    y = x.cuda() * 2\n    breakpoint()")
    kernel.type(cell, "y.tolist()", "[0, 2, 4, 6]")
    kernel.type(cell, "continue")
    assert "succeeded" in kernel.succeed(cell).summary


def test_a_spawn_is_refused_with_the_mode_to_use(kernel):
    assert "--mode once" in kernel.fail("%%tpu_train --mode single\nxmp.spawn(print)")[1].fix
