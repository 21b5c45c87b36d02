"""The real pip and uv, in a scratch environment, against a local folder of tiny wheels."""

import os
import re
import socket
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from harness import clean_environment

ROOT = Path(__file__).parents[2]
APPLY = """
import shutil, signal, sys
from tpu_magic.errors import SetupError
from tpu_magic.install import installer as install
from tpu_magic.install.plan import Plan
from tpu_magic.views.checklist import Checklist
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
if sys.argv[1] == "uv":
    install._choose_installer = lambda: install._Uv
{before}
try:
    install.apply_plan({plan}, [], Checklist(), lambda names: print("changed", *sorted(names)))
except (SetupError, KeyboardInterrupt) as error:
    print(type(error).__name__, error)
"""


def wheel(folder, name, version, requires=""):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{name}.py", "")
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in (*archive.namelist(), f"{info}/RECORD")))


@pytest.fixture(params=["pip", "uv"])
def apply(request, tmp_path):
    if request.param == "uv" and not (ROOT / ".venv-tools/bin/uv").exists():
        pytest.skip("make has not installed uv")
    venv.create(tmp_path / "env")
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "ours.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
    for name, version, requires in (
        ("alpha", "1", ""),
        ("alpha", "2", "Requires-Dist: beta\n"),
        ("beta", "1", ""),
        ("rival", "1", ""),
    ):
        wheel(tmp_path, name, version, requires)
    (tmp_path / "index").mkdir()

    def run(plan, before="", index=None):
        index = index or (tmp_path / "index").as_uri()
        environment = {k: v for k, v in clean_environment().items() if not k.startswith(("PIP_", "UV_"))}
        for tool in ("PIP", "UV"):
            environment.update({f"{tool}_FIND_LINKS": str(tmp_path), f"{tool}_INDEX_URL": index})
        environment.update(PIP_CONFIG_FILE=os.devnull, PIP_RETRIES="1", UV_NO_CONFIG="1", UV_HTTP_RETRIES="0")
        environment["FORCE_COLOR"] = "1"  # as in a kernel
        environment["PATH"] += f":{ROOT}/.venv-tools/bin"
        command = [tmp_path / "env/bin/python", "-c", APPLY.format(plan=plan, before=before), request.param]
        output = subprocess.run(command, env=environment, text=True, capture_output=True, check=True).stdout
        return output, sorted(path.stem for path in site.glob("*.dist-info"))

    assert run("Plan({'alpha': '1', 'rival': '1'})")[1] == ["alpha-1", "rival-1"]
    return run


@pytest.mark.heavy
def test_nothing_changes_until_all_is_there(apply):
    plan, untouched = "Plan({'alpha': '2'}, ['rival'])", ["alpha-1", "rival-1"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        index = f"http://127.0.0.1:{closed.getsockname()[1]}"
        output, installed = apply("Plan({'alpha': '2', 'gamma': '1'}, ['rival'])", index=index)
    assert "cannot be reached. Nothing was changed" in output and "Internet" in output and installed == untouched
    output, installed = apply(plan, "shutil.disk_usage = lambda _: shutil._ntuple_diskusage(1, 1, 0)")
    assert "free some disk space" in output and installed == untouched
    interrupt = "Checklist.note_activity = lambda self, _: "
    interrupt += "self._pending.startswith({!r}) and signal.raise_signal(2)"
    output, installed = apply(plan, interrupt.format("Download"))
    assert "KeyboardInterrupt" in output and installed == untouched
    # Once it has begun to change things, it finishes.
    output, installed = apply(plan, interrupt.format("Install"))
    assert "changed alpha beta rival\nKeyboardInterrupt" in output and installed == ["alpha-2", "beta-1"]


@pytest.mark.heavy
def test_a_version_that_cannot_be_had_gives_way_to_its_alternative(apply):
    output, installed = apply("Plan({'alpha': '3', 'gamma': '1'}, alternatives={'alpha': '2'})")
    assert "Nothing was changed" in output and installed == ["alpha-1", "rival-1"]
    assert re.search(r"changed.\n  (ERROR: .*gamma|.*No solution)", output), output
    output, installed = apply("Plan({'alpha': '3'}, alternatives={'alpha': '2'})")
    assert "changed alpha beta" in output and installed == ["alpha-2", "beta-1", "rival-1"]
