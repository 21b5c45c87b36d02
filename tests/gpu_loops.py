"""Generates notebooks for one GPU from the habits that people have. Each leaves its numbers in `result` and `model`."""

import random
from typing import NamedTuple

IMPORTS = """
import copy, random, numpy as np, torch, torch.nn as nn, torch.nn.functional as F
from types import SimpleNamespace
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, WeightedRandomSampler
"""
CHOICE = '"cuda" if torch.cuda.is_available() else "cpu"'
# The line that chooses, how the choice is named afterwards, and how a value is moved.
DEVICES = [
    (f"device = {CHOICE}", "device", "{}.to(device)"),
    (f"DEVICE = torch.device({CHOICE})", "DEVICE", "{}.to(DEVICE, non_blocking=True)"),
    (f"class CFG:\n    device = torch.device({CHOICE})", "CFG.device", "{}.to(CFG.device)"),
    (f"config = dict(target={CHOICE})", "config['target']", "{}.to(device=config['target'])"),
    (f"args = SimpleNamespace(dev={CHOICE})", "args.dev", "{}.to(args.dev)"),
    (f"def pick():\n    return torch.device({CHOICE})\nwhere = pick()", "where", "{}.to(where)"),
    (
        "use_gpu = torch.cuda.is_available()\ndef put(value):\n    return value.cuda() if use_gpu else value",
        "('cuda' if use_gpu else 'cpu')",
        "put({})",
    ),
    (
        "if torch.cuda.is_available():\n    device = torch.device('cuda:0')\nelse:\n    device = torch.device('cpu')\n"
        "def put(value, device=device):\n    return value.to(device)",
        "device",
        "put({})",
    ),
]
ROWS, IMAGES = (
    "X = torch.randn(N, 8); Y = X[:, :3].argmax(1)",
    "X = torch.randn(N, 1, 6, 6); Y = X[:, 0, 0, :3].argmax(1)",
)
SERIES = "X = torch.randn(N, 4, 3); Y = X[:, -1].argmax(1)"
# A token's label is -100 where it is 0, so that the labels fall unevenly on the chips.
TOKENS = "X = torch.randint(3, (N, 5)); Y = X.roll(1, 1).masked_fill(X == 0, -100); Y[:, 0] = 1"
RECURRENT = """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.modules.rnn.{kind}(3, 6, batch_first={first}), nn.Linear(6, 3)
    def forward(self, x):
        start = torch.zeros(1, len(x), 6, device={{device}})
        out, _ = self.rnn(x{turn}, {state})
        return self.head(out[{last}])"""
# A bias before a norm has no gradient, and Adam would turn its rounding errors into steps.
MODELS = [
    (ROWS, "Net = lambda: nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 3))"),
    (
        ROWS,
        "Net = lambda: nn.Sequential(nn.Linear(8, 12, bias=False), nn.BatchNorm1d(12), nn.GELU(), nn.Linear(12, 3))",
    ),
    (
        IMAGES,
        "Net = lambda: nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), "
        "nn.Flatten(), nn.Linear(16, 3))",
    ),
    (SERIES, RECURRENT.format(kind="LSTM", first=True, turn="", state="(start, start)", last=":, -1")),
    (SERIES, RECURRENT.format(kind="GRU", first=False, turn=".transpose(0, 1)", state="start", last="-1")),
    (
        TOKENS,
        """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(3, 8), nn.Parameter(torch.randn(5, 8) / 10)
        self.block, self.head = nn.TransformerEncoderLayer(8, 2, 8, 0.0, "gelu", batch_first=True), nn.Linear(8, 3)
        self.head.weight = self.embed.weight
    def forward(self, x):
        mask = torch.ones(5, 5, dtype=torch.bool, device={device}).triu(1)
        return self.head(self.block(self.embed(x) + self.places, mask)).transpose(1, 2)""",
    ),
]
OWN_DATASET = """class Rows(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(1)
    def __len__(self):
        return TRAIN
    def __getitem__(self, i):
        x = X[i] + {noise} / 10 if X.is_floating_point() else X[i]
        return dict(x=x, y=Y[i], name=f"row {{i}}")
loader = DataLoader(Rows(), BATCH, shuffle=True{options})"""
STREAM = """class Rows(IterableDataset):
    def __iter__(self):
        return ((X[i], Y[i]) for i in random.sample(range(TRAIN), TRAIN))
loader = DataLoader(Rows(), BATCH)"""
TENSORS = "loader = DataLoader(TensorDataset(X[:TRAIN], Y[:TRAIN]), BATCH, {})"
NOISES = ["0", "random.random()", "np.random.rand()", "torch.randn(X.shape[1:])", "self.rng.normal()"]
# A small `eps` would make the same steps out of rounding errors, for any weight whose gradient is nearly 0.
OPTIMIZERS = [
    "SGD({}, 0.05)",
    "SGD({}, 0.02, momentum=0.9, nesterov=True, weight_decay=1e-3)",
    "Adam({}, 3e-3, eps=1e-4)",
    "AdamW({}, 3e-3, eps=1e-4, fused=True)",
    "RMSprop({}, 1e-3, eps=1e-4)",
]
# The scheduler, its line after each step, and its line after each epoch.
SCHEDULES = [
    ("None", "", ""),
    ("torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)", "scheduler.step()", ""),
    ("torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)", "", "scheduler.step()"),
    ("torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)", "", "scheduler.step(score)"),
]


