"""Applies a plan with pip or uv. All is resolved and downloaded before anything is changed."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import SetupError
from tpu_magic.install.keep_imported_torch import keep_loaded_releases
from tpu_magic.install.plan import Plan
from tpu_magic.ipc.channels import Tail, memory_file
from tpu_magic.machine.interrupts import interrupts_deferred
from tpu_magic.machine.platform import detect_platform
from tpu_magic.units import size

_UNTOUCHED = "Nothing was changed."
_NO_NETWORK = re.compile(
    r"NewConnectionError|name resolution|Connection refused|is unreachable|timed out|dns error|ProxyError", re.I
)
_GO_ONLINE = {
    "Kaggle": "switch Internet on: in the notebook's editor, choose Settings > Turn on internet, or use the switch "
    "under Session options. Kaggle offers that only once your account has a verified phone number. Then run the "
    "notebook again from the top.",
    "Colab": "check that the runtime is connected to the Internet, then run `%tpu_setup` again.",
    "other": "connect this machine to the Internet, or set `PIP_INDEX_URL` to an index that it can reach. Then run "
    "`%tpu_setup` again.",
}


class EnvironmentUntouched(SetupError):
    """Says that an install failed before it had changed anything."""


class NoNetwork(EnvironmentUntouched):
    """Says that an install failed because the package index could not be reached."""


class Steps(Protocol):
    """Shows how an install is getting on."""

    def step(self, text: str) -> contextlib.AbstractContextManager[None]: ...

    def note_activity(self, text: str) -> None: ...


def apply_plan(plan: Plan, flags: list[str], checklist: Steps, on_changed: Callable[[list[str]], None]) -> None:
    """Downloads and installs. `on_changed` gets the changed packages' names, before an Interrupt gets through."""
    try:
        workspace = tempfile.TemporaryDirectory(prefix="tpu_magic-")
    except OSError as error:
        message = f"There is no room to download: {error}. {_UNTOUCHED}"
        raise EnvironmentUntouched(finding("install-failed", message)) from None
    with workspace as folder:
        installer = _choose_installer()(Path(folder), flags, checklist.note_activity)
        pins = _download_or_its_alternative(installer, plan, checklist)
        # Half an installation is worse than either end of it, so Interrupt waits.
        with interrupts_deferred():
            with checklist.step("Install"):
                keep_loaded_releases([*plan.remove, *pins])
                installer.commit(plan.remove, list(pins.values()))
            on_changed([*plan.remove, *pins])


def _download_or_its_alternative(installer: _Pip, plan: Plan, checklist: Steps) -> dict[str, str]:
    """Downloads the plan's packages. Where a version cannot be had, its alternative takes its place in the plan."""
    while True:
        try:
            return _download(installer, plan, checklist)
        except EnvironmentUntouched as error:
            blamed = [name for name in plan.alternatives if f"{name}=={plan.install[name]}" in error.diagnosis.details]
            if isinstance(error, NoNetwork) or not blamed:
                raise
            plan.install.update({name: plan.alternatives.pop(name) for name in blamed})


def _download(installer: _Pip, plan: Plan, checklist: Steps) -> dict[str, str]:
    """Returns an exact requirement for each package that has to be installed."""
    with checklist.step(f"Resolve, with {installer.name}"):
        pins = installer.resolve([name + ("==" + v if v[:1].isdigit() else v) for name, v in plan.install.items()])
    # The resolver leaves out what is installed already, but a removal may be about to take its files.
    pins = {**{name: f"{name}=={v}" for name, v in plan.install.items() if plan.remove and v[:1].isdigit()}, **pins}
    with checklist.step(f"Download {', '.join(list(pins)[:6])}{', ...' if len(pins) > 6 else ''}"):
        _check_room(installer.download(list(pins.values())))
    return pins


def _check_room(needed: int) -> None:
    target = sysconfig.get_path("purelib")
    free = shutil.disk_usage(target if os.path.exists(target) else sys.prefix).free
    if free < needed * 1.1:
        message = f"The packages need {size(needed * 1.1)}, and {target} has {size(free)} free. {_UNTOUCHED}"
        fix = "free some disk space and run `%tpu_setup` again."
        raise EnvironmentUntouched(finding("install-failed", message, fix=fix))


def _choose_installer() -> type[_Pip]:
    if importlib.util.find_spec("pip"):
        return _Pip
    if shutil.which("uv"):
        return _Uv
    fix = f"run `!{sys.executable} -m ensurepip`, then `%tpu_setup`."
    message = "This interpreter has no pip, and uv is not on the PATH."
    raise EnvironmentUntouched(finding("install-failed", message, fix=fix))


