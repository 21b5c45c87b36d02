"""What is particular to TorchTPU, on the real package. The rest is in ../test_contract.py."""

import os
import re
import sys

import pytest
from harness import HAS_TORCH_TPU, ROOT, SESSION, Kernel
from shipped_notebooks import notebook_cells, page_cells

pytestmark = pytest.mark.skipif(not HAS_TORCH_TPU, reason="needs `make test-torch-tpu`")
README = page_cells("README.md")[2]
PORTABLE = """%%tpu_train --mode cores {flags}
model = tpu.replicate(Net())
optimizer = torch.optim.AdamW(model.parameters())
loader = tpu.loader(train_set, batch_size=64, shuffle=True)
for epoch in tpu.epochs({epochs}, model=model, optimizer=optimizer):
    for x, y in loader:
        torch.nn.functional.cross_entropy(model(x), y).backward()
        tpu.step(optimizer)
"""
README_DATA = """
import torch
torch.manual_seed(0)
inputs = torch.randn(256, 8)
train_set = torch.utils.data.TensorDataset(inputs, (inputs.sum(1) > 0).long())
def Net():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
"""


@pytest.fixture
def on_the_device(either):
    if either.device != "plugin":
        pytest.skip("needs TorchTPU's own device")
    return either


def test_the_readmes_code_for_one_gpu_gets_one_chip_and_the_cpus_numbers(either):
    either.run(README_DATA)
    assert "uses one core of 2" in either.run(README).summary and either.last("run.mode") == "single"
    ours = either.value("model[0].weight.flatten().tolist()")
    either.run(README_DATA + README.removeprefix("%%tpu_train"))
    assert ours == pytest.approx(either.value("model[0].weight.flatten().tolist()"), abs=1e-4)


@pytest.mark.parametrize("shared_on_each_device", ["plugin"], indirect=True, scope="session")
def test_one_cell_gives_torch_xlas_weights_and_checkpoints_cross_both_ways(either):
    def train(kernel, flags, epochs):
        kernel.run(README_DATA)
        kernel.run(PORTABLE.format(flags=flags, epochs=epochs))
        return kernel.last("run.cores[0].steps"), kernel.value("model[0].weight.flatten().tolist()")

    xla = Kernel(either.directory, ROOT / ".venv/bin/python")
    try:
        xla.run("%load_ext tpu_magic\n%tpu_setup --device cpu --cores 2")
        _, expected = train(xla, "", 10)
        assert train(either, "", 10) == (20, pytest.approx(expected, abs=1e-5))
        train(xla, "--name both", 3)
        assert train(either, "--name both", 6)[0] == 6
        assert train(xla, "--name both", 10) == (8, pytest.approx(expected, abs=1e-5))
    finally:
        xla.close()


def test_the_run_says_what_computes(either):
    cell = either.run("%%tpu_train\nkind = tpu.device.type\nbackend = str(dist.get_backend())")
    is_host = either.device == "host"
    assert either.value("kind, backend") == (("cpu", "gloo") if is_host else ("tpu", "tpu_dist"))
    assert ("plain CPU tensors over gloo" in cell.text) == is_host and cell.stdout == cell.stderr == ""


def test_a_move_keeps_ties_and_an_optimizer_from_before(on_the_device):
    on_the_device.run("""%%tpu_train --cores 1
whole = []
for move in (lambda net: net.to("tpu"), lambda net: net.to(tpu.device, torch.bfloat16), lambda net: net.tpu()):
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    (first, *_), = (group["params"] for group in torch.optim.SGD(net.parameters(), 0.1).param_groups)
    whole.append(move(net)[1].weight is net[0].weight is first and first.is_tpu)
""")
    assert on_the_device.value("whole") == [True] * 3


