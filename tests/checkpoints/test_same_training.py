"""A resume continues the same training exactly, or is refused."""

import pytest

NOTEBOOK = """
import collections, copy, dataclasses, random, numpy as np, pandas as pd
from tpu_magic import tpu
LR, EPOCHS, FOLD, SCALE, TITLE = 0.1, 2, 0, 1.0, "first"
class CFG: clip, batch, unused, out_dir = 5.0, 4, 1, "a"
config = {"shift": 0.0, "other": 1}
X = torch.arange(16.0).view(8, 2) / 16
class Rows(Dataset):
    def __init__(self, rows, factor=1): self.rows, self.factor = rows, factor
    def __len__(self): return len(self.rows)
    def __getitem__(self, at): return self.rows[at] * self.factor
class Net(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 2), activation(), nn.Dropout(0.0))
    def forward(self, x): return self.layers(x)
    def describe(self): return "a net"
def criterion(out): return (out + config["shift"]).pow(2).mean() * SCALE
"""
CELL = """%%tpu_train --name a
began = time.time()
model = tpu.replicate(Net(nn.ReLU))
optimizer = torch.optim.SGD(model.parameters(), LR)
loader = DataLoader(Rows(X[FOLD::2]), CFG.batch)
LOOP
    for x in loader:
        criterion(model(x.to(tpu.device))).backward()
        tpu.step(optimizer, clip=CFG.clip)
    print(TITLE, f"{epoch}/{EPOCHS}", CFG.out_dir)
    took = time.time() - began
    SAVE
after = 1
"""
LOOPS = {
    "epochs": ("for epoch in tpu.epochs(EPOCHS, model=model, optimizer=optimizer):", "pass"),
    "resume": (
        "start = tpu.resume(model=model, optimizer=optimizer)\nfor epoch in range(start, EPOCHS):",
        "tpu.checkpoint(epoch + 1, model=model, optimizer=optimizer)",
    ),
}
# What is replaced in the notebook or the cell, by what, and what the message then says.
CHANGES = [
    ("0.1, 2, 0", "0.5, 2, 0", "lr of `optimizer` was 0.1, and is now 0.5"),
    ("0.1, 2, 0", "0.1, 2, 1", "`loader.dataset.rows` was shape [4, 2] with checksum"),
    ("/ 16", "/ 15", "`loader.dataset.rows`"),
    ("factor=1", "factor=2", "`loader.dataset.factor` was 1, and is now 2"),
    ("* self.factor", "+ self.factor", "The code of `Rows.__getitem__`"),
    ("nn.ReLU", "nn.Tanh", "`model.layers.1` was a ReLU, and is now a Tanh"),
    ("Dropout(0.0)", "Dropout(0.5)", "`model.layers.2.p` was 0.0, and is now 0.5"),
    ("self.layers(x)", "-self.layers(x)", "+ return -self.layers(x)"),
    ("5.0, 4,", "1.0, 4,", "`CFG.clip` was 5.0"),
    ("5.0, 4,", "5.0, 2,", "`loader.batch_size` was 4"),
    ('"shift": 0.0', '"shift": 1.0', "`config['shift']` was 0.0"),
    ('1.0, "first"', '2.0, "first"', "`SCALE` was 1.0"),
    (".backward()", ".mul(2).backward()", "The code of the loop has changed"),
]
HARMLESS = [
    ("0.1, 2, 0", "0.1, 3, 0"),
    ('"first"', '"second"'),
    ('4, 1, "a"', '4, 2, "b"'),
    ('"other": 1', '"other": 2'),
    ('"a net"', '"the net"'),
    ("after = 1", "after = 2"),
    ("clip=CFG.clip)", "clip = CFG.clip)  # a comment"),
]


def steps(kernel):
    return kernel.last("run.cores[0].steps")


