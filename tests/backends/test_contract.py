"""Cells that use only torch and `tpu`. `make test` runs them on torch_xla, and `make test-torch-tpu` on TorchTPU."""

import pytest

DATA = """
torch.manual_seed(0)
inputs = torch.randn(32, 4)
data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
model = nn.Linear(4, 1)
start = [parameter.tolist() for parameter in model.parameters()]

def weights(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()]).tolist()

def on_one_cpu(steps, clip=None):
    alone = nn.Linear(4, 1)
    alone.load_state_dict(dict(zip(["weight", "bias"], map(torch.tensor, start))))
    optimizer = torch.optim.SGD(alone.parameters(), 0.1, momentum=0.9)
    for step in range(steps):
        x, y = data[step % 2 * 16 :][0][:16], data[step % 2 * 16 :][1][:16]
        optimizer.zero_grad()
        F.mse_loss(alone(x), y).backward()
        nn.utils.clip_grad_norm_(alone.parameters(), clip or 1e9)
        optimizer.step()
    return weights(alone)
"""
PREPARE = """
tpu.replicate(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
loader = tpu.loader(data, 8)
"""
EPOCHS = """
for epoch in tpu.epochs({count}, model=model, optimizer=optimizer):
    {line}
    for x, y in loader:
        F.mse_loss(model(x), y).backward()
        tpu.step(optimizer, clip={clip})
"""


def epochs(count, line="pass", clip=None):
    return EPOCHS.format(count=count, line=line, clip=clip)


@pytest.fixture
def kernel(either):
    either.run(DATA)
    return either


def assert_trained_as_on_one_cpu(kernel, steps, clip=None):
    assert kernel.value("weights(model)") == pytest.approx(kernel.value(f"on_one_cpu({steps}, {clip})"), abs=1e-5)


@pytest.mark.parametrize(("mode", "clip"), [("cores", None), ("cores", 0.5), ("auto", 0.5)])
def test_two_cores_train_and_predict_as_one_cpu_would(kernel, mode, clip):
    code = f"{PREPARE}{epochs(3, clip=clip)}found = tpu.predict(model, inputs[:31], 8)"
    cell = kernel.run(f"%%tpu_train --mode {mode}\n{code}")
    steps = [6] if (mode, kernel.device) == ("auto", "xla") else [6, 6]
    assert cell.stderr == "" and kernel.last("([core.steps for core in run.cores], run.warnings)") == (steps, [])
    assert [step for step, _ in kernel.last("run.metrics['loss']")] == [1, 2, 3, 4, 5, 6]
    assert kernel.value("torch.allclose(found, model(inputs[:31]), atol=1e-5)")
    assert_trained_as_on_one_cpu(kernel, 6, clip)


def test_replicate_gives_core_0s_weights_and_keeps_ties_and_optimizers(kernel):
    kernel.run("""%%tpu_train
torch.manual_seed(tpu.rank)
net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2))
net[1].weight = net[0].weight
net[2].running_mean += tpu.rank + float("inf")
optimizer = torch.optim.SGD(net.parameters(), 0.1)
tpu.replicate(net)
is_whole = net[1].weight is net[0].weight is optimizer.param_groups[0]["params"][0]
seen = tpu.gather((weights(net), net[2].running_mean.isinf().all().item(), is_whole))
""")
    first, second = kernel.value("seen")
    assert first == second and first[1:] == (True, True)


def test_batches_of_any_shape_reach_the_device_and_values_come_back(kernel):
    kernel.run("""%%tpu_train --out +both
batch = next(iter(tpu.loader([{"x": (torch.ones(2), 3), "name": "a"}] * 4, 2)))
places = [batch["x"][0].device.type, batch["x"][1].device.type, tpu.device.type]
total = batch["x"][0].sum() + tpu.rank
tpu.log(total=total)
both = tpu.gather({"total": total, "device": tpu.device})
total += 1
""")
    assert len(set(kernel.value("places"))) == 1 and kernel.value("total.item(), total.device.type") == (5, "cpu")
    assert kernel.value("[(b['total'].item(), b['device'].type) for b in both]") == [(4, "cpu"), (5, "cpu")]


def test_a_retry_resumes_to_the_same_weights(kernel):
    crash = "if epoch == 2 and tpu.attempt == 1 and tpu.rank == 1: os.kill(os.getpid(), signal.SIGKILL)"
    kernel.run(f"%%tpu_train --retries 1\n{PREPARE}{epochs(3, crash)}")
    assert kernel.last("run.attempts") == 2
    assert_trained_as_on_one_cpu(kernel, 6)


def test_a_resume_goes_on_with_the_devices_random_numbers(kernel):
    cell = """%%tpu_train --name draws
if not tpu.resume():
    torch.rand(3, device=tpu.device).cpu()
    tpu.checkpoint(1)
"""
    draws = []
    for _ in range(2):
        kernel.run(f"{cell}drawn = torch.rand(3, device=tpu.device).tolist()")
        draws.append(kernel.value("drawn"))
    assert draws[0] == draws[1]


def test_an_exception_names_its_core_and_line_and_the_weights_are_rescued(kernel):
    _, found = kernel.fail(f"%%tpu_train\n{PREPARE}{epochs(3, '1 / (epoch < 2 or tpu.rank == 0)')}")
    assert (found.code, found.cores) == ("user-error", [1]) and "1 / (epoch < 2" in found.message
    kernel.run("%tpu_runs --restore")
    assert_trained_as_on_one_cpu(kernel, 4)


