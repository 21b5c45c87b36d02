"""The cells that wrote the stored samples. The tests run them again to resume, so they must never change."""

DEFINITIONS = """
import numpy as np, torch, torch_xla.core.xla_model as xm
SCALE = 2
class Net(torch.nn.Linear):
    def forward(self, x):
        return SCALE * super().forward(x)
"""
TRAIN = """%%tpu_train --name sample --seed 1 --cores 2
model = Net(2, 1)
torch.nn.init.ones_(model.weight), torch.nn.init.zeros_(model.bias)
optimizer = torch.optim.Adam(tpu.replicate(model).parameters(), 0.125)
loader, notes = tpu.loader(torch.arange(32.0).view(16, 2), 2, shuffle=True), {"seen": [], "array": np.arange(3)}
start = step = tpu.resume(model=model, optimizer=optimizer, notes=notes)
for x in loader:
    optimizer.zero_grad()
    model(x).mean().backward()
    xm.optimizer_step(optimizer)
    notes["seen"].append(x.tolist())
    step += 1
    if step == 2:
        tpu.checkpoint(step, model=model, optimizer=optimizer, notes=notes)
tpu.log(score=float("nan"))
print("the end of core", tpu.rank)
"""
FAIL = "%%tpu_train --cores 2\nmodel(torch.ones(2))\n1 / (1 - tpu.rank)\nxm.rendezvous('never')"

# Each of these trains `model` in four steps. While the file `crash` exists, it dies after the second one's checkpoint.
_COMMON = """
import os, numpy as np, torch
def crash_at(step):
    if step == 2 and os.path.exists("crash"):
        os._exit(1)
def filled(model):
    for number, parameter in enumerate(model.parameters()):
        parameter.data.copy_(torch.arange(parameter.numel()).add(number).sin().view_as(parameter))
    return model
"""
_EPOCHS = """%%tpu_train --name {name} --seed 1 --cores 2 --mode {mode}
model = filled(torch.nn.Sequential(torch.nn.Linear(4, 4)))
{wrap}
optimizer = torch.optim.Adam(wrapped.parameters(), 0.125)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
for epoch in tpu.epochs(4, model=wrapped, optimizer=optimizer, scheduler=scheduler, minimize="error"):
    crash_at(epoch)
    wrapped(torch.ones(2, 4, device=tpu.device)).pow(2).sum().backward()
    tpu.step(optimizer)
    scheduler.step()
    tpu.log(error=-epoch)
"""
_FSDP = """from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
wrapped = XlaFullyShardedDataParallel(tpu.replicate(model))"""
_SPMD = """import torch_xla.distributed.spmd as xs
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel
wrapped = SpmdFullyShardedDataParallel(model, mesh=xs.Mesh(np.arange(2), (2,), ("fsdp",)))"""
_HUGGING_FACE = """%%tpu_train --name hugging-face --cores 2
from transformers import Trainer, TrainingArguments
class Regression(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).pow(2).mean()}
class Crashing(Trainer):
    def training_step(self, *args, **kwargs):
        crash_at(self.state.global_step)
        return super().training_step(*args, **kwargs)
model = filled(Regression(2, 1))
rows = [dict(x=torch.tensor([n / 8, 1.0]), labels=torch.tensor([n % 3.0])) for n in range(8)]
arguments = TrainingArguments(
    "out", max_steps=4, save_steps=2, learning_rate=0.125, per_device_train_batch_size=2, report_to="none"
)
Crashing(model, arguments, train_dataset=rows).train()
"""
_LIGHTNING = """%%tpu_train --name lightning --cores 2
import lightning as L
class Regression(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = filled(torch.nn.Linear(2, 1))
    def training_step(self, batch):
        crash_at(self.global_step)
        return self.layer(batch).pow(2).mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.125)
model = Regression()
trainer = L.Trainer(accelerator="tpu", max_epochs=2, logger=False, default_root_dir="lightning")
trainer.fit(model, torch.utils.data.DataLoader(torch.arange(16.0).view(8, 2), 2))
"""
INTERRUPTED = {
    "epochs": (_COMMON, _EPOCHS.format(name="epochs", mode="cores", wrap="wrapped = tpu.replicate(model)")),
    "fsdp": (_COMMON, _EPOCHS.format(name="fsdp", mode="cores", wrap=_FSDP)),
    "spmd": (_COMMON, _EPOCHS.format(name="spmd", mode="spmd", wrap=_SPMD)),
    "hugging-face": (_COMMON, _HUGGING_FACE),
    "lightning": (_COMMON, _LIGHTNING),
}
WEIGHTS = "torch.nn.utils.parameters_to_vector(model.parameters()).tolist()"

INPUTS = """
import pandas
given = Net(2, 1)
given.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
given_optimizer = torch.optim.SGD(given.parameters(), 0.5, momentum=0.5)
oof, scores, frame, untouched, gone = np.zeros(3), [1], pandas.DataFrame({"x": [1, 2]}), np.ones(2**18), 1
class CFG:
    lr = 1
"""
RESULTS = """%%tpu_train --cores 1
import functools
from tpu_magic.transfer.to_cores.tracker_proxies import StandIn
tpu.replicate(given)(torch.ones(2, device=tpu.device)).backward()
tpu.step(given_optimizer)
class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Net(1, 1, bias=False), Net(1, 1, bias=False)
        self.second.weight = torch.nn.init.constant_(self.first.weight, 3)
    def forward(self, x):
        return self.second(self.first(x))
tied = tpu.replicate(Tied())
clipped = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.constant_(clipped.weight, 50)
torch.nn.utils.parametrize.register_parametrization(clipped, "weight", torch.nn.ReLU6())
holder = {"layer": tied.first, "untouched": untouched}
large = torch.arange(2.0**14)
row, on_device, array = large[:2], torch.ones(2, device=tpu.device).bfloat16() + 1, np.arange(3)
oof[1] = 7
scores.append(2)
frame = frame.assign(y=frame.x * 2).to_dict("list")
CFG.lr = 5
triple = functools.lru_cache(lambda x: 3 * x)
tracker = StandIn("key", {"log_dir": "logs"})
del gone, StandIn
"""
# No core can answer, so the weights come from the checkpoint.
RESCUE = """%%tpu_train --cores 1
rescued = tpu.replicate(Net(1, 1, bias=False))
torch.nn.init.constant_(rescued.weight, 4)
tpu.checkpoint(1, rescued=rescued)
__import__("os")._exit(1)
"""

VARIABLES = """
model = Net(2, 1)
model.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
optimizer = torch.optim.SGD(model.parameters(), 0.5)
large, array = torch.ones(2**14), np.arange(3)
row, double = large[:2], lambda x: SCALE * x
from tpu_magic import tpu
"""
# The samples of d12435b lack these.
MORE_VARIABLES = """
import functools, tpu_magic
cached = functools.lru_cache(lambda x: x + 1)
clipped = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.constant_(clipped.weight, 50)
torch.nn.utils.parametrize.register_parametrization(clipped, "weight", torch.nn.ReLU6())
diagnosis = tpu_magic.diagnose("Runtime is already initialized")
error = tpu_magic.RunError(diagnosis)
"""
