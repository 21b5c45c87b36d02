"""`--estimate` in a real kernel."""

import select
import socket
from importlib.util import find_spec

import pytest
from harness import SESSION

GIB = 2**30
WEIGHTS = 4 * 2 * (1024 * 4096 + 4096 // 2 + 1024 // 2)
MODEL = "nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 1024))"
LOOP = f"""
model = {MODEL}.cuda()
optimizer = torch.optim.AdamW(model.parameters())
for epoch in range(3):
    for step, x in enumerate(DataLoader(torch.randn(260, 1024), 64)):
        loss = model(x.cuda()).square().mean()
        {{before}}
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""
# The first layer needs no gradient for its input.
FLOPS_A_ROW = 2 * 1024 * 4096 * 5
DEEP = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear({width}, 4 * {width}), nn.Linear(4 * {width}, {width})
    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))
model = nn.Sequential(*[Block() for _ in range(24)]).cuda()
optimizer = torch.optim.AdamW(model.parameters())
while True:
    with torch.autocast("cuda", enabled={autocast}):
        loss = model(torch.randn({rows}, 1024, {width}, device="cuda")).float().mean()
    loss.backward()
    optimizer.step()
"""


@pytest.fixture(scope="module", autouse=True)
def ending_the_launcher(shared_kernel):
    yield
    shared_kernel.run(f"{SESSION}.tracing_host.close()")


def estimate(kernel, code, flags="--estimate"):
    cell = kernel.run(f"%%tpu_train {flags}\n{code}")
    remedies = "[(own.change, own.verdict, own.high) for own in run.estimate.remedies]"
    return cell, kernel.last(f"vars(run.estimate) | dict(tpu=str(run.estimate.tpu), remedies={remedies})")


def test_the_state_is_exact_and_the_summary_has_the_time_and_the_shapes(kernel):
    cell, found = estimate(kernel, LOOP.format(before="pass"))
    assert found["parts"] == {
        "weights": WEIGHTS,
        "gradients": WEIGHTS,
        "optimizer state": 2 * WEIGHTS,
        "other tensors": 0,
    }
    assert (found["verdict"], found["tpu"], found["flops"]) == ("fits", "v5e-8", 64 * FLOPS_A_ROW)
    assert 4 * WEIGHTS <= found["low"] < found["high"] < 5 * WEIGHTS and found["limit"] == 15.75 * GIB
    for said in ("All 15 steps", "lower bound", "9 h", "2 shapes in its 5 batches", "public reports", "Linear `0`"):
        assert said in cell.summary
    assert "limit 15.8 GiB" in cell.html and kernel.last("[run.status, run.mode]") == ["succeeded", "single"]
    assert "Each chip needs" in kernel.run("%tpu_runs last").text


def test_no_variable_and_no_file_changes(kernel):
    (kernel.directory / "out").mkdir()
    for name in ("best.pt", "log.txt", "out/old.txt", "moved.txt"):
        (kernel.directory / name).write_text("mine")
    kernel.run(f"model, seen = {MODEL}, []\nbias, state = model[0].bias.tolist(), torch.get_rng_state()")

    def files():
        paths = (path for path in kernel.directory.rglob("*") if ".tpu_magic" not in path.parts)
        return {path: path.is_file() and path.read_bytes() for path in paths}

    before = files()
    estimate(
        kernel,
        """
import pathlib, shutil, sqlite3, tempfile
shutil.rmtree("out"), os.makedirs("out/deep"), os.rename("moved.txt", "out/new.txt")
assert sorted(os.listdir("out")) == ["deep", "new.txt"] and not os.path.exists("moved.txt")
print("more", end="", file=open("log.txt", "a"), flush=True)
assert pathlib.Path("log.txt").read_text() == "minemore"
torch.save({"a": 1}, "best.pt"), np.save("array.npy", np.ones(2)), sqlite3.connect("my.db").execute("create table t(a)")
assert torch.load("best.pt") == {"a": 1} and np.load("array.npy").sum() == 2
with tempfile.TemporaryDirectory() as folder:
    open(f"{folder}/a", "w").close()
optimizer = torch.optim.SGD(model.cuda().parameters(), 0.1)
try:
    for epoch in tpu.epochs(9, model=model):
        seen.append(model(torch.ones(8, 1024).cuda()).sum().backward())
        optimizer.step()
        torch.save(model.state_dict(), "best.pt")
except:
    os.remove("log.txt")
""",
        "--estimate --name mine",
    )
    assert files() == before and not (kernel.directory / ".tpu_magic/checkpoints").exists()
    assert kernel.value("seen, 'optimizer' in globals(), model[0].bias.tolist() == bias") == ([], False, True)
    assert kernel.value("torch.get_rng_state().equal(state)")


@pytest.mark.parametrize(
    "line",
    [
        "os.system('rm mine')",
        "torch._C.PyTorchFileWriter('mine').write_end_of_file()",
        "loss = (out := model(x.cuda()))[out > 0].mean()",
        "torch_xla.runtime.use_spmd()",
    ],
)
def test_what_cannot_be_traced_is_named_with_its_line(kernel, line):
    has_landlock = kernel.value("__import__('ctypes').CDLL(None).syscall(444, None, 0, 1) > 0")
    if "FileWriter" in line and not has_landlock:
        pytest.skip("this kernel has no Landlock")
    (kernel.directory / "mine").write_text("mine")
    _, found = kernel.fail(f"%%tpu_train --estimate{LOOP.format(before=line)}")
    assert found.code == "not-traceable" and f"line 7:  {line}" in found.message
    assert (kernel.directory / "mine").read_text() == "mine" and kernel.last("run.estimate") is None


@pytest.mark.parametrize("line", ["{}['meta']", "raise PermissionError(13, 'Permission denied', 'data.csv')"])
def test_the_users_own_error_is_not_put_down_to_the_estimate(kernel, line):
    assert kernel.fail(f"%%tpu_train --estimate{LOOP.format(before=line)}")[1].code == "user-error"


@pytest.mark.parametrize(
    "line",
    [
        "print(f'{loss:.2f}', loss.item(), float(loss), model(x).argmax(1).tolist(), x.cuda().cpu().numpy().shape)",
        "assert torch.isfinite(loss) and not torch.isnan(model(x)).any() and torch.isfinite(model(x)).all()",
        "assert len(model(x)[torch.arange(len(x)).cuda() < 3]) == 3 and torch.tensor([1, 2], device='cuda').sum() == 3",
        "with torch.autocast('cuda'): assert torch.is_autocast_enabled(loss.device.type)",
        "loss = loss + torch.utils.checkpoint.checkpoint(model, x.cuda(), use_reentrant=False).sum()",
    ],
)
def test_code_that_reads_values_is_traced(kernel, line):
    assert estimate(kernel, LOOP.format(before=line))[1]["parts"]["optimizer state"] == 2 * WEIGHTS


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("", "for x in tpu.loader(data, 8):\n    model(x).sum().backward()\n    tpu.step(optimizer, clip=1.0)"),
        (
            "--mode cores",
            "for x in tpu.loader(data, 8):\n    model(x).sum().backward()\n    tpu.step(optimizer), tpu.gather(1)[7]",
        ),
        (
            "",
            """def work(index):
    sampler = torch.utils.data.DistributedSampler(data, xr.world_size(), xr.global_ordinal())
    for x in pl.MpDeviceLoader(DataLoader(data, 8, sampler=sampler), xm.xla_device()):
        model(x).sum().backward()
        xm.optimizer_step(optimizer), xm.master_print("step")
xmp.spawn(work)""",
        ),
        (
            "",
            """for at, x in enumerate(DataLoader(data, 16)):
    model(x.to("xla")).sum().backward()
    if at % 4 == 3:
        optimizer.step()""",
        ),
    ],
)
def test_each_way_of_writing_a_step_of_64_rows_has_the_same_flops_and_steps(kernel, flags, code):
    setup = (
        f"model, data = tpu.replicate({MODEL}), torch.ones(640, 1024)\noptimizer = torch.optim.SGD(model.parameters())"
    )
    cell, found = estimate(kernel, f"{setup}\n{code}", f"--estimate {flags}")
    assert found["flops"] == 64 * FLOPS_A_ROW and found["parts"]["optimizer state"] == 0
    assert "All 10 steps" in cell.summary


