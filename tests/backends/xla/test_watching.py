"""Watching changes no graph, and takes no error from the training."""

import pytest

LOOP = """%%tpu_train --cores {layout}
import torch_xla.debug.metrics as metrics
model = tpu.replicate(nn.Linear(2, 1))
optimizer, total = torch.optim.SGD(model.parameters(), 0.0), torch.zeros(1).to(tpu.device)
torch_xla.sync()
for step in range(1, 41):
    optimizer.zero_grad()
    loss = model(torch.ones(2).to(tpu.device)).sum()
    loss.backward()
    xm.optimizer_step(optimizer)
    total += 2
    {before}
    torch_xla.sync()
    {after}
compiles = tpu.gather(metrics.counter_value("UncachedCompile"))
"""


@pytest.mark.parametrize("layout", ["1", "2"])
def test_logging_a_running_total_costs_no_compile_and_loses_no_point(kernel, layout):
    kernel.run(LOOP.format(layout=layout, before="pass", after="pass"))
    unlogged = kernel.value("compiles")
    before = "tpu.log(each=total); tpu.is_master and step % 5 == 0 and tpu.log(some=total)"
    kernel.run(LOOP.format(layout=layout, before=before, after="tpu.log(later=total)"))
    every = [(step, 2 * step) for step in range(1, 41)]
    assert kernel.value("compiles") == unlogged
    assert kernel.last("[run.metrics[name] for name in ('each', 'some', 'later')]") == [every, every[4::5], every]


@pytest.mark.parametrize(("who", "is_noted"), [("tpu.is_master", True), ("True", False)])
def test_a_value_computed_for_the_log_on_some_cores_is_noted(kernel, who, is_noted):
    cell = kernel.run(LOOP.format(layout="2", before=f"{who} and tpu.log(norm=model.weight.norm())", after="pass"))
    assert ("Only some cores gave tpu.log norm" in cell.summary) == is_noted


@pytest.mark.heavy
def test_a_failed_launch_reaches_the_training_though_the_fetcher_met_it_first(new_kernel):
    kernel = new_kernel(PJRT_CPU_ASYNC_CLIENT="0")
    kernel.run("%tpu_setup --device cpu --cores 1")
    _, found = kernel.fail("""%%tpu_train
import resource, torch, torch_xla
from tpu_magic.worker.core import current
model = tpu.replicate(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
resource.setrlimit(resource.RLIMIT_AS, (2**38, 2**38))
for step in range(6):
    loss = model(torch.ones(2).to(tpu.device)).sum()
    loss.backward()
    optimizer.step()
    if step == 3:
        big = loss.detach().expand(2**20, 2**20) + 1
    torch_xla.sync()
    current().scalars.publish()
""")
    assert "Out of memory" in found.message and "torch_xla.sync()" in found.message


def test_a_pending_value_is_logged_under_spmd(kernel):
    loop = "for n in range(20):\n    tpu.log(v=torch.ones(2).to(tpu.device).sum() + n)\n    torch_xla.sync()"
    kernel.run(f"%%tpu_train --mode spmd\n{loop}")
    assert [value for _, value in kernel.last("run.metrics['v']")] == list(range(2, 22))
