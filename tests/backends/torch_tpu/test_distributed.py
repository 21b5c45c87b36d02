"""Code that uses torch.distributed itself, on the real TorchTPU."""

import pytest
from harness import HAS_TORCH_TPU

pytestmark = pytest.mark.skipif(not HAS_TORCH_TPU, reason="needs `make test-torch-tpu`")
DDP = """%%tpu_train
torch.manual_seed(tpu.rank)
net = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), {layer}).to(tpu.device))
optimizer = torch.optim.SGD(net.parameters(), 0.1)
{line}
for step in range({steps}):
    loss = net(torch.randn(4, 2).to(tpu.device)).square().mean()
    loss.backward()
    {step}
both = tpu.gather(net.module[0].weight.tolist())
"""


def ddp(steps="4", layer="", line="", step="optimizer.step(); optimizer.zero_grad()"):
    return DDP.format(steps=steps, layer=layer, line=line, step=step)


@pytest.mark.parametrize(
    "variant",
    [
        {"layer": "nn.BatchNorm1d(2)"},
        {"step": "tpu.step(optimizer)"},
        {"line": "net.register_comm_hook(None, dist.algorithms.ddp_comm_hooks.default_hooks.bf16_compress_hook)"},
    ],
)
def test_ddp_keeps_the_cores_equal(either, variant):
    cell = either.run(ddp(**variant))
    assert either.value("both[0] == both[1]") and either.warnings() == {} and cell.stderr == ""


def test_ddp_averages_once_and_works_on_one_core(either):
    cell = """
net = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False).to(tpu.device))
optimizer, before = torch.optim.SGD(net.parameters(), 1), net.module.weight.item()
net(torch.tensor([tpu.rank + 1.0]).to(tpu.device)).backward()
tpu.step(optimizer)
moved = before - net.module.weight.item()
"""
    for cores, mean in ((2, 1.5), (1, 1)):
        either.run(f"%%tpu_train --cores {cores}{cell}")
        assert either.value("moved") == pytest.approx(mean)


@pytest.mark.parametrize(
    ("steps", "layer", "line"),
    [
        ("3 + tpu.rank", "", "loss.backward()"),
        ("1 + tpu.rank", "", "loss = net("),
        ("3 + tpu.rank", "nn.BatchNorm1d(2)", "loss = net("),
    ],
)
def test_a_mismatch_inside_ddp_is_named_by_core_and_line(either, steps, layer, line):
    either.set_limits(mismatch=1)
    _, found = either.fail(ddp(steps, layer).rpartition("both =")[0], attended=False)
    assert found.code == "collective-mismatch" and line in found.message, found.message
    assert "core 0 finished" in found.message


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("dist.all_reduce(torch.ones(2 + tpu.rank).to(tpu.device))", "all_reduce of float32 [3]"),
        ("dist.broadcast(torch.ones(2).to(tpu.device), src=tpu.rank)", "src=1"),
        ("dist.barrier() if tpu.rank else tpu.gather(0)", "core 1 called barrier"),
    ],
)
def test_calls_that_differ_are_named(either, line, said):
    either.set_limits(mismatch=1)
    _, found = either.fail(f"%%tpu_train\n{line}", attended=False)
    assert found.code == "collective-mismatch" and said in found.message and line in found.message


def test_code_for_torchrun_runs_with_every_collective(either):
    either.run("""%%tpu_train
dist.init_process_group("tpu_dist")
rank, size = int(os.environ["RANK"]), dist.get_world_size()
new = lambda *values: torch.tensor(values, dtype=torch.float32).to(tpu.device)
most, parts, whole, share, swapped, sent = new(rank), [new(0), new(0)], new(0, 0), new(0), new(0, 0), new(rank + 7)
dist.all_reduce(most, dist.ReduceOp.MAX, async_op=True).wait()
dist.all_gather(parts, new(rank))
dist.all_gather_into_tensor(whole, new(rank + 2))
dist.reduce_scatter_tensor(share, new(1, 2))
dist.all_to_all_single(swapped, new(rank, rank + 10))
dist.send(sent, 0) if rank else dist.recv(sent, 1)
alone = dist.new_group([1])
if rank:
    dist.all_reduce(most, group=alone)
objects = [None] * size
dist.all_gather_object(objects, "x" * rank)
dist.barrier()
dist.destroy_process_group()
found = [value.tolist() for value in (most, torch.cat(parts), whole, share, swapped, sent)], objects
""")
    assert either.value("found") == ([[1], [0, 1], [2, 3], [2], [0, 1], [8]], ["", "x"])


@pytest.mark.parametrize("shared_on_each_device", ["host"], indirect=True, scope="session")
def test_a_collective_inside_torch_compile_is_traced_and_counts_as_a_reduction(either):
    either.run("""%%tpu_train
@torch.compile(backend="aot_eager", fullgraph=True)
def reduce(gradient):
    dist.all_reduce(gradient, op=dist.ReduceOp.SUM)
net = tpu.replicate(nn.Linear(2, 1, bias=False))
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for _ in range(4):
    net(torch.full((2,), tpu.rank + 1.0)).backward()
    reduce(net.weight.grad)
    optimizer.step()
both = tpu.gather(net.weight.tolist())
""")
    assert either.value("both[0] == both[1]") and either.warnings() == {}


def test_a_sharded_model_is_averaged_once_and_never_passed_off_as_whole(either):
    sharded = """%%tpu_train
from torch.distributed.fsdp import fully_shard
net = fully_shard(tpu.replicate(nn.Linear(1, 2, bias=False)))
optimizer, before = torch.optim.SGD(net.parameters(), 1), net.weight.to_local().item()
net(torch.tensor([tpu.rank + 1.0]).to(tpu.device)).sum().backward()
tpu.step(optimizer)
moved = before - net.weight.to_local().item()
"""
    cell = either.run(sharded)
    assert either.value("moved, 'net' in globals()") == (pytest.approx(1.5), False)
    assert "only one core's shard" in cell.text and "results-left" in either.warnings()
    _, found = either.fail(f"{sharded}tpu.checkpoint(1, net=net)")
    assert found.code == "backend-mismatch" and "torch.distributed.checkpoint" in found.fix
