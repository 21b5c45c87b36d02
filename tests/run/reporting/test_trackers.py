"""`--log-to`, and trackers from an earlier cell, on real event files and wandb's offline mode."""

import json

import pytest
from harness import SEND_METRICS

TRAINING = """%%tpu_train {flags}
model = tpu.replicate(nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in tpu.epochs(4, model=model):
    if (tpu.attempt, epoch) == {crash}: SEND_METRICS; os._exit(1)
    model.bias.sum().backward()
    tpu.step(optimizer)
    {log}
""".replace("SEND_METRICS", SEND_METRICS)


def scalars(folder):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator").EventAccumulator(str(folder))
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Reload().Tags()["scalars"]}


def wandb_rows(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    data, at, rows = file.read_bytes(), 7, []
    while at < len(data):  # a checksum, a length and a type before each record
        length = int.from_bytes(data[at + 4 : at + 6], "little")
        history, at = Record.FromString(data[at + 7 : at + 7 + length]).history, at + 7 + length
        rows += [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in history.item}]
    return list(filter(None, rows))


@pytest.fixture
def offline_wandb(new_kernel):
    """A kernel of its own, since wandb keeps a process beside it."""
    pytest.importorskip("wandb")
    kernel = new_kernel(offline=True, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    kernel.run("%tpu_setup --device cpu --cores 2\nimport os, time, torch, torch.nn as nn, wandb")
    yield kernel
    kernel.run("wandb.teardown()")


def test_tensorboard_gets_each_point_once_also_across_a_retry(kernel):
    pytest.importorskip("tensorboard")
    log = "tpu.log(acc=epoch + 10 * tpu.rank); tpu.rank and tpu.log(other=1); tpu.gather(0)"
    cell = kernel.run(TRAINING.format(flags="--log-to TensorBoard --name a --retries 1", crash=(1, 2), log=log))
    found = scalars(folder := kernel.directory / ".tpu_magic/tensorboard/a")
    assert found["acc"] == [(1, 0), (2, 1), (3, 2), (4, 3)] and str(folder) in cell.summary
    assert [[step for step, _ in found[name]] for name in ("loss", "other")] == [[1, 2, 3, 4]] * 2


def test_a_tracker_that_fails_does_not_end_the_training(kernel):
    pytest.importorskip("tensorboard")
    (kernel.directory / ".tpu_magic").mkdir()
    (kernel.directory / ".tpu_magic/tensorboard").touch()
    cell = kernel.run(TRAINING.format(flags="--log-to tensorboard", crash=None, log=""))
    assert "Not everything reached tensorboard" in cell.summary and kernel.last("run.cores[0].steps") == 4


def test_a_writer_from_an_earlier_cell_gets_core_0s_calls(kernel):
    pytest.importorskip("tensorboard")
    kernel.run("from torch.utils.tensorboard import SummaryWriter\nwriter = SummaryWriter('own')")
    log = "writer.add_scalar('mine', torch.tensor(epoch + 10 * tpu.rank).to(tpu.device), epoch)"
    kernel.run(TRAINING.format(flags="", crash=None, log=log))
    kernel.run("writer.close()")
    assert scalars(kernel.directory / "own") == {"mine": [(n, n) for n in range(4)]} and kernel.warnings() == {}


@pytest.mark.heavy
def test_wandb_with_a_run_of_ours_and_with_the_notebooks(offline_wandb):
    kernel = offline_wandb
    kernel.run(TRAINING.format(flags="--log-to wandb", crash=None, log="tpu.log(acc=epoch)"))
    rows = wandb_rows(kernel.directory)
    assert [(row["tpu_step"], row["acc"]) for row in rows if "acc" in row] == [(n + 1, n) for n in range(4)]

    kernel.run("os.mkdir('own'); run = wandb.init(dir='own')")
    kernel.run(TRAINING.format(flags="--log-to wandb", crash=None, log="wandb.log({'a': epoch}); run.log({'b': 1})"))
    kernel.run("run.log({'later': 1}); run.finish()")
    rows = wandb_rows(kernel.directory / "own")
    assert [sum(name in row for row in rows) for name in ("a", "b", "loss", "later")] == [4, 4, 4, 1]


@pytest.mark.parametrize(("flag", "said"), [("mlflow", "is not tensorboard, wandb"), ("wandb", "%pip install wandb")])
def test_a_tracker_that_is_not_there(kernel, flag, said):
    kernel.run("sys.modules['wandb'] = None")
    cell = kernel.attempt(f"%%tpu_train --log-to {flag}\npass")
    kernel.run("del sys.modules['wandb']")
    assert said in cell.stderr
