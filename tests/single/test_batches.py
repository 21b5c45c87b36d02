"""The chips share each batch, and the numbers are those of one device."""

import pytest

DATA = """
import copy
torch.manual_seed(0); X = torch.randn(203, 8); Y = X[:, :3].argmax(1)
train_set, valid_set = TensorDataset(X[:160], Y[:160]), TensorDataset(X[160:], Y[160:], torch.arange(43))
Y[:64:2] = -100
model = nn.Linear(8, 3)
"""
# Each of its habits goes wrong if every core runs it on a share of the data.
WITH_OUR_LOADER = """
optimizer = torch.optim.SGD(tpu.replicate(model).parameters(), 2.0)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.2)
best, history, oof = 9, [], torch.zeros(43, 3)
for epoch in range(6):
    for x, y in tpu.loader(DataLoader(train_set, 32)):
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        tpu.step(optimizer) if epoch % 2 else (optimizer.step(), optimizer.zero_grad())
    correct = loss = 0
    with torch.no_grad():
        for x, y, index in tpu.loader(valid_set, 8):
            out = model(x)
            oof[index.cpu()] = out.cpu()
            correct, loss = correct + (out.argmax(1) == y).sum(), loss + F.cross_entropy(out, y).item()
    scheduler.step(loss)
    history += [correct.item() / len(valid_set), loss, optimizer.param_groups[0]["lr"]]
    if loss > best: break
    best, kept = loss, copy.deepcopy(model.state_dict())
model.load_state_dict(kept)
numbers = history + oof.flatten().tolist() + model.weight.flatten().tolist()
"""
ON_ONE_CPU = """
class tpu:
    replicate = lambda model: model
    loader = lambda data, size=None: DataLoader(data, 2 * size) if size else data
    step = lambda optimizer: (optimizer.step(), optimizer.zero_grad())
"""


def test_code_with_our_loader_that_says_nothing_of_cores(kernel):
    kernel.run(DATA)
    kernel.run(f"%%tpu_train{WITH_OUR_LOADER}")
    assert kernel.last("run.mode, run.warnings") == ("single", [])
    ours = kernel.value("numbers")
    kernel.run(DATA + ON_ONE_CPU + WITH_OUR_LOADER)
    assert ours == pytest.approx(kernel.value("numbers"), abs=1e-5)


def test_a_device_loader_of_torch_xla_gives_each_sample_once(kernel):
    kernel.run("""%%tpu_train
net, seen = tpu.replicate(nn.Linear(1, 1)), []
optimizer = torch.optim.SGD(net.parameters(), 1e-4)
for x in pl.MpDeviceLoader(DataLoader(torch.arange(21.0)[:, None], 4, shuffle=True), tpu.device):
    net(x).square().mean().backward()
    tpu.step(optimizer)
    seen += x.flatten().tolist()""")
    assert sorted(kernel.value("seen")) == list(range(21))


def test_reading_a_split_tensor_compiles_nothing_and_keeps_its_gradient(kernel):
    kernel.run("""%%tpu_train --cores 4
import torch_xla.debug.metrics as met
model, rows, outputs, compiles = nn.Linear(3, 2).cuda(), torch.randn(18, 3), [], []
for x in DataLoader(rows, 6):
    outputs.append(model(x.cuda()).cpu())
    compiles.append(met.metric_data("CompileTime")[0])
torch.cat(outputs).sum().backward()
gradient = model.bias.grad.tolist()""")
    kernel.run("torch.testing.assert_close(torch.cat(outputs), model(rows))")
    assert kernel.value("compiles, gradient") == ([1, 1, 1], [18, 18])


def test_an_embedding_trains_on_batches_that_do_not_divide(kernel):
    kernel.run("""%%tpu_train --cores 4
table = nn.Embedding(3, 1).cuda()
for ids in DataLoader(torch.arange(9) % 3, 6):
    table(ids.cuda()).sum().backward()
gradient = table.weight.grad.tolist()""")
    assert kernel.value("gradient") == [[3], [3], [3]]


def test_a_loop_with_no_sync_and_no_read_has_few_graphs(kernel):
    kernel.run("""%%tpu_train
import torch_xla.debug.metrics as met
model = nn.Linear(3, 1).to(tpu.device)
optimizer = torch.optim.Adam(model.parameters())
for step in range(40):
    model(torch.randn(8, 3).to(tpu.device)).square().mean().backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
compiles = met.metric_data("CompileTime")[0]""")
    assert kernel.value("compiles") <= 4 and kernel.warnings() == {}


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("model(x)", "each batch is split over 4 chips"),
        ("model(x[:6])", "A batch of 6 rows does not divide among 4 chips, so it trains at the speed of 2 chips"),
        ("x @ model.weight.T", "All 4 chips did the same work"),
    ],
)
def test_without_a_loader_the_summary_says_whether_the_work_was_split(kernel, call, said):
    cell = kernel.run(f"""%%tpu_train --cores 4
model, x = nn.Linear(3, 1).cuda(), torch.randn(8, 3).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    ({call}).sum().backward()
    optimizer.step()""")
    assert said in cell.summary and ("is split" in said) == ("is split" in cell.summary)


AHEAD = """
import random
random.seed(0)
class Rows(Dataset):
    scale = 1
    def __len__(self):
        return 16
    def __getitem__(self, i):
        os.write(log, b"l")
        return torch.tensor([i * self.scale + random.random()])
device = "cuda" if torch.cuda.is_available() else "cpu"
rows, seen, log = Rows(), [], os.open("events", os.O_CREAT | os.O_WRONLY | os.O_TRUNC)
for step, x in enumerate(DataLoader(rows, 2)):
    seen.append((x.to(device) * 2).sum().item())
    os.write(log, b"|")
    {then}
"""


@pytest.mark.parametrize("then", ["pass", "if step == 4: seen.append(random.random())", "if step == 4: rows.scale = 2"])
def test_a_batch_is_loaded_while_the_device_works_and_is_the_same(kernel, then):
    kernel.run(f"%%tpu_train{AHEAD.format(then=then)}")
    ours, events = kernel.value("seen"), (kernel.directory / "events").read_text()
    kernel.run(AHEAD.format(then=then))
    assert ours == pytest.approx(kernel.value("seen")) and events.startswith("ll|llll|ll|")


@pytest.mark.parametrize("rows", ["np.zeros((16, 20_000))", "__import__('pandas').DataFrame(np.zeros((16, 1)))"])
def test_data_that_the_loop_changes_in_place_is_never_a_batch_late(kernel, rows):
    kernel.run(f"""%%tpu_train
class Rows(Dataset):
    table = {rows}
    def __len__(self): return 16
    def __getitem__(self, i): return np.asarray(self.table)[i, 0]
seen = []
for x in DataLoader(Rows(), 2):
    seen.append(x.cuda().sum().item())
    Rows.table += 1""")
    assert kernel.value("seen") == list(range(0, 16, 2))