@pytest.mark.parametrize(
    ("line", "code", "fix"),
    [
        ("torch.tpu.device_count()", "xla-limitation", "torch.accelerator"),
        ("torch.special.airy_ai(torch.ones(2, device='tpu'))", "xla-limitation", "on the CPU"),
        (
            "next(iter(DataLoader([0], collate_fn=lambda _: torch.ones(1, device='tpu'), num_workers=1)))",
            "runtime-initialized",
            "datasets",
        ),
    ],
)
def test_its_own_errors_get_their_fix(on_the_device, line, code, fix):
    _, found = on_the_device.fail(f"%%tpu_train\n{line}")
    assert found.code == code and fix in found.fix and line in found.message


def test_compiles_are_counted_and_only_their_growth_is_warned_of(on_the_device):
    loop = """%%tpu_train --cores 1
net = tpu.replicate(nn.Linear(2, 1))
optimizer = torch.optim.AdamW(net.parameters())
for step in range(20):
    optimizer.param_groups[0]["lr"] *= 0.9
    net(torch.ones({rows}, 2).to(tpu.device)).sum().backward()
    {wait}
    tpu.step(optimizer)
"""
    on_the_device.run("%env TORCH_TPU_TIER2_COMPILATION_CACHE=disabled")
    steady = on_the_device.run(loop.format(rows=2, wait=""))
    assert on_the_device.last("run.compiles") > 7, steady.summary
    assert on_the_device.warnings() == {}
    on_the_device.run(loop.format(rows="step + 2", wait="net.weight.grad.cpu(), torch.accelerator.synchronize()"))
    assert "recompilation" in on_the_device.warnings()


def test_a_rank_reads_its_own_variables_although_the_launcher_has_loaded_torch_tpu(new_kernel, plugin):
    """As on a TPU, up to the runtime, which is the plug-in and so refuses a world of two."""
    kernel = new_kernel(sys.executable, TPU_LIBRARY_PATH=plugin)
    kernel.run("%tpu_setup --device cpu --cores 2\nimport tpu_magic.run.session as s, dataclasses")
    kernel.run("""
session = s.current_session()
session.layout = dataclasses.replace(session.layout, device="tpu", chip="v5e")
session.overrides = {"TORCH_TPU_TOPOLOGY": "2,1,1"}
""")
    _, found = kernel.fail("%%tpu_train --mode cores\npass")
    assert found.code == "topology-env" and "expected 1 or 4, but got 2" in found.message


@pytest.mark.parametrize(("chip", "topology"), [("v5e", "1,1,1"), ("7x", "1,1,1,1")])
def test_a_tpu_of_one_chip_starts_whatever_topology_is_preset(new_kernel, plugin, chip, topology):
    """Everything takes a TPU's path, and the plug-in takes the chip's place."""
    kernel = new_kernel(sys.executable, TPU_LIBRARY_PATH=plugin, TORCH_TPU_TOPOLOGY="2,4,1")
    kernel.run("%tpu_setup --device cpu --cores 1\nimport tpu_magic, dataclasses, os")
    kernel.run(f"{SESSION}.layout = dataclasses.replace({SESSION}.layout, device='tpu', chip={chip!r})")
    kernel.run("""
def on_the_chip(*_):
    import torch
    return (torch.ones(1, device="tpu") + 1).item(), os.environ["WORLD_SIZE"], os.environ["TORCH_TPU_TOPOLOGY"]
""")
    # Unlike a chip, the plug-in has no figures of its memory, and says so if the heartbeat has had time to ask.
    said = kernel.run("found = tpu_magic.call(on_the_chip)").stderr
    assert re.sub(r"(?s)\[core 0\] [^\n]*Failed to get allocator stats.*?getMemoryInfo\)\n", "", said) == ""
    assert kernel.value("found") == (2, "1", topology)


def test_mode_once_sets_no_ranks_variables_and_so_opens_all_chips(either):
    either.run("%%tpu_train --mode once\nfound = [n for n in os.environ if 'WORLD_SIZE' in n or 'VISIBLE' in n]")
    assert either.value("found") == [] and "opens all" in (ROOT / "docs/torch_tpu.md").read_text()