class Notebook(NamedTuple):
    earlier: str
    training: str

    def for_the_cpu(self):
        """Inductor would need a compiler, and gives the same numbers."""
        return f"{self.earlier}\n{self.training}".replace("torch.compile(model)", "model")


def _batches(draw, move):
    """What makes the data, and the lines that begin a step."""
    x, y = move.format("x"), move.format("y")
    plain = f"for i, (x, y) in enumerate(loader):\n    x, y = {x}, {y}"
    options = draw.choice(["", ", drop_last=True", ", num_workers=1", ", generator=torch.Generator().manual_seed(3)"])
    placed = f"Xd, Yd = {move.format('X')}, {move.format('Y')}"
    return draw.choice(
        [
            (TENSORS.format(draw.choice(["shuffle=True", "shuffle=False", "shuffle=True, drop_last=True"])), plain),
            (TENSORS.format("sampler=WeightedRandomSampler(torch.arange(1.0, TRAIN + 1), TRAIN)"), plain),
            (STREAM, plain),
            *[
                (
                    OWN_DATASET.format(noise=draw.choice(NOISES), options=options),
                    "for i, batch in enumerate(loader):\n"
                    f"    x, y = {move.format('batch[' + repr('x') + ']')}, {move.format('batch[' + repr('y') + ']')}\n"
                    "    result['names'] += [float(name[4:]) for name in batch['name']]",
                )
            ]
            * 3,
            (
                "def batches():\n    for rows in torch.randperm(TRAIN).split(BATCH):\n        yield X[rows], Y[rows]",
                plain.replace("(loader)", "(batches())"),
            ),
            (placed, "for i, rows in enumerate(torch.randperm(TRAIN).split(BATCH)):\n    x, y = Xd[rows], Yd[rows]"),
        ]
    )


def _indented(lines, depth=1):
    return "\n".join("    " * depth + line for text in lines if text for line in text.split("\n"))


def _step(draw, has_floats, after_step):
    def maybe(text, chance=0.3):
        return text if draw.random() < chance else ""

    read = draw.choice(["total += loss.item()", "total += loss.detach()", "total += float(f'{loss:.7f}')"])
    early, every, scales = draw.random() < 0.3, draw.choice([1, 1, 2]), draw.random() < 0.3
    clip = draw.choice(
        ["", "nn.utils.clip_grad_norm_(model.parameters(), 0.5)", "nn.utils.clip_grad_value_(model.parameters(), 0.05)"]
    )
    update = [
        "scaler.unscale_(optimizer)" * scales,
        clip,
        "scaler.step(optimizer); scaler.update()" if scales else "optimizer.step()",
        f"optimizer.zero_grad(set_to_none={draw.random() < 0.7})",
        after_step,
        maybe("for mean, own in zip(average, model.parameters()): mean.mul_(0.9).add_(own.detach(), alpha=0.1)"),
    ]
    return [
        maybe("x = x + (np.random.beta(1, 1) * 0.2) * x.flip(0)", 0.25 * has_floats),
        draw.choice(["loss = criterion(wrapped(x), y)", "loss = F.cross_entropy(wrapped(x), y, weight=weights)"]),
        read * early,
        "scaler.scale(loss).backward()" if scales else "loss.backward()",
        f"if (i + 1) % {every} == 0:\n{_indented(update)}",
        read * (not early),
        maybe("if random.random() < 0.3: result['names'].append(random.random())", 0.2),
        maybe("if i == 2: break", 0.15),
    ]


