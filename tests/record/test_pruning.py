"""Which runs lose their results."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from tpu_magic.machine.processes import identity
from tpu_magic.protocol.outcome import Run
from tpu_magic.record.pruning import MOST_BYTES, MOST_RESULTS, MOST_RUNS, prune
from tpu_magic.record.results import Results
from tpu_magic.record.writer import Recorder

CONTEXT = {"label": "", "source": "", "definitions": {}, "versions": {}, "settings": {}}


def make_runs(folder, sizes, alive=()):
    """The oldest first. A size of 0 is a run without results."""
    runs = [folder / f"20260101-{number:06}-abcd" for number in range(len(sizes))]
    for number, (run, size) in enumerate(zip(runs, sizes, strict=True)):
        Recorder(Run(run.name, run), CONTEXT)
        record = json.loads((run / "run.json").read_text())
        owner = identity(os.getpid()) if number in alive else "0.0"
        (run / "run.json").write_text(json.dumps({**record, "status": "succeeded", "owner": owner}))
        if size:
            (run / "results").mkdir()
            (run / "results/results.json").write_bytes(b" " * size)
    return runs


def having_results(runs):
    prune(runs[-1])
    return [number for number, run in enumerate(runs) if (run / "results").exists()]


def test_the_oldest_go_first_but_not_the_newest_of_a_live_kernel(tmp_path):
    runs = make_runs(tmp_path, [1] * (MOST_RESULTS + 3), alive=[0, 1])
    assert having_results(runs) == [1, *range(3, MOST_RESULTS + 3)] and all(run.exists() for run in runs)


def test_on_a_full_disk_the_newest_results_stay_even_after_a_run_without_any(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert having_results(make_runs(tmp_path, [10, 900, 900, 0])) == [0, 2]


def test_successes_never_push_out_what_a_failed_run_has_left(tmp_path):
    runs = make_runs(tmp_path, [1] * (MOST_RUNS + 5))
    for run in runs[:2]:
        (run / "run.json").write_text((run / "run.json").read_text().replace("succeeded", "failed"))
    (runs[0] / "results/results.json").write_text(json.dumps({"entries": [{"role": "trained"}]}))
    (runs[1] / "checkpoints").mkdir()
    with open(runs[1] / "checkpoints/checkpoint-000001.pt", "wb") as file:
        file.truncate(2 * MOST_BYTES)
    assert having_results(runs)[:3] == [0, 1, len(runs) - MOST_RESULTS] and not runs[2].exists()
    assert (runs[1] / "checkpoints/checkpoint-000001.pt").exists()


def test_offers_that_fill_the_disk_go_last_and_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    runs = make_runs(tmp_path, [1] * 4)
    for run in runs:
        (run / "run.json").write_text((run / "run.json").read_text().replace("succeeded", "failed"))
        (run / "results/results.json").write_text(json.dumps({"entries": [{"role": "trained"}]}))
    (notice,) = prune(runs[-1])
    assert runs[0].name in notice and having_results(runs)[-1] == 3


def test_weights_that_a_named_checkpoint_has_outlast_later_runs_of_that_name(kernel):
    cell = """%%tpu_train --name a --start-over --cores 1
model = nn.Linear(1, 1, bias=False)
for epoch in tpu.epochs(3, model=model):
    if epoch == int(os.environ["CRASH"]): os.kill(os.getpid(), signal.SIGKILL)
    nn.init.constant_(model.weight, epoch)
"""
    kernel.run("os.environ['CRASH'] = '2'")
    kernel.fail(cell)
    run = kernel.last("run.id")
    kernel.run("os.environ['CRASH'] = '9'")
    kernel.run(cell), kernel.run(cell)
    kernel.run(f"%tpu_runs {run} --restore")
    assert kernel.value("model.weight.item()") == 1


def test_results_of_another_owner_are_refused_also_for_root(tmp_path, monkeypatch):
    (run,) = make_runs(tmp_path, [1])
    if os.geteuid() == 0:
        monkeypatch.setattr(Path, "stat", lambda *_, **__: SimpleNamespace(st_uid=1))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(ValueError, match="another user"):
        Results.read(run / "results")