def test_the_longest_batch_decides_even_if_it_comes_last(kernel):
    code = """
model = nn.Linear(256, 256).cuda()
optimizer = torch.optim.SGD(model.parameters())
for x in DataLoader([torch.ones(length, 256) for length in {}], 1):
    model(x.cuda()).relu().sum().backward()
    optimizer.step()
"""
    cell, late = estimate(kernel, code.format([8, 16, 24, 32, 4096]))
    assert late["high"] == estimate(kernel, code.format([4096]))[1]["high"] and "5 shapes" in cell.summary


def test_an_optimizer_from_an_earlier_cell_counts_under_accumulation(kernel):
    kernel.run(f"model = {MODEL}\nparts = dict(optimizer=torch.optim.Adam(model.parameters()))")
    code = """
for at in range(99):
    model.cuda()(torch.ones(8, 1024).cuda()).sum().backward()
    if at % 4 == 3:
        parts["optimizer"].step()
"""
    assert estimate(kernel, code)[1]["parts"]["optimizer state"] == 2 * WEIGHTS


def test_large_values_count_also_where_no_model_takes_a_batch(kernel):
    code = """
weight = torch.randn(64, 64, device="cuda", requires_grad=True)
optimizer = torch.optim.SGD([weight])
for step in range(99):
    (torch.randn(2**26, 64, device="cuda") @ weight).tanh().sum().backward()
    optimizer.step()
"""
    assert estimate(kernel, code)[1]["high"] > 32 * GIB


