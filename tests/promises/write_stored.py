"""Writes samples of the stored formats: `write_stored.py RELEASE FOLDER`, where RELEASE is a checkout of one.

Run it once on each Python, since saved variables open only on the Python that wrote them.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from harness import Kernel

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
VARIABLES = """
model = Net(2, 1)
model.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([3.0])})
optimizer = torch.optim.SGD(model.parameters(), 0.5)
large, array = torch.ones(2**14), np.arange(3)
row, double = large[:2], lambda x: SCALE * x
from tpu_magic import tpu
"""


def main(release, target):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        kernel = Kernel(folder, PYTHONPATH=release)
        assert kernel.value("__import__('tpu_magic').__file__").startswith(release)
        kernel.run(f"%load_ext tpu_magic\n{DEFINITIONS}")
        if not (target / "runs").exists():
            target.mkdir(parents=True, exist_ok=True)
            kernel.run(TRAIN)
            (target / "undisturbed.txt").write_text(repr(kernel.value("model.weight.tolist(), notes['seen']")) + "\n")
            kernel.fail(FAIL)
            shutil.copytree(folder / ".tpu_magic", target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("lock"))
        kernel.run(f"%reset -f\n{DEFINITIONS}{VARIABLES}")
        kernel.run("%%tpu_train --cores 1\ntpu.log(score=1)")
        kernel.run("run = __import__('tpu_magic').last_run()")
        kernel.attempt("%tpu_reset --kernel")
        (saved,) = folder.glob(".tpu_magic/restart/*.variables")
        shutil.copy(saved, target / "python-{}.{}.variables".format(*sys.version_info))
        kernel.close()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
