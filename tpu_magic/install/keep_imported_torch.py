"""Lets a kernel go on with the torch that it has imported, after setup has installed another for the cores.

A loaded package imports its parts as it needs them, and would otherwise get those of the other release.

A batch run cannot restart its kernel, so the old files stay, as hard links or copies, in a temporary folder.
"""

import atexit
import contextlib
import linecache
import os
import shutil
import sys
import tempfile
from collections.abc import Collection
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import SetupError
from tpu_magic.machine.processes import identity, is_alive

# Once the first of a family is loaded, the others fit only as they were.
_FAMILIES = (
    ("torch", "torchvision", "torchaudio", "torchcodec", "triton", "torch-tpu", "torch-xla"),
    ("jax", "jaxlib"),
)
_PREFIX = "tpu_magic-loaded-"


class _OldReleases:
    """Finds top-level packages among the copies, before the path is searched."""

    def __init__(self) -> None:
        self.families: set[str] = set()
        self.folders: dict[str, Path] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(self.folders[name])]) if name in self.folders else None


_old = _OldReleases()


def keep_loaded_releases(changing: Collection[str]) -> None:
    """Keeps the files of imported packages that are about to change. Raises SetupError if there is no room."""
    names = set(map(canonicalize_name, changing))
    for head, *others in _FAMILIES:
        if head in names and head in sys.modules and head not in _old.families:
            entries = [entry for name in (head, *others) if name in names for entry in _top_level_entries(name)]
            _use_copies(entries, _copy(head, entries))
            _old.families.add(head)


def has_another_torch() -> bool:
    """Returns whether this process goes on with a torch that is no longer the installed one."""
    return "torch" in _old.families


def remove_abandoned_copies() -> None:
    """Removes the copies of kernels that were killed before they could remove their own."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        if not is_alive(folder.name.removeprefix(_PREFIX).partition("-")[0]):
            shutil.rmtree(folder, ignore_errors=True)


def _top_level_entries(package: str) -> set[Path]:
    try:
        distribution = metadata.distribution(package)
    except metadata.PackageNotFoundError:
        return set()
    names = {file.parts[0] for file in distribution.files or []} - {"..", "__pycache__"}
    return {Path(str(distribution.locate_file(name))) for name in names if not name.endswith(".dist-info")}


def _copy(head: str, entries: list[Path]) -> Path:
    try:
        with contextlib.ExitStack() as undo:
            root = tempfile.mkdtemp(prefix=f"{_PREFIX}{identity(os.getpid())}-")
            undo.callback(shutil.rmtree, root, ignore_errors=True)
            folder = Path(root, "site-packages")  # by this name, tracebacks tell a library from the user's code
            folder.mkdir()
            for entry in entries:
                if entry.is_dir():
                    shutil.copytree(entry, folder / entry.name, copy_function=_link_or_copy, dirs_exist_ok=True)
                elif entry.exists():
                    _link_or_copy(entry, folder / entry.name)
            atexit.register(undo.pop_all().close)
            return folder
    except OSError as error:
        message = (
            f"This kernel has imported {head}, and needs a copy of it to go on, which could not be made: "
            f"{str(error)[:200]}. Nothing was changed."
        )
        fix = f"free some space in {tempfile.gettempdir()}, or restart and run `%tpu_setup` before importing {head}."
        raise SetupError(finding("install-failed", message, fix=fix)) from None


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    # Installers unlink a file before they write its successor, so a link keeps the old one.
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _use_copies(entries: list[Path], folder: Path) -> None:
    originals = {entry.name.partition(".")[0]: entry.parent for entry in entries if not entry.name.endswith(".libs")}
    _old.folders.update(dict.fromkeys(originals, folder))
    if _old not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _old)
    for name, module in list(sys.modules.items()):
        if site := originals.get(name.partition(".")[0]):
            # Not getattr: torch.ops and its like make up any attribute.
            own = getattr(module, "__dict__", {})
            if isinstance(own.get("__path__"), list):
                own["__path__"][:] = [part.replace(str(site), str(folder), 1) for part in own["__path__"]]
            if str(own.get("__file__")).endswith(".py"):
                _remember_source(own["__file__"])


def _remember_source(filename: str) -> None:
    """Caches a file's source, from which TorchScript compiles. An entry without a time is never checked again."""
    linecache.cache[filename] = (0, None, linecache.getlines(filename), filename)