@pytest.mark.parametrize("loop", LOOPS)
def test_each_change_is_refused_and_named_and_each_harmless_edit_resumes(either, loop):
    cell = CELL.replace("LOOP", LOOPS[loop][0]).replace("SAVE", LOOPS[loop][1])
    either.run(NOTEBOOK)
    either.run(cell)
    for old, new, said in CHANGES if loop == "epochs" else CHANGES[::4]:
        either.run(NOTEBOOK.replace(old, new))
        failed, found = either.fail(cell.replace(old, new))
        assert (found.code, steps(either)) == ("resume-changed", 0) and said in found.message, found.message
        assert "--restore" not in failed.summary
        assert "--start-over" in found.fix and "--resume-anyway" in found.fix
    notebook = NOTEBOOK
    for old, new in HARMLESS:
        assert old in notebook + cell
        notebook, cell = notebook.replace(old, new), cell.replace(old, new)
    either.run(notebook)
    either.run(cell)
    assert steps(either) == 1 and either.warnings() == {}


# Each step takes the rate off the weight.
COUNTER = """
model = nn.Linear(1, 1, bias=False)
nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), LR)
def train():
    model.weight.sum().backward()
    tpu.step(optimizer)
"""


def test_resume_anyway_has_the_checkpoints_weights_and_the_cells_settings(kernel):
    cell = f"""%%tpu_train --name a FLAG{COUNTER}
tpu.replicate(model)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
for epoch in tpu.epochs(EPOCHS, model=model, optimizer=optimizer, schedule=schedule):
    train(), schedule.step()
"""
    for settings, flag, weight in [("1.0, 2", "", -1.5), ("8.0, 3", "--resume-anyway", -3.5), ("8.0, 4", "", -4.5)]:
        kernel.run(f"LR, EPOCHS = {settings}")
        kernel.run(cell.replace("FLAG", flag))
        assert kernel.value("model.weight.item()") == weight


def test_a_schedule_that_has_the_number_of_epochs_follows_it(kernel):
    cell = f"""%%tpu_train --name a{COUNTER}
tpu.replicate(model)
schedule, rates = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS), []
for epoch in tpu.epochs(EPOCHS, model=model, optimizer=optimizer):
    rates.append(schedule.get_last_lr()[0]), train(), schedule.step()
"""
    for epochs in (2, 4):
        kernel.run(f"LR, EPOCHS = 1.0, {epochs}")
        summary = kernel.run(cell).summary
    assert kernel.value("rates") == pytest.approx([1, 0.5, 0.5, 0.1464466]) and "T_max" in summary


def test_objects_of_the_notebook_that_have_come_back_changed_still_resume(kernel):
    kernel.run(f"from tpu_magic import tpu\nLR, history, best = 1.0, [], 0{COUNTER}")
    for epochs in (2, 3):
        kernel.run(f"""%%tpu_train --name a
tpu.replicate(model)
for epoch in tpu.epochs({epochs}, model=model, optimizer=optimizer):
    train(), history.append(epoch), model.eval()
    optimizer.param_groups[0]["lr"] /= 2
    best = max(best, epoch)
""")
    assert kernel.value("model.weight.item(), history, best") == (-1.75, [0, 1, 2], 2)


def test_other_folds_without_a_key_are_refused(kernel):
    cell = f"""%%tpu_train --name a
LR = 1.0
for split in FOLDS:{COUNTER.replace(chr(10), chr(10) + "    ")}
    tpu.replicate(model)
    for epoch in tpu.epochs(1, model=model, optimizer=optimizer): train()
"""
    kernel.run(cell.replace("FOLDS", "(0, 1)"))
    assert "`split` was 0, and is now 2" in kernel.fail(cell.replace("FOLDS", "(2, 3, 4)"))[1].message