class _Pip:
    """Resolves, downloads and installs, as three separate steps."""

    name = "pip"

    def __init__(self, folder: Path, flags: list[str], on_activity: Callable[[str], None]) -> None:
        self._folder, self._flags, self._on_activity = folder, flags, on_activity

    def _command(self, verb: str) -> list[str]:
        return [sys.executable, "-m", "pip", verb, "--no-input", "--no-color", "--disable-pip-version-check"]

    def resolve(self, requirements: list[str]) -> dict[str, str]:
        """Returns, by name, an exact requirement for each package that has to be installed."""
        report = self._folder / "report.json"
        self._run("install", "--dry-run", "--report", str(report), *self._flags, *requirements)
        pins = {}
        for item in json.loads(report.read_text(encoding="utf-8"))["install"]:
            name, version = item["metadata"]["name"], item["metadata"]["version"]
            pins[name] = f"{name} @ {item['download_info']['url']}" if item["is_direct"] else f"{name}=={version}"
        return pins

    def download(self, pins: list[str]) -> int:
        """Downloads the packages, and returns the size that they will have once installed."""
        if pins:
            self._run("wheel", "--no-deps", "--wheel-dir", str(self._folder), *self._flags, *pins)
        total = 0
        for wheel in self._folder.glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                total += sum(member.file_size for member in archive.infolist())
        return total

    def commit(self, remove: list[str], pins: list[str]) -> None:
        if remove:
            self._run("uninstall", "--yes", *remove, changing=True)
        if wheels := [str(wheel) for wheel in self._folder.glob("*.whl")]:
            self._run("install", "--no-index", "--no-deps", "--force-reinstall", *wheels, changing=True)

    def _run(self, verb: str, *arguments: str, changing: bool = False) -> str:
        output = ""
        with open(memory_file("installer", append=True), "rb") as log:
            tail = Tail(log.fileno())
            process = subprocess.Popen(
                [*self._command(verb), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "TMPDIR": str(self._folder)},  # so that a killed download leaves nothing
                start_new_session=True,  # Interrupt goes to the kernel's whole process group
            )
            try:
                while process.returncode is None:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(0.3)
                    output += tail.text()
                    self._on_activity(output.rstrip().rpartition("\n")[2].strip())
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
        if process.returncode:
            raise _failure(self.name, output, changing)
        return output


class _Uv(_Pip):
    """Takes the same steps with uv, for an environment that has no pip."""

    name = "uv"

    def _command(self, verb: str) -> list[str]:
        # pip looks at all indexes; uv would take everything from the first that has a package.
        strategy = ["--index-strategy", "unsafe-best-match"] if verb == "install" and self._flags else []
        return ["uv", "pip", verb, "--color", "never", "--python", sys.executable, *strategy]

    def resolve(self, requirements: list[str]) -> dict[str, str]:
        output = self._run("install", "--dry-run", *self._flags, *requirements)
        return {name: pin for pin, name in re.findall(r"^ \+ (([\w.-]+)(?:==| @ )\S+)", output, re.M)}

    def download(self, pins: list[str]) -> int:
        # uv has no download command; installing elsewhere fills its cache.
        target = self._folder / "target"
        if pins:
            self._run("install", "--no-deps", "--target", str(target), *self._flags, *pins)
        return sum(path.stat().st_size for path in target.rglob("*") if path.is_file())

    def commit(self, remove: list[str], pins: list[str]) -> None:
        if remove:
            self._run("uninstall", *remove, changing=True)
        if pins:
            # From its cache alone: a network that fails now would leave half an environment.
            settings = ("--offline", "--no-deps", "--reinstall", "--compile-bytecode", *self._flags)
            self._run("install", *settings, *pins, changing=True)


def _failure(tool: str, output: str, changing: bool) -> SetupError:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"(?i)error|×|╰─▶", line)] or lines or ["no output"]
    state = "The environment may be half changed; `%tpu_setup` will mend it." if changing else _UNTOUCHED
    cause, fix, kind = f"{tool} failed", "", EnvironmentUntouched
    if "No space left" in output:
        cause, fix = "The disk is full", "free some disk space, or point TMPDIR at a larger disk."
    elif _NO_NETWORK.search(output):
        cause, kind = "Setup has to download packages, and the package index cannot be reached", NoNetwork
        fix = _GO_ONLINE[detect_platform(os.environ)]
    message = f"{cause}. {state}\n  {errors[0][:300]}"
    diagnosis = finding("install-failed", message, fix=fix, details="\n".join(line[:300] for line in lines[-15:]))
    return SetupError(diagnosis) if changing else kind(diagnosis)