def test_both_optimizers_count_although_one_steps_more_rarely(kernel):
    _, found = estimate(
        kernel,
        f"""
critic, maker = {MODEL}.cuda(), {MODEL}.cuda()
unused = {MODEL}
first, second = torch.optim.Adam(critic.parameters()), torch.optim.Adam(maker.parameters())
for step in range(1, 99):
    critic(maker(torch.ones(8, 1024).cuda())).sum().backward()
    first.step()
    if step % 5 == 0:
        second.step()
""",
    )
    assert sum(found["parts"].values()) == 8 * WEIGHTS


def test_each_remedy_has_the_figure_that_an_estimate_of_it_gives(kernel):
    def deep(rows=512, autocast=False, flags=""):
        return estimate(kernel, DEEP.format(width=1024, rows=rows, autocast=autocast), f"--estimate {flags}")[1]

    found = deep()
    remedies = {change: (verdict, high) for change, verdict, high in found["remedies"]}
    assert found["verdict"] == "too-large" and not found["is_sharded"] and "Linear `*.up`" in dict(found["largest"])
    rows = int(next(iter(remedies)).split()[3])
    assert ((fitting := deep(rows))["verdict"], pytest.approx(fitting["high"])) == next(iter(remedies.values()))
    assert deep(rows + 8)["verdict"] == "unsure"
    assert deep(autocast=True)["high"] == pytest.approx(remedies["bfloat16 autocast"][1], rel=0.03)
    assert remedies["gradient checkpointing"][1] < found["high"] / 3


def test_a_large_model_is_sharded_by_default_and_takes_no_ram(kernel):
    code = DEEP.format(width=4096, rows=8, autocast=False)
    sharded, whole = (estimate(kernel, code, f"--estimate v5e-8 {flag}")[1] for flag in ("", "--shard off"))
    assert (sharded["verdict"], whole["verdict"]) == ("fits", "too-large")
    assert whole["parts"]["weights"] == 8 * sharded["parts"]["weights"] > 12 * GIB
    assert ("`--shard on`", "fits", sharded["high"]) in whole["remedies"]


def test_a_run_that_is_out_of_memory_gets_the_figures_and_repeats_no_request(kernel):
    with socket.create_server(("127.0.0.1", 0)) as server:
        _, found = kernel.fail(f"""%%tpu_train
import contextlib, socket
with contextlib.suppress(OSError):
    socket.create_connection({server.getsockname()}).close()
if tpu.device.type == 'xla':
    raise RuntimeError('Ran out of memory in memory space hbm')
os.makedirs("deep"), open("made", "w").close(), os.rename("made", "deep/made")
{DEEP.format(width=1024, rows=512, autocast=False)}""")
        server.accept()[0].close()
        assert select.select([server], [], [], 0)[0] == []
    assert found.code == "hbm-oom" and "most of it for activations" in found.message and "use a batch of" in found.fix


