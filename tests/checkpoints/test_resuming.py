"""A resume trains what the cell means, and no checkpoint that matters is lost."""

import pytest

from tpu_magic.checkpoints.files import all_checkpoints, newest_first

# Each epoch takes the rate off the weight.
FIT = """
from tpu_magic import tpu
def fit(epochs, lr=1.0, kind=torch.optim.SGD, resume=True, after=lambda epoch, model: None, **settings):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = kind(tpu.replicate(model).parameters(), lr, **settings)
    for epoch in range(tpu.resume(model=model, optimizer=optimizer) if resume else 0, epochs):
        optimizer.zero_grad()
        model(torch.ones(1, device=tpu.device)).sum().backward()
        xm.optimizer_step(optimizer, barrier=True)
        after(epoch, model)
        tpu.checkpoint(epoch + 1, model=model, optimizer=optimizer)
    return model.weight.item()
"""


@pytest.fixture
def kernel(kernel):
    kernel.run(FIT)
    return kernel


def folder(kernel, name="a"):
    return kernel.directory / ".tpu_magic/checkpoints" / name


def steps(kernel):
    return kernel.last("run.cores[0].steps")


def test_folds_train_and_resume_each_by_itself(kernel):
    cell = """%%tpu_train {}
os.environ["AT"] = "{}"
def crash(fold, epoch):
    if (fold, epoch, tpu.attempt) == (1, 1, int(os.environ["AT"])): os.abort()
weights = [fit(2, fold + 1, after=lambda epoch, _: crash(fold, epoch)) for fold in range(3)]
"""
    for flags, crash, trained in [("", 0, 6), ("--name a --retries 1", 1, 3), ("--name a", 0, 0)]:
        kernel.run(cell.format(flags, crash))
        assert (kernel.value("weights"), steps(kernel)) == ([-2, -4, -6], trained)
        assert list(kernel.warnings()) == ["resume-overrides"] * (not trained)


def test_a_resume_with_other_settings_is_refused_and_start_over_sets_it_aside(kernel):
    kernel.run("%%tpu_train --name a\nweight = fit(2, 0.5)")
    _, found = kernel.fail("%%tpu_train --name a\nweight = fit(3, 0.25, weight_decay=0.1)")
    assert found.code == "resume-changed" and steps(kernel) == 0
    assert "lr of `optimizer` was 0.5, and is now 0.25" in found.message and "weight_decay" in found.message
    kept = len(all_checkpoints(folder(kernel)))
    kernel.run("%%tpu_train --name a --start-over\nweight = fit(3, 0.25)")
    assert kernel.value("weight") == -0.75 and kernel.warnings() == {}
    assert len(list(folder(kernel).glob("set-aside-*/*.pt"))) == kept
    assert "needs --name" in kernel.attempt("%%tpu_train --start-over\npass").stderr


def test_resume_from_only_reads(kernel):
    kernel.run("%%tpu_train --name a\nweight = fit(2)")
    before = {path: path.read_bytes() for path in folder(kernel).iterdir()}
    kernel.run("%%tpu_train --name b --resume-from .tpu_magic\nweight = fit(5)")
    assert (kernel.value("weight"), steps(kernel)) == (-5, 3)
    assert before == {path: path.read_bytes() for path in folder(kernel).iterdir()}
    for source, said in [("nowhere", "does not exist"), (".", "Choose one of"), (".tpu_magic/runs", "no checkpoint")]:
        assert said in kernel.attempt(f"%%tpu_train --resume-from {source}\npass").stderr


def test_a_run_deletes_no_checkpoint_that_has_got_further(kernel):
    kernel.run("%%tpu_train --name a\nfit(6)")
    theirs = set(newest_first(folder(kernel)))
    kernel.run("%%tpu_train --name a\nfit(4, resume=False)")
    assert theirs < set(newest_first(folder(kernel))) and len(newest_first(folder(kernel))) == 4


@pytest.mark.parametrize(
    ("flags", "call", "most"), [("", "fit({} + 1)", 2), ("", "fit(2, resume=False)", 2), ("--start-over", "fit(2)", 4)]
)
def test_running_the_same_training_again_takes_no_more_room(kernel, flags, call, most):
    for turn in range(4):
        kernel.run(f"%%tpu_train --name a {flags}\n{call.format(turn)}")
    assert len(list(folder(kernel).rglob("*.pt"))) == most
    assert "the checkpoints of --name a" in kernel.run("%tpu_doctor").stdout


def test_what_start_over_has_set_aside_of_another_training_stays(kernel):
    for rate in (1, 2, 3):
        kernel.run(f"%%tpu_train --name a --start-over\nfit(2, {rate})")
    assert len(list(folder(kernel).glob("set-aside-*/*.pt"))) == 4
    assert "--start-over has set aside" in kernel.run("%tpu_doctor").stdout