def compiles_and_hits(cell):
    return [int((re.search(rf"(\d+) {word}", cell.summary) or "00")[1]) for word in ("compile", "cache hit")]


def test_a_later_run_on_one_chip_takes_its_programs_from_the_cache(on_the_device):
    new_shape = tuple(byte + 2 for byte in os.urandom(3))  # the cache outlives the tests
    cell = f"%%tpu_train --cores 1\ntorch.ones({new_shape}, device='tpu').sin().sum().item()"
    first, second = (compiles_and_hits(on_the_device.run(cell)) for _ in range(2))
    assert first[0] > 0 and second == [0, sum(first)]
    assert re.search(r"Cache: +[1-9].* in /dev/shm/torch_tpu_cache", on_the_device.run("%tpu_doctor").stdout)
    on_the_device.run("%env TPU_MAGIC_COMPILE_CACHE=1")
    on_the_device.run(cell.replace("sin", "cos"))
    assert list(on_the_device.directory.glob(".tpu_magic/compile-cache/*/*.bin"))


def test_the_programs_are_not_listed_again_once_all_have_come_from_the_cache(on_the_device):
    for _ in range(2):
        on_the_device.run("""%%tpu_train --cores 1
from torch_tpu._internal.device import _device_ops_backend as native
from tpu_magic.backends.torch_tpu.compiles import CompileCounts
from unittest import mock
torch.ones(3, device="tpu").tan().sum().item()
counts = CompileCounts(spy := mock.Mock(wraps=native))
hits = [counts.read().hits for _ in range(20)][-1]
listings = spy._get_cache_stats.call_count
""")
    assert on_the_device.value("hits > 0, listings") == (True, 2)


def test_no_result_loads_torch_tpu_into_the_kernel(on_the_device):
    on_the_device.run("""%%tpu_train --cores 1
from torch_tpu._internal.device import _device_ops_backend as native
class Wrapper:
    def __init__(self, inner): self.inner = inner
    def __getattr__(self, name): return getattr(self.inner, name)
held, wrapped, count = (native, 1), Wrapper([1]), 2""")
    assert on_the_device.value("count, 'torch_tpu._internal.device' in sys.modules") == (2, False)


def test_when_operations_are_fused_values_are_read_only_at_the_end_of_a_step(new_kernel):
    kernel = new_kernel(TORCH_TPU_DEFER_AND_FUSE="1")
    kernel.run("%tpu_setup --device cpu --cores 1")
    kernel.run("""%%tpu_train
import threading, torch
from tpu_magic.protocol import counters
from tpu_magic.worker.core import current
readers, read, met = set(), torch.Tensor.cpu, []
torch.Tensor.cpu = lambda tensor: readers.add(threading.current_thread().name) or read(tensor)
net = tpu.replicate(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step in range(5):
    loss = net(torch.ones(2).to(tpu.device)).sum()
    tpu.log(doubled=loss * 2)
    beats = current().slot[counters.HEARTBEAT]
    while current().slot[counters.HEARTBEAT] < beats + 4:  # the plotting thread has its turn meanwhile
        threading.Event().wait(0.02)
    loss.backward()
    tpu.step(optimizer)
    met.append(torch.tpu._get_cache_misses())
""")
    assert kernel.value("list(readers), len(set(met[1:]))") == (["MainThread"], 1)
    loss, doubled = ([value for _, value in kernel.last(f"run.metrics[{name!r}]")] for name in ("loss", "doubled"))
    assert len(loss) == 5 and doubled == [2 * value for value in loss]


def test_the_selftest(on_the_device):
    cells = notebook_cells(ROOT / "notebooks/tpu_selftest.ipynb")
    verdicts = [on_the_device.run(cell, attended=False) for cell in cells][-1].stdout
    assert "FAILED" not in verdicts and (verdicts.count("passed"), verdicts.count("needs a TPU")) == (7, 2), verdicts