EVERYTHING = """
@dataclasses.dataclass
class Score: epoch: int; value: float
class Meter:
    def __init__(self): self.total, self.seen = 0.0, set()
def note(value):
    global noted
    noted += value
def fit(fold):
    torch.manual_seed(fold)
    model = tpu.replicate(nn.Linear(2, 1))
    model.bias.requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 8)
    ema, shadow = copy.deepcopy(model), {"w": model.weight.detach().clone()}
    order, rng, recent = torch.Generator().manual_seed(1), np.random.default_rng(1), collections.deque(maxlen=2)
    loader = DataLoader(X + tpu.rank, 4, shuffle=True, generator=order)
    best, best_state, best_model, meter, scores = np.inf, None, None, Meter(), []
    history, left = collections.defaultdict(list), {"a": 1, "b": 2}
    for epoch in tpu.epochs(4, model=model, optimizer=optimizer):
        if (tpu.attempt, fold, epoch) == CRASH: os._exit(1)
        if epoch == 1: model.bias.requires_grad_(True), left.pop("a")
        for x in loader:
            loss = (model(x.to(tpu.device)) - float(rng.random())).pow(2).mean()
            loss.backward(), tpu.step(optimizer), schedule.step()
            ema.weight.data.mul_(0.5).add_(model.weight.data * 0.5)
            shadow["w"] = shadow["w"] * 0.5 + model.weight.detach()
            torch_xla.sync()
        value = loss.item()
        meter.total += value; meter.seen.add(epoch); note(value); recent.append(value)
        history["loss"].append(value), scores.append(Score(epoch, value))
        if abs(epoch - 1) < best:
            best, best_state = abs(epoch - 1), {k: v.cpu().clone() for k, v in model.state_dict().items()}
            best_model = copy.deepcopy(model)
            oof[fold * 2 : fold * 2 + 2] = value
            table.loc[fold, "p"] = value
    tensors = [*model.parameters(), ema.weight, shadow["w"], best_model.weight, *best_state.values()]
    return [t.tolist() for t in tensors], best, vars(meter), dict(history), list(recent), left, repr(scores)
"""


@pytest.mark.parametrize("mode", ["single", "cores"])
def test_all_that_the_loop_changes_is_resumed_without_being_passed(kernel, mode):
    outcomes = []
    for crash in (None, (1, 1, 3)):
        kernel.run(f"{NOTEBOOK}{EVERYTHING}\noof, table, noted, CRASH = np.zeros(4), pd.DataFrame([0, 0]), 0, {crash}")
        kernel.run(f"%%tpu_train --retries 1 --mode {mode}\nfolds = tpu.gather([fit(0), fit(1)])")
        outcomes.append(kernel.value("folds, oof.tolist(), table.p.tolist(), noted"))
    assert outcomes[1] == outcomes[0] and steps(kernel) == 2 and 0 not in outcomes[0][1]


def test_one_folds_checkpoint_leaves_the_rows_of_the_others_alone(kernel):
    kernel.run("oof = np.zeros(2)")
    for fold in (0, 1, 0):
        kernel.run(f"""%%tpu_train --name a
fold = {fold}
for epoch in tpu.epochs(1, key=fold, seen=[]):
    oof[fold] = fold + 1
""")
    assert kernel.value("oof.tolist()") == [1, 2]


@pytest.mark.parametrize(
    ("first", "change"),
    [
        ("thing = (n for n in range(9))", "next(thing)"),
        ("thing = []", "thing.append(threading.Lock())"),
        ("thing = __import__('difflib').SequenceMatcher()", "thing.set_seq1(str(epoch))"),
    ],
)
def test_what_cannot_be_restored_is_named(kernel, first, change):
    cell = f"%%tpu_train --name a --out none FLAG\n{first}\nfor epoch in tpu.epochs(EPOCHS, seen=[]):\n    {change}"
    kernel.run(cell.replace("EPOCHS", "1").replace("FLAG", ""))
    _, found = kernel.fail(cell.replace("EPOCHS", "2").replace("FLAG", ""))
    assert found.code == "resume-changed" and "`thing`, which a checkpoint cannot restore" in found.message
    assert "resumed anyway" in kernel.run(cell.replace("EPOCHS", "2").replace("FLAG", "--resume-anyway")).summary


def test_a_loop_that_skips_ahead_by_itself_is_left_to_do_so(kernel):
    kernel.run("""%%tpu_train --retries 1
count, seen = 0, []
done = tpu.resume(seen=seen)
for batch in "abcd":
    count += 1
    if count <= done: continue
    if (tpu.attempt, count) == (1, 3): os._exit(1)
    seen.append(batch)
    tpu.checkpoint(count, seen=seen)
""")
    assert kernel.value("seen") == list("abcd")
