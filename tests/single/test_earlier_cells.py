"""Real notebooks choose their device, and build their model, in cells where the choice falls on the CPU."""

CHOICE = '"cuda" if torch.cuda.is_available() else "cpu"'
PREPARATION = f"""
torch.manual_seed(0)
class CFG:
    device = torch.device({CHOICE})
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.offset = nn.Linear(3, 2), torch.ones(2, device=CFG.device)
    def forward(self, x):
        return self.layer(x) + self.offset
where, host = {CHOICE}, "cpu"
model = Net().to(where)
optimizer = torch.optim.Adam(model.parameters(), 0.01)
criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]).to(CFG.device))
loader = DataLoader(TensorDataset(torch.randn(20, 3), torch.arange(20) % 2), 8, shuffle=True)
def train():
    for x, y in loader:
        optimizer.zero_grad()
        (loss := criterion(model(x.to(where)), y.to(CFG.device))).backward()
        optimizer.step()
    return loss.device.type, loss.to(host).device.type
train()
"""


def test_it_trains_on_the_chips_and_the_next_cell_goes_on_on_the_cpu(kernel):
    kernel.run(PREPARATION)
    kernel.run("torch.manual_seed(1); train(); torch.manual_seed(2); train()")
    plain = kernel.value("model.layer.weight.tolist()")
    kernel.run(PREPARATION)
    cell = kernel.run("%%tpu_train\ntorch.manual_seed(1)\nplaces = train()")
    assert kernel.value("places") == ("xla", "cpu") and kernel.last("run.mode, run.warnings") == ("single", [])
    assert "from an earlier cell is the TPU" in cell.summary and "split over 2 chips" in cell.summary
    assert kernel.value("where, CFG.device.type, torch.manual_seed(2) and train()") == ("cpu", "cpu", ("cpu", "cpu"))
    kernel.run(f"torch.testing.assert_close(model.layer.weight, torch.tensor({plain}))")


def test_a_choice_that_the_cell_has_made_comes_back_as_the_cpu(either):
    either.run(f"""%%tpu_train
device, config = {CHOICE}, dict(device=torch.device({CHOICE}), name="cuda")
use_cuda = torch.cuda.is_available()
model = nn.Linear(3, 1).to(device)
if use_cuda: model.device = device
""")
    assert either.value("device, config['device'].type, config['name'], use_cuda") == ("cpu", "cpu", "cuda", False)
    assert either.value("model(torch.ones(1, 3).to(model.device)).shape.numel()") == 1


def test_a_cpu_that_was_asked_for_by_name_stays_the_cpu(kernel):
    kernel.run(f"device = {CHOICE}\neval_device = torch.device('cpu')")
    kernel.run("%%tpu_train\nplaces = [torch.ones(1).to(each).device.type for each in (device, eval_device)]")
    assert kernel.value("places") == ["xla", "cpu"]


def test_on_kept_cores_each_cell_finds_the_tpu_again(keeper):
    keeper.run(PREPARATION)
    keeper.run(f"%%tpu_train --keep\nown = {CHOICE}\nfirst = train()")
    keeper.run("%%tpu_train\nsecond = train(), torch.ones(1).to(own).device.type")
    assert keeper.value("first, second, own, where") == (("xla", "cpu"), (("xla", "cpu"), "xla"), "cpu", "cpu")
