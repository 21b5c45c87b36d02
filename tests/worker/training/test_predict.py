import pytest

TRAINED = """%%tpu_train {flags}
import torch_xla.debug.metrics as metrics
model = tpu.replicate(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2)))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x in tpu.loader(inputs[:32], 4):
    model(x).square().mean().backward()
    tpu.step(optimizer)
before = metrics.counter_value("UncachedCompile")
outputs = tpu.gather([tpu.predict(model, TensorDataset(inputs[:n], inputs[:n]), 4) for n in (1, 3, 16, 37)])
compiles, is_training = metrics.counter_value("UncachedCompile") - before, model[2].training
by_function = tpu.predict(model.eval().forward, inputs, 4)
"""


@pytest.mark.parametrize("flags", ["--cores 4", "--cores 1x2", "--mode spmd"])
def test_it_equals_the_returned_models_outputs_for_any_length(kernel, flags):
    kernel.run("inputs = torch.randn(37, 3) + torch.arange(37)[:, None] % 4")
    kernel.run(TRAINED.format(flags=flags))
    kernel.run("""for core in outputs:
    for n, output in zip((1, 3, 16, 37, 37), [*core, by_function]):
        torch.testing.assert_close(output, model(inputs[:n]), atol=1e-5, rtol=1e-4)""")
    assert kernel.value("compiles") <= 2 and kernel.value("is_training") and kernel.warnings() == {}


def test_a_function_sees_core_0s_buffers_too(kernel):
    kernel.run("""%%tpu_train
norm = tpu.replicate(nn.BatchNorm1d(1, momentum=1))
norm(torch.full((2, 1), 3.0 + tpu.rank).to(tpu.device))
means = tpu.predict(lambda x: x + norm.running_mean, torch.zeros(4), 2).tolist()
""")
    assert kernel.value("means") == [3] * 4


def test_outputs_of_any_structure(kernel):
    kernel.run("""%%tpu_train
class Model(nn.Module):
    def forward(self, a, b):
        return {"loss": a.sum(), "pair": (a + b, None), "cache": object()}
rows = [{"a": torch.tensor(n), "b": torch.tensor(10)} for n in range(7)]
pairs = [(f"id{n}", n) for n in range(7)]
named = tpu.predict(Model(), rows, 2)
names, doubled = tpu.predict(lambda batch: (batch[0], batch[1] * 2), pairs, 2, num_workers=1)
""")
    assert kernel.value("list(named), named['pair'][0].tolist(), named['pair'][1]") == (
        ["pair"],
        [*range(10, 17)],
        None,
    )
    assert kernel.value("names, doubled.tolist()") == ([f"id{n}" for n in range(7)], [*range(0, 14, 2)])


def test_bad_input(kernel):
    kernel.assert_refused(
        "data = torch.ones(6, 1)",
        {
            "tpu.predict(abs, [], 2)": "is empty",
            "tpu.predict(abs, data, 0)": "not 0",
            "tpu.predict(data, abs, 2)": "a model or a function",
            "tpu.predict(abs, DataLoader(data), 2)": "its `.dataset`",
            "tpu.predict(abs, data, 2, shuffle=True)": "Leave out `shuffle`",
            "tpu.predict(nn.Linear(1, 1), data, 2)": "tpu.replicate",
            "tpu.predict(torch.sum, data, 2)": "one row for each",
            "tpu.predict(lambda x: x.expand(2, 1 + tpu.rank), data, 2)": "shapes [1] and [2]",
        },
    )


@pytest.mark.parametrize("stray", [0, 1])
def test_a_stray_gather_does_not_pair_up_with_it(kernel, stray):
    _, found = kernel.fail(f"""%%tpu_train --on-hang stop
if tpu.rank == {stray}:
    tpu.gather({{}})
tpu.predict(abs, torch.ones(6, 1), 2)""")
    assert found.code == "collective-mismatch"
    assert (
        f"core {stray} called tpu.gather" in found.message and f"core {1 - stray} called tpu.predict" in found.message
    )


@pytest.mark.parametrize("mode", ["single", "cores"])
def test_the_models_that_a_function_uses_are_in_eval_mode(kernel, mode):
    kernel.run(f"""%%tpu_train --mode {mode}
net, rows = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).to(tpu.device), torch.randn(7, 2)
found = tpu.predict(lambda batch: (net(batch[0]) + net(batch[0].flip(-1))) / 2, TensorDataset(rows), 3)""")
    assert kernel.value("net.training, net[0].running_var.tolist()") == (True, [1, 1])
    kernel.run("torch.testing.assert_close(found, (net.eval()(rows) + net(rows.flip(-1))) / 2)")


def test_an_input_that_would_be_dropped_is_refused_with_the_function_to_write(kernel):
    setup = "class Bert(nn.Module):\n    def forward(self, ids, mask=None): return ids\nids = torch.ones(4, 3)"
    kernel.assert_refused(
        setup,
        {
            "tpu.predict(Bert(), TensorDataset(ids, ids, ids[:, 0]), 2)": "batch: model(batch[0], mask=batch[1])",
            "tpu.predict(Bert(), TensorDataset(ids, ids[:, 0]), 2)": "no error",
        },
    )