def _evaluation(draw, move):
    scoring = draw.choice(
        [
            "score += criterion(out, y).item(); right += (out.argmax(1) == y).sum().item()",
            "score = score + criterion(out, y); right = right + (out.argmax(1) == y).sum()",
            "score += float(criterion(out, y)); result['outputs'] += out.softmax(1).cpu().numpy().ravel().tolist()",
        ]
    )
    return f"""model.eval(); score = right = 0
with torch.{draw.choice(["no_grad", "inference_mode"])}():
    for x, y in DataLoader(TensorDataset(X[TRAIN:], Y[TRAIN:]), 8):
        out, y = wrapped({move.format("x")}), {move.format("y")}
        {scoring}
score = float(score); result['history'] += [float(total) / 10, score, float(right)]"""


def generate(seed):
    draw = random.Random(seed)
    (choice, device, move), (data, network) = draw.choice(DEVICES), draw.choice(MODELS)
    batch = draw.choice([8, 12, 16])
    train = batch * 3 + draw.choice([0, 3, 5])
    making, beginning = _batches(draw, move)
    scheduler, after_step, after_epoch = draw.choice(SCHEDULES)
    groups = "[dict(params=[p for p in model.parameters() if (p.dim() > 1) == wide]) for wide in (True, False)]"
    optimizer = "optimizer = torch.optim." + draw.choice(OPTIMIZERS).format(draw.choice(["model.parameters()", groups]))
    placing = [f"model = {move.format('model')}", optimizer]
    preparation = [
        f"{IMPORTS}\nrandom.seed({seed}); np.random.seed({seed}); torch.manual_seed({seed})",
        f"BATCH, TRAIN, N = {batch}, {train}, {train + draw.choice([8, 11, 17])}\n{data}",
        choice,
        f"{network.replace('{device}', device)}\n{making}\nmodel = Net()",
        "\n".join(draw.sample(placing, 2)),
        f"scheduler = {scheduler}\nweights = {move.format('torch.tensor([1.0, 2.0, 0.5])')}\n"
        f"criterion = nn.CrossEntropyLoss({draw.choice(['', 'weights', 'label_smoothing=0.1'])})\n"
        "scaler = torch.amp.GradScaler('cuda', enabled=torch.cuda.is_available())",
    ]
    keep, restore = draw.choice(
        [
            ("pass", ""),
            ("kept = copy.deepcopy(model.state_dict())", "model.load_state_dict(kept)"),
            ("torch.save(model.state_dict(), 'best.pt')", f"model.load_state_dict(torch.load('best.pt', {device}))"),
            (
                "torch.save(dict(state=model.state_dict()), 'best.pt')",
                "model.load_state_dict(torch.load('best.pt')['state'])",
            ),
        ]
    )
    epoch = [
        "model.train(); total = 0",
        beginning,
        _indented(_step(draw, data is not TOKENS, after_step)),
        _evaluation(draw, move),
        after_epoch,
        f"if score < best - 0.01:\n    best = score; {keep}" + draw.choice(["", "\nelse:\n    break"]),
    ]
    training = f"""
wrapped = {draw.choice(["model", "model", "nn.DataParallel(model)", "torch.compile(model)"])}
result, best = dict(history=[], names=[], outputs=[]), float("inf")
average = [own.detach().clone() for own in model.parameters()]
for epoch in range(3):
{_indented(epoch)}
{restore}
result['average'] = torch.cat([mean.flatten() for mean in average]).tolist()
result['next draws'] = [random.random(), np.random.rand(), torch.rand(()).item()]
"""
    cut = draw.randint(1, len(preparation))
    return Notebook("\n".join(preparation[:cut]), "\n".join([*preparation[cut:], training]))
