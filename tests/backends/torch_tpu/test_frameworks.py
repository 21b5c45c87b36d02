"""accelerate, the Trainer and Lightning under TorchTPU: each trains correctly, or is refused."""

import pytest
from harness import HAS_TORCH_TPU

pytestmark = pytest.mark.skipif(not HAS_TORCH_TPU, reason="needs `make test-torch-tpu`")
ACCELERATED = """
accelerator = {accelerator}
net = nn.Linear(2, 1)
net, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1))
accelerator.backward(net(torch.ones(2, device=accelerator.device)).sum())
optimizer.step()
is_on_the_device = net.weight.device.type == tpu.device.type
"""


@pytest.mark.parametrize("accelerator", ["Accelerator()", "object.__new__(Accelerator)"])
def test_accelerate_never_trains_on_several_cores(either, accelerator):
    _, found = either.fail(
        "%%tpu_train\nfrom accelerate import Accelerator" + ACCELERATED.format(accelerator=accelerator)
    )
    assert found.code == "backend-mismatch" and "--cores 1" in found.fix
    assert either.last("[core.steps for core in run.cores]") == [0, 0]


def test_accelerate_trains_on_the_device_of_one_core(either):
    either.run(
        "%%tpu_train --cores 1\nfrom accelerate import Accelerator" + ACCELERATED.format(accelerator="Accelerator()")
    )
    assert either.value("is_on_the_device") and either.last("run.cores[0].steps") == 1


@pytest.mark.parametrize(
    "cell",
    [
        "\nimport lightning as L\nopen('started', 'w')\nL.Trainer(accelerator='tpu')",
        "\nfrom accelerate import notebook_launcher\nopen('started', 'w')\nnotebook_launcher(print)",
        "--mode spmd\nopen('started', 'w')",
    ],
)
def test_what_needs_torch_xla_is_refused_before_it_starts(either, cell):
    _, found = either.fail(f"%%tpu_train {cell}")
    assert found.code == "backend-mismatch" and "--backend xla" in found.fix
    assert not (either.directory / "started").exists()


def test_a_trainer_runs_on_one_core_and_is_refused_on_two(either):
    cell = """
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
config = BertConfig(vocab_size=9, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
arguments = TrainingArguments("out", per_device_train_batch_size=2, max_steps=1, report_to="none", save_strategy="no")
config._attn_implementation = "eager"  # the other needs a chip
bert = BertForSequenceClassification(config)
Trainer(bert, arguments, train_dataset=[dict(input_ids=[1, 2], labels=1)] * 4).train()
is_on_the_device = bert.device.type == tpu.device.type
"""
    assert either.fail(f"%%tpu_train{cell}")[1].code == "backend-mismatch"
    either.run(f"%%tpu_train --cores 1{cell}")
    assert either.value("is_on_the_device") and either.last("run.cores[0].steps") == 1
