"""Which runs lose their results."""

import json
import os
import shutil
from types import SimpleNamespace

from tpu_magic.machine.processes import identity
from tpu_magic.protocol.outcome import Run
from tpu_magic.record.pruning import MOST_RESULTS, prune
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
