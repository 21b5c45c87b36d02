"""Scratch virtual environments with real packages. They download gigabytes: `make test-slow`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
ROOT = Path(__file__).parents[2]
TRAIN = "%%tpu_train\nimport torch\ntotal = sum(tpu.gather(torch.ones(1).to(tpu.device))).item()"


def uv(*arguments):
    return subprocess.run(["uv", *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True).stdout


def environment(folder, *packages, python=sys.executable, pip=False):
    uv("venv", "--quiet", "--python", python, folder / "env", *["--seed"] * pip)
    uv("pip", "install", "--quiet", "--python", folder / "env", *packages)
    return folder / "env/bin/python"


def frozen(python):
    return {row["name"]: row["version"] for row in json.loads(uv("pip", "list", "--format=json", "--python", python))}


def test_a_mismatched_pair_is_named_and_mended_with_pip(tmp_path, new_kernel):
    python = environment(tmp_path, ROOT, "ipykernel", "torch==2.8.0", "torch_xla==2.9.0", pip=True)
    kernel = new_kernel(python)
    assert "undefined symbol" in kernel.attempt("import torch_xla").traceback
    refused = kernel.attempt("%tpu_setup --no-install --cores 2")
    assert "(version-mismatch): This environment has torch 2.8.0, torch_xla 2.9.0" in refused.traceback
    kernel.run("%tpu_setup --cores 2")
    kernel.run(TRAIN)
    assert kernel.value("total") == 2 and (frozen(python)["torch"], frozen(python)["torch-xla"]) == ("2.8.0", "2.8.1")


def test_an_environment_without_torch_gets_there_with_uv(tmp_path, new_kernel):
    kernel = new_kernel(environment(tmp_path, ROOT, "ipykernel"))
    assert "Resolve, with uv" in kernel.run("%tpu_setup --cores 2").text
    kernel.run(TRAIN)
    assert kernel.value("total") == 2
    kernel.run("import torch_xla")
    assert "still has the old" in kernel.run("%tpu_setup --cores 2 --version 2.8").stdout
    assert "Restart kernel" in kernel.buttons


def test_a_wheel_and_a_git_url_each_run_the_quickstart(tmp_path):
    uv("build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT)
    python = environment(tmp_path, f"tpu-magic[xla,demo] @ {next(tmp_path.glob('*.whl')).as_uri()}")
    command = [python, ROOT / "scripts/run_notebook.py", ROOT / "notebooks/quickstart.ipynb"]
    for source in (None, f"git+{ROOT.as_uri()}"):
        if source:
            uv("pip", "install", "--quiet", "--reinstall", "--no-deps", "--python", python, source)
        output = subprocess.check_output(command, cwd=tmp_path, text=True)
        assert float(output.partition("accuracy: ")[2].partition("%")[0]) >= 95


def test_installing_into_colabs_pins_changes_nothing_else(tmp_path):
    pins = ("--requirement", ROOT / "stacks/colab.txt", "pip==24.1.2")
    python = environment(tmp_path, *pins, python=ROOT / ".venv-colab-old/bin/python")
    before = frozen(python)
    subprocess.run([python, "-m", "pip", "install", "--quiet", ROOT], check=True)
    after = frozen(python)
    assert after.pop("tpu-magic") and after == before
