"""What a release has stored still opens, whole. `write_stored.py` wrote these files; never write them again."""

import ast
import json
import pickle
import shutil
import sys
from pathlib import Path

import cloudpickle
import pytest
from command_line import tpu_magic
from promises.sample_cells import DEFINITIONS, INPUTS, INTERRUPTED, TRAIN, WEIGHTS

from tpu_magic.ipython.saved_variables import _Restorer

STORED = Path(__file__).parent / "stored"
PYTHON = "python-{}.{}".format(*sys.version_info)


@pytest.fixture(params=["d12435b", "0.1.0"])
def release(request):
    return request.param


@pytest.fixture
def home(release, tmp_path):
    return shutil.copytree(STORED / release, tmp_path / ".tpu_magic")


def test_run_records(kernel, home):
    runs = {json.loads(record.read_text())["status"]: record.parent.name for record in home.glob("runs/*/run.json")}
    good_id, bad_id = runs["succeeded"], runs["failed"]
    rows = [line.split()[:2] for line in tpu_magic("runs", cwd=kernel.directory).stdout.splitlines()[1:]]
    assert rows == [[bad_id, "failed"], [good_id, "succeeded"]]
    good = kernel.run(f"%tpu_runs {good_id}").summary
    parts = ("4 steps", "score: nan", "the end of core 1", "--name: sample", "class Net", "Came back: ", "torch: 2.")
    assert all(part in good for part in parts), good
    kernel.run(f"%tpu_runs {bad_id} --export report.ipynb")
    stored = json.loads((home / "runs" / bad_id / "run.json").read_text())["diagnosis"]
    stored["details"] = stored["details"].partition("\nVariables in")[0]  # a report has no data
    report = "".join(
        "".join(cell["source"]) for cell in json.loads((home.parent / "report.ipynb").read_text())["cells"]
    )
    assert all(stored[key] in report for key in ("code", "message", "fix", "details")) and good_id in report


def test_a_named_checkpoint_resumes_as_the_run_went_on(kernel, home):
    kernel.run(DEFINITIONS)
    kernel.run(TRAIN)
    weight, seen = ast.literal_eval((home / "undisturbed.txt").read_text())
    assert kernel.value("start, step, notes['seen'], notes['array'].tolist()") == (2, 4, seen, [0, 1, 2])
    assert kernel.value("model.weight.tolist()")[0] == pytest.approx(weight[0], abs=1e-6)


def test_saved_variables(kernel, home, release):
    connection = Path(kernel.manager.connection_file).stem
    (home / "restart").mkdir()
    (home / f"{PYTHON}.variables").rename(home / "restart" / f"{connection}.variables")
    summary = kernel.run(f"%env TPU_MAGIC_HOME={home}\n%tpu_setup --device cpu --cores 2").summary
    assert "Restored from before the restart" in summary and "Not restored" not in summary
    assert kernel.value("model(torch.ones(2)).item(), type(model) is Net, double(4)") == (12, True, 8)
    assert kernel.value("optimizer.param_groups[0]['params'][0] is model.weight, array.tolist()") == (True, [0, 1, 2])
    assert kernel.value("row.add_(1) is row and large.sum().item()") == 2**14 + 2
    assert kernel.value("run.status, run.metrics, run.cores[0].rank") == ("succeeded", {"score": [(0, 1)]}, 0)
    assert kernel.value("tpu is __import__('tpu_magic').tpu, isinstance(run, __import__('tpu_magic').Run)") == (
        True,
        True,
    )
    if release != "d12435b":
        assert kernel.value("cached(1), clipped.weight.item(), error.diagnosis == diagnosis, diagnosis.code") == (
            (2, 6, True, "runtime-initialized")
        )
        assert kernel.value("isinstance(error, __import__('tpu_magic').RunError), list(run.results)") == (
            True,
            ["made"],
        )
        assert kernel.value("run.results.manifest.gaps") == []
    kernel.run("%%tpu_train\nagain = model(torch.ones(2)).item()")
    assert kernel.value("again") == 12


@pytest.mark.parametrize(
    "name",
    [
        "epochs",
        "fsdp",
        "spmd",
        *(pytest.param(name, marks=pytest.mark.heavy) for name in ("hugging-face", "lightning")),
    ],
)
def test_an_interrupted_run_resumes_to_the_weights_of_an_undisturbed_one(kernel, name):
    samples = STORED / "0.1.0/interrupted"
    shutil.copytree(samples / name, kernel.directory, dirs_exist_ok=True)
    (kernel.directory / "home").rename(kernel.directory / ".tpu_magic")
    for cell in INTERRUPTED[name]:
        kernel.run(cell)
    undisturbed = json.loads((samples / "undisturbed.json").read_text())[name]
    assert kernel.last("run.cores[0].steps") == 2 and kernel.value(WEIGHTS) == pytest.approx(undisturbed, abs=1e-5)


@pytest.fixture
def stored_runs(kernel):
    """The ids of a run that succeeded, and of one that left only a checkpoint."""
    home = shutil.copytree(STORED / "0.1.0" / PYTHON, kernel.directory / ".tpu_magic")
    runs = {json.loads(record.read_text())["status"]: record.parent.name for record in home.glob("runs/*/run.json")}
    return runs["succeeded"], runs["failed"]


@pytest.mark.parametrize(
    "earlier_cells", [DEFINITIONS + INPUTS, "untouched = np.ones(2**18)"], ids=["rerun", "not rerun"]
)
def test_results_are_restored_whole(kernel, stored_runs, earlier_cells):
    kernel.run(earlier_cells)
    kernel.run(f"%tpu_runs {stored_runs[0]} --restore")
    for expression, value in {
        "given.weight.tolist(), given(torch.ones(2)).item()": ([[0, 1]], 6),
        "given_optimizer.state[given.weight]['momentum_buffer'].tolist()": [[2, 2]],
        "type(tied) is Tied, tied.first.weight is tied.second.weight, tied(torch.ones(1)).item()": (True, True, 36),
        "holder['layer'] is tied.first, holder['untouched'] is untouched, clipped.weight.item()": (True, True, 6),
        "oof.tolist(), scores, frame, CFG.lr": ([0, 7, 0], [1, 2], {"x": [1, 2], "y": [2, 4]}, 5),
        "row.add_(1).tolist(), large[:3].tolist(), array.tolist()": ([1, 2], [1, 2, 2], [0, 1, 2]),
        "on_device.tolist(), str(on_device.dtype), triple(2), tracker.log_dir": ([2, 2], "torch.bfloat16", 6, "logs"),
        "'gone' in globals()": False,
    }.items():
        assert kernel.value(expression) == value, expression


def test_weights_that_only_a_checkpoint_has_are_restored(kernel, stored_runs):
    kernel.run(f"%tpu_runs {stored_runs[1]} --restore")
    assert kernel.value("rescued(torch.ones(1)).item()") == 8


def test_a_saved_function_may_name_a_module_that_has_moved():
    class Moved:
        def __reduce__(self):
            return cloudpickle.cloudpickle.subimport, ("tpu_magic.wire.board",)

    assert _Restorer(pickle.dumps(Moved()), [], dict.fromkeys).load().__name__ == "tpu_magic"
