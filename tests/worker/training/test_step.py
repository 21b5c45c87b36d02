"""`tpu.step` on N cores is one CPU step on the joined batch."""

import pytest

SETUP = """
import copy
torch.manual_seed(0)
start = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
data = TensorDataset(torch.randn(16, 3), 5 * torch.randn(16, 1))
def on_the_cpu(clip):
    model = copy.deepcopy(start)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x, y in DataLoader(data, 8):
        F.mse_loss(model(x), y).backward()
        clip and nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step(), optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).tolist()
"""
LOOP = """%%tpu_train {flags}
model = tpu.replicate(copy.deepcopy(start))
wrapped, make = model, torch.optim.SGD
{wrap}
optimizer = make(wrapped.parameters(), lr=0.1, momentum=0.9)
for x, y in tpu.loader(data, 8 // tpu.world_size):
    F.mse_loss(wrapped(x), y).backward()
    tpu.step(optimizer, clip={clip})
"""
WRAPS = {
    "plain": ("--cores 4", ""),
    "threads": ("--cores 1x2", ""),
    "DDP": (
        "",
        "import torch.distributed as dist, torch_xla.distributed.xla_backend\n"
        "dist.init_process_group('xla', init_method='xla://')\n"
        "wrapped = nn.parallel.DistributedDataParallel(model)",
    ),
    "FSDP": ("", "from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as FSDP\nwrapped = FSDP(model)"),
    "ZeRO": (
        "",
        "from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer as Zero\n"
        "make = lambda weights, **options: Zero(weights, torch.optim.SGD, grad_clipping=False, **options)",
    ),
    "SPMD": ("--mode spmd", ""),
}


@pytest.mark.parametrize(("kind", "clip"), [("plain", None), *((kind, 0.5) for kind in WRAPS)])
def test_it_equals_a_cpu_step_on_the_joined_batch(kernel, kind, clip):
    flags, wrap = WRAPS[kind]
    kernel.run(SETUP)
    kernel.run(LOOP.format(flags=flags, wrap=wrap, clip=clip))
    trained = kernel.value("nn.utils.parameters_to_vector(model.parameters()).tolist()")
    assert trained == pytest.approx(kernel.value(f"on_the_cpu({clip})"), abs=1e-5) and kernel.warnings() == {}


def test_bad_input(kernel):
    kernel.assert_refused(
        "model = tpu.replicate(nn.Linear(1, 1))\noptimizer = torch.optim.SGD(model.parameters(), 0.1)",
        {
            "tpu.step(model)": "takes an optimizer",
            "tpu.step(optimizer, clip=-1)": "largest norm",
            "tpu.step(optimizer)": "Call loss.backward() first",
            "tpu.step(torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1))": "are on the CPU",
        },
    )


@pytest.mark.parametrize("flags", ["", "--seed 1 --seed-per-core", "--seed-per-core"])
def test_each_core_has_its_own_noise_on_request_and_loaders_agree(kernel, flags):
    kernel.run(f"""%%tpu_train {flags}
import random
by_torch = [torch.rand(1, device=device).item() for device in ("cpu", tpu.device)]
noise = tpu.gather((random.random(), np.random.beta(1, 1), *by_torch))
seen = sum(tpu.gather(torch.cat(list(tpu.loader(torch.arange(8), 2, shuffle=True))).tolist()), [])
""")
    assert [a != b for a, b in zip(*kernel.value("noise"), strict=True)] == [bool(flags)] * 3 + [True]
    assert sorted(kernel.value("seen")) == list(range(8))


def test_a_rate_that_differs_between_the_cores_fails_the_run(kernel):
    kernel.run(SETUP)
    _, found = kernel.fail(LOOP.format(flags="", wrap="", clip=None).replace("lr=0.1", "lr=0.1 + tpu.rank"))
    assert found.code == "weights-diverged" and "optimizer's lr" in found.message and "tpu_magic.call" in found.fix