def test_a_call_and_a_script_are_estimated_too(kernel):
    (kernel.directory / "train.py").write_text(
        f"import torch\nfrom torch import nn\nfrom torch.utils.data import DataLoader{LOOP.format(before='')}"
    )
    kernel.run("%tpu_run --estimate train.py")
    assert kernel.last("run.estimate.flops") == 64 * FLOPS_A_ROW
    kernel.run(f"def predict(rows):\n    return {MODEL}.cuda()(torch.ones(rows, 1024).cuda())")
    found = "__import__('tpu_magic').call(predict, 8, estimate='v6e-1')"
    assert "for predicting" in kernel.run(f"found = {found}").summary
    assert kernel.value("found.parts['weights'], found.parts['gradients'], found.limit") == (WEIGHTS, 0, 31.25 * GIB)


@pytest.mark.heavy
def test_it_needs_no_setup_on_a_kaggle_machine_without_a_tpu(new_kernel):
    kernel = new_kernel(KAGGLE_KERNEL_RUN_TYPE="Interactive")
    kernel.run("import torch\nfrom torch import nn\nfrom torch.utils.data import DataLoader")
    assert estimate(kernel, LOOP.format(before=""))[1]["verdict"] == "fits"


@pytest.mark.heavy
@pytest.mark.skipif(not find_spec("peft"), reason="this stack has no peft")
@pytest.mark.parametrize("is_built_earlier", [False, True])
def test_the_trainer_with_lora_and_accumulation(kernel, is_built_earlier):
    kernel.run("""
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments
config = LlamaConfig(vocab_size=512, hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4)
config.save_pretrained("base")
texts = [{"input_ids": [1] * 64, "attention_mask": [1] * 64, "labels": [1] * 64}] * 640
""")
    load = "AutoModelForCausalLM.from_pretrained('base', dtype=torch.bfloat16)"
    if is_built_earlier:
        kernel.run("base = AutoModelForCausalLM.from_config(LlamaConfig.from_pretrained('base')).bfloat16()")
    cell, found = estimate(
        kernel,
        f"""
model = get_peft_model({"base" if is_built_earlier else load}, LoraConfig(r=4, target_modules=["q_proj"]))
arguments = TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=4, num_train_epochs=2, bf16=True,
    gradient_checkpointing={is_built_earlier}, gradient_checkpointing_kwargs=dict(use_reentrant=False),
)
Trainer(model, arguments, train_dataset=texts).train()
model.save_pretrained("out")
""",
    )
    adapters, products = 2 * 2 * 4 * 256 * 4, 2 * (4 * 256 * 256 + 3 * 256 * 512) + 256 * 512
    assert found["parts"]["gradients"] == adapters == found["parts"]["optimizer state"] / 2
    assert found["parts"]["weights"] == 2 * (products + 512 * 256 + 5 * 256) + adapters
    assert 0.9 < found["flops"] / (4 * products * 64 * 64) < 1.7 and "All 20 steps" in cell.summary
    assert not (kernel.directory / "out").exists() and kernel.last("run.mode") == "cores"


@pytest.mark.heavy
def test_a_mixture_of_experts_under_accelerate(kernel):
    cell, found = estimate(
        kernel,
        """
import accelerate, transformers
accelerator = accelerate.Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
config = transformers.MixtralConfig(num_hidden_layers=1, hidden_size=256, intermediate_size=256, vocab_size=1000)
model = transformers.AutoModelForCausalLM.from_config(config)
loader = DataLoader(torch.ones(640, 32).long(), 4)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for x in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(x, labels=x).loss)
        optimizer.step()
        optimizer.zero_grad()
""",
    )
    assert found["parts"]["optimizer state"] == 2 * found["parts"]["weights"]
    assert "All 10 steps" in cell.summary and "checkpointing" not in cell.stderr + cell.stdout