def test_the_last_finite_checkpoint_outlives_those_that_are_not(kernel):
    kernel.fail("%%tpu_train --name a\nfit(5, after=lambda epoch, m: epoch and nn.init.constant_(m.weight, np.nan))")
    cell = kernel.run("%%tpu_train --name a --resume-anyway\nweight = fit(2)")
    assert "Resumed at position 1" in cell.summary and kernel.value("weight") == -2


def test_the_code_after_the_last_epoch_runs_within_a_time_limit(kernel):
    kernel.use_clock()
    kernel.run("%%tpu_train --time-limit 800s\nfit(3, after=lambda *_: clock.skip(200 * tpu.is_master))\nsaved = True")
    assert kernel.value("saved") and kernel.last("run.status") == "succeeded"


def test_another_optimizer_does_not_fit(kernel):
    kernel.run("%%tpu_train --name a\nfit(1)")
    _, found = kernel.fail("%%tpu_train --name a\nfit(2, kind=torch.optim.AdamW)")
    assert found.code == "checkpoint-unusable" and "SGD" in found.message and "AdamW" in found.message


def test_a_move_to_another_directory_is_noticed(kernel):
    kernel.run("%%tpu_train --name a\nfit(1)")
    kernel.run("os.mkdir('repo')\n%cd repo")
    assert f"--resume-from {folder(kernel)}" in kernel.run("%%tpu_train --name a\nfit(1)").summary


def test_nested_containers_keep_their_kinds(kernel):
    for count in (1, 2):
        kernel.run("""%%tpu_train --name a
state = {"h": __import__("collections").defaultdict(list)}
start = tpu.resume(state=state)
state["h"][start].append(1)
tpu.checkpoint(start + 1, state=state)
""")
        assert kernel.value("len(state['h'])") == count


@pytest.mark.parametrize("position", ["epoch", "step"])
def test_a_position_in_mid_epoch_may_count_epochs_or_steps(kernel, position):
    kernel.run(f"""%%tpu_train --retries 4 --seed 1
loader, seen = tpu.loader(torch.arange(20), 2), []
start = tpu.resume(seen=seen)
for epoch in range(start {"// 5" * (position == "step")}, 2):
    for batch in loader:
        seen.append(int(batch[0]))
        step = len(seen)
        tpu.checkpoint({position}, seen=seen)
        if step == tpu.attempt < 5: os.abort()
""")
    assert kernel.value("seen[:5] == seen[5:], len(set(seen))") == (True, 5) and kernel.last("run.attempts") == 5


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("mode", "wrap"),
    [
        ("cores", "from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as F\nw = F(tpu.replicate(net))"),
        (
            "spmd",
            "import torch_xla.distributed.spmd as xs\nw = net.to(tpu.device)\n"
            "xs.mark_sharding(w.weight, xs.Mesh(np.arange(2), (2, 1)), (0, 1))",
        ),
    ],
    ids=["FSDP", "SPMD"],
)
def test_a_sharded_run_that_is_killed_ends_as_an_undisturbed_one(kernel, mode, wrap):
    weights = []
    for crash in (0, 1):
        kernel.run(f"""%%tpu_train --mode {mode} --retries 1 --seed 1
net = nn.Linear(4, 4)
{wrap}
optimizer = torch.optim.Adam(w.parameters(), 0.1)
for epoch in range(tpu.resume(model=w, optimizer=optimizer), 3):
    if (epoch, tpu.attempt) == (2, {crash}): os.abort()
    optimizer.zero_grad()
    w(torch.ones(2, 4, device=tpu.device)).pow(2).sum().backward()
    optimizer.step()
    tpu.checkpoint(epoch + 1, model=w, optimizer=optimizer)
""")
        weights.append(kernel.value("net.weight.tolist()"))
    assert weights[0] == weights[1] and steps(kernel) == 1


@pytest.mark.heavy
def test_a_mount_without_locks_fsync_or_links(new_kernel, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/drive.py").write_text("""import errno, fcntl, os
def refuse(*args, **kwargs):
    raise OSError(errno.ENOTSUP, "Operation not supported")
fcntl.lockf = os.fsync = os.link = refuse
""")
    kernel = new_kernel()
    kernel.run("import sys\nsys.path.append('site')\nimport drive\n%tpu_setup --device cpu --cores 1")
    for count in (1, 2):
        kernel.run("%%tpu_train --name a\nimport drive\nn = []\ntpu.resume(n=n)\nn.append(1)\ntpu.checkpoint(1, n=n)")
        assert kernel.value("len(n)") == count and kernel.warnings() == {}
