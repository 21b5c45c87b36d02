"""Mixed precision keeps float32 weights, and a rehearsal takes the branches that accelerate has for a TPU."""

import pytest

# An update of 1e-5 to a weight of 1 vanishes in bfloat16.
NET = """
class Net(nn.Linear):
    def forward(self, x, labels=None):
        output = super().forward(x)
        open("computed-in", "w").write(str(output.dtype))
        return {"loss": output.float().sum()}
model = Net(2, 2, bias=False)
nn.init.ones_(model.weight)
"""


def assert_four_small_updates_under_autocast(kernel):
    assert kernel.value("model.weight.flatten().tolist()") == pytest.approx([1 - 4e-5] * 4, abs=1e-6)
    assert (kernel.directory / "computed-in").read_text() == "torch.bfloat16" and kernel.warnings() == {}
    assert kernel.value("model(torch.ones(1, 2))['loss'].item()") == pytest.approx(4 - 16e-5, abs=1e-5)


@pytest.mark.parametrize(("layout", "downcast"), [("2", ""), ("1x2", "1")])
def test_accelerates_bf16_is_autocast_over_float32_weights(kernel, layout, downcast):
    kernel.run(f"{NET}\nos.environ['ACCELERATE_DOWNCAST_BF16'] = {downcast!r}")
    cell = kernel.run(f"""%%tpu_train --cores {layout}
from accelerate import Accelerator
accelerator = Accelerator(mixed_precision="bf16")
net, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-5, weight_decay=0))
for x in accelerator.prepare(DataLoader(torch.ones(8, 2))):
    accelerator.backward(net(x)["loss"])
    optimizer.step()
    optimizer.zero_grad()
variables = [name for name in os.environ if name.startswith("XLA_") and name.endswith("_BF16")]
""")
    assert kernel.value("variables") == [] and "autocast over float32 weights" in cell.summary
    assert_four_small_updates_under_autocast(kernel)


@pytest.mark.heavy
@pytest.mark.parametrize("sharding", ["", "fsdp='full_shard', fsdp_config={'xla': True, 'xla_fsdp_v2': True}"])
def test_so_is_a_trainers(kernel, sharding):
    kernel.run(NET)
    kernel.run(f"""%%tpu_train
from transformers import Trainer, TrainingArguments
settings = dict(learning_rate=1e-5, lr_scheduler_type="constant", save_strategy="no", report_to="none", {sharding})
arguments = TrainingArguments("out", bf16=True, max_steps=4, per_device_train_batch_size=2, **settings)
Trainer(model, arguments, train_dataset=[dict(x=[1.0, 1.0], labels=0)] * 16).train()
""")
    assert_four_small_updates_under_autocast(kernel)


def test_the_cells_own_choice_of_the_variable_stays(kernel):
    kernel.run("%%tpu_train\nos.environ['XLA_USE_BF16'] = '1'\nchosen = os.environ['XLA_USE_BF16']")
    assert kernel.value("chosen") == "1"


def test_a_rehearsal_refuses_fp16_as_a_tpu_does(kernel):
    _, found = kernel.fail("%%tpu_train\nfrom accelerate import Accelerator\nAccelerator(mixed_precision='fp16')")
    assert "fp16" in found.message and "bf16" in found.fix
