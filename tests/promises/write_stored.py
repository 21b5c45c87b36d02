"""Writes samples of the stored formats: `write_stored.py RELEASE FOLDER`, where RELEASE is a checkout of one.

Run it once on each Python, since results and saved variables open only on the Python that wrote them. The first run
also writes the records and checkpoints. Give that one the oldest transformers, whose files later ones can read.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from harness import Kernel
from promises import sample_cells as cells

PYTHON = "python-{}.{}".format(*sys.version_info)


def copy(source, target, *ignored):
    shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("lock", ".gitignore", *ignored))
    for record in target.rglob("run.json"):  # its stacks say where this machine keeps Python
        record.write_text(record.read_text().replace(sys.prefix, "/usr").replace(sys.base_prefix, "/usr"))


def write_records_and_checkpoints(kernel, target):
    home = kernel.directory / ".tpu_magic"
    kernel.run(cells.TRAIN)
    (target / "undisturbed.txt").write_text(repr(kernel.value("model.weight.tolist(), notes['seen']")) + "\n")
    kernel.fail(cells.FAIL)
    copy(home, target, "results")
    weights = {}
    for name, (definitions, train) in cells.INTERRUPTED.items():
        kernel.run(f"%reset -f\n{definitions}\nos.mkdir({name!r})\nos.chdir({name!r})")
        kernel.run(train)
        weights[name] = kernel.value(cells.WEIGHTS)
        kernel.run("os.mkdir('again')\nos.chdir('again')\nopen('crash', 'w').close()")
        kernel.fail(train)
        kernel.run("os.chdir('../..')")
        again = kernel.directory / name / "again"
        (again / ".tpu_magic").rename(again / "home")
        copy(again, target / "interrupted" / name, "runs", "crash")
    (target / "interrupted/undisturbed.json").write_text(json.dumps(weights) + "\n")


def write_results(kernel, target):
    kernel.run(f"%reset -f\n{cells.DEFINITIONS}{cells.INPUTS}")
    kernel.run(cells.RESULTS)
    runs = [kernel.last("run.id")]
    kernel.fail(cells.RESCUE)
    for run in (*runs, kernel.last("run.id")):
        copy(kernel.directory / ".tpu_magic/runs" / run, target / PYTHON / "runs" / run)


def write_variables(kernel, target):
    kernel.run(f"%reset -f\n{cells.DEFINITIONS}{cells.VARIABLES}{cells.MORE_VARIABLES}")
    kernel.run("%%tpu_train --cores 1\ntpu.log(score=1)\nmade = [1]")
    kernel.run("run = __import__('tpu_magic').last_run()")
    kernel.attempt("%tpu_reset --kernel")
    (saved,) = kernel.directory.glob(".tpu_magic/restart/*.variables")
    shutil.copy(saved, target / f"{PYTHON}.variables")


def main(release, target):
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        kernel = Kernel(Path(name), PYTHONPATH=release)
        try:
            assert kernel.value("__import__('tpu_magic').__file__").startswith(release)
            kernel.run(f"%load_ext tpu_magic\n{cells.DEFINITIONS}\n%tpu_setup --device cpu --cores 2")
            if not (target / "runs").exists():
                write_records_and_checkpoints(kernel, target)
            write_results(kernel, target)
            write_variables(kernel, target)
        finally:
            kernel.close()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
