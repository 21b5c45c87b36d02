"""A large checkpoint is written while the training goes on. Here the write waits for a file named `go`."""

import pytest

SLOW_DISK = """%%tpu_train --name run --cores 2
from tpu_magic.worker.checkpointing import checkpoint
def slowly(*args, write=checkpoint.add_checkpoint):
    while not os.path.exists("go"):
        time.sleep(0.01)
    write(*args)
checkpoint.add_checkpoint = slowly
state = {"large": torch.zeros(10**7), "history": [1]}
tpu.checkpoint(1, state=state)
state["large"] += 1
state["history"].append(2)
tpu.gather(0)
print("went on")
"""
RESUME = """%%tpu_train --name run
state = {}
seen = tpu.resume(state=state), state["large"].sum().item(), state["history"]
"""


@pytest.mark.parametrize("ending", ["pass", "1 / 0", "if tpu.rank: os.kill(os.getpid(), 9)"])
def test_it_has_the_state_of_its_moment_and_is_whole_however_the_run_ends(kernel, ending):
    cell = kernel.start(SLOW_DISK + ending)
    shown = "went on" if ending == "pass" else "Finishing the last checkpoint"
    kernel.until(lambda: shown in cell.stdout + kernel.dashboard, during=cell)
    (kernel.directory / "go").touch()
    assert (kernel.finish(cell).status == "ok") == (ending == "pass")
    kernel.run(RESUME)
    assert kernel.value("seen") == (1, 0, [1])


def test_the_best_epoch_is_loaded_from_a_large_checkpoint(kernel):
    kernel.run("""%%tpu_train
model = tpu.replicate(nn.Linear(3000, 3000))
for epoch in tpu.epochs(3, model=model, minimize="loss"):
    nn.init.constant_(model.bias, epoch)
    tpu.log(loss=abs(epoch - 1))
""")
    assert kernel.value("model.bias.unique().tolist()") == [1] and kernel.warnings() == {}