def test_a_core_that_dies_is_named(kernel):
    _, found = kernel.fail(f"%%tpu_train\n{PREPARE}{epochs(3, 'if epoch and tpu.rank: os._exit(3)')}")
    assert (found.code, found.cores) == ("core-crashed", [1]) and "exited with code 3" in found.message


def test_a_core_that_leaves_early_is_named_with_the_line_that_waits(kernel):
    kernel.set_limits(mismatch=1)
    loop = "for _ in range(4 - tpu.rank):\n    model(inputs.to(tpu.device)).sum().backward()\n    tpu.step(optimizer)"
    _, found = kernel.fail(f"%%tpu_train\n{PREPARE}{loop}", attended=False)
    assert (found.code, found.cores) == ("collective-mismatch", [1]) and "tpu.step(optimizer)" in found.message


def test_steps_without_a_reduction_fail_the_run(kernel):
    loop = "for x, y in [*loader] * 3:\n    model(x).sum().backward()\n    optimizer.step()"
    _, found = kernel.fail(f"%%tpu_train --mode cores\n{PREPARE}{loop}")
    assert found.code == "weights-diverged" and "in place of `optimizer.step()`" in found.fix


def test_kept_cores_train_on_and_survive_a_typo_and_an_interrupt(kernel):
    once = "for x, y in loader:\n    F.mse_loss(model(x), y).backward()\n    tpu.step(optimizer)"
    kernel.run(f"%%tpu_train --mode cores --keep\n{PREPARE}{once}")
    assert kernel.fail("%%tpu_train --mode cores\nmodle")[1].code == "user-error"
    kernel.run(f"%%tpu_train --mode cores\n{once}")
    assert_trained_as_on_one_cpu(kernel, 4)
    kernel.run("%%tpu_train --mode cores\nmodel.bias.data.add_(1)")
    assert kernel.value("model.bias.item() - on_one_cpu(4)[-1]") == pytest.approx(1, abs=1e-4)

    cell = kernel.start(
        f"%%tpu_train --mode cores\nwhile True:\n    print('on')\n    {once.replace(chr(10), chr(10) + '    ')}"
    )
    kernel.until(lambda: "on" in cell.stdout, during=cell)
    kernel.manager.interrupt_kernel()
    assert "The cores are kept" in kernel.finish(cell).text
    kernel.run("%%tpu_train --mode cores\nboth = tpu.gather(weights(model))")
    assert kernel.value("both[0] == both[1]")


def test_the_debugger_reads_a_cores_tensors(kernel):
    cell = kernel.start(f"%%tpu_train\n{PREPARE}{epochs(2, 'if epoch and tpu.rank: breakpoint()')}")
    assert kernel.prompt(cell) == "[core 1] ipdb> "
    kernel.type(cell, "p len(x.tolist()) + 100", "108")
    kernel.type(cell, "continue")
    kernel.succeed(cell)
    assert_trained_as_on_one_cpu(kernel, 4)


def test_call_and_map(kernel):
    kernel.run("""
from tpu_magic import tpu
def square(number):
    return (torch.tensor(number).to(tpu.device) ** 2).item(), tpu.world_size
called, mapped = tpu_magic.call(square, 3), tpu_magic.map(square, [1, 2, 3])
""")
    assert kernel.value("called, mapped") == ((9, 2), [(1, 1), (4, 1), (9, 1)])


def test_code_for_the_other_backend_is_refused_before_it_starts(kernel):
    other, switch = ("torch_tpu", "torch_tpu") if kernel.device == "xla" else ("torch_xla", "xla")
    _, found = kernel.fail(f"%%tpu_train\nopen('started', 'w')\nfrom {other}.core import anything")
    assert found.code == "backend-mismatch" and f"`%tpu_setup --backend {switch}`" in found.fix
    assert not (kernel.directory / "started").exists()
    kernel.run(f"%%tpu_train\ntry:\n    import {other}\nexcept ImportError:\n    pass")
    (kernel.directory / f"needs_{other}.py").write_text(f"import {other}")
    _, found = kernel.fail(f"%%tpu_train\nimport needs_{other}")
    assert found.code == "backend-mismatch" and f"`%tpu_setup --backend {switch}`" in found.fix


def test_the_cores_divide_the_hosts_threads_unless_the_user_has_chosen(either):
    cell = "%%tpu_train --mode cores {}\nthreads = torch.get_num_threads()"
    either.run("os.environ.pop('OMP_NUM_THREADS', None)")
    either.run(cell.format("--cores 1"))
    whole = either.value("threads")
    either.run(cell.format("--cores 2"))
    assert either.value("threads") == max(1, whole // 2)
    either.run(f"%env OMP_NUM_THREADS={whole}")
    either.run(cell.format("--cores 2"))
    assert either.value("threads") == whole


@pytest.mark.parametrize("mode", ["single", "cores"])
def test_device_values_that_are_logged_with_no_step_between_are_all_plotted(either, mode):
    loop = "with torch.no_grad():\n    for n in range(5): tpu.log(v=torch.ones(1).to(tpu.device) * n)"
    either.run(f"%%tpu_train --mode {mode}\n{loop}")
    assert [value for _, value in either.last("run.metrics['v']")] == [0, 1, 2, 3, 4]


def test_a_data_loader_is_shared_out_with_its_options(either):
    loader = "DataLoader(range(8), 4, collate_fn=lambda rows: torch.tensor(rows) * 10)"
    either.run(f"%%tpu_train\nseen = tpu.gather([batch.tolist() for batch in tpu.loader({loader})])")
    assert [sorted(a + b) for a, b in zip(*either.value("seen"), strict=True)] == [[0, 10, 20, 30], [40, 50, 60, 70]]
