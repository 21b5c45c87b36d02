"""Chooses what is sent to a pod's hosts: the user's modules, the files that the cell names, and the environment."""

import ast
import contextlib
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping

from tpu_magic.hosts.ray.files.host_files import files_under, is_inside, stamp_of
from tpu_magic.protocol.frames import is_library
from tpu_magic.protocol.job import Cell
from tpu_magic.units import GIB, MIB, size

_MOST_FILES, _MOST_NAMED_BYTES, _LARGEST_RESOURCE = 20_000, 4 * GIB, MIB
# A folder with more entries than this and no module holds data.
_MOST_ENTRIES = 200
_SETTINGS = re.compile(
    r"(XLA|PT_XLA|TORCH_TPU|TPU_MAGIC|WANDB|TOKENIZERS)_|(LIBTPU_INIT_ARGS|HF_TOKEN|HF_HUB_OFFLINE)$"
)
# Libraries set these as they are imported, to describe the machine that they are on.
_OF_THE_MACHINE = re.compile(
    r"TPU_(?!MAGIC_)|(PJRT|RAY|LD|KMP|QT)_|(PATH|HOME|PWD|TMPDIR|TORCHINDUCTOR_CACHE_DIR|TORCH_TPU_TOPOLOGY)$"
)


def travelling_variables(now: Mapping[str, str], at_start: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that the notebook has set, and the libraries' settings. The rest belong to its machine."""
    chosen = (name for name in now if _SETTINGS.match(name) or now[name] != at_start.get(name))
    return {name: now[name] for name in chosen if not _OF_THE_MACHINE.match(name)}


def own_entries(path: Iterable[str]) -> list[str]:
    """Returns the folders of an import path that are no library's."""
    folders = (os.path.abspath(entry) for entry in path)
    return [
        entry for entry in dict.fromkeys(folders) if os.path.isdir(entry) and not is_library(os.path.join(entry, ""))
    ]


def package_parents() -> list[str]:
    """Returns the folders that hold the imported packages, since an editable one may not be on the import path."""
    files = (vars(module).get("__file__") for name, module in list(sys.modules.items()) if "." not in name and module)
    packages = (os.path.dirname(file) for file in files if isinstance(file, str) and file.endswith("/__init__.py"))
    return [os.path.dirname(package) for package in packages if os.path.basename(package) != "tpu_magic"]


def modules_under(folder: str, *, is_package: bool = False, bare_levels: int = 0) -> Iterator[str]:
    """Yields a folder's modules, and its packages' small files. It skips data sets and virtual environments."""
    try:
        with os.scandir(folder) as scan:
            entries = list(itertools.islice(scan, _MOST_FILES))
    except OSError:
        return
    names = {entry.name for entry in entries}
    has_modules = any(name.endswith(".py") for name in names)
    is_package, bare_levels = is_package or "__init__.py" in names, 0 if has_modules else bare_levels + 1
    if "pyvenv.cfg" in names or "conda-meta" in names:
        return
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            is_worth_it = has_modules or (bare_levels <= 2 and len(entries) <= _MOST_ENTRIES)
            if is_worth_it and entry.name.isidentifier() and entry.name not in ("__pycache__", "tpu_magic"):
                yield from modules_under(entry.path, is_package=is_package, bare_levels=bare_levels)
        elif entry.name.endswith((".py", ".so")):
            yield entry.path
        elif is_package and not entry.name.startswith(".") and (stamp_of(entry.path) or (0,))[0] <= _LARGEST_RESOURCE:
            yield entry.path


def named_files(cell: Cell, directory: str, shared: Iterable[str]) -> tuple[list[str], list[str]]:
    """Returns the files in the notebook's folder that the code names by a relative path, and notices of large ones."""
    words = {*cell.words, *(cell.program.argv or ())[1:]}
    words |= {word.partition("=")[2] for word in words if word.startswith("-")}
    for _, source in cell.sources.cells.values():
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            constants = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
            words.update(value for value in constants if isinstance(value, str) and len(value) < 256)
    found, notices = list[str](), []
    for word in sorted(words):
        path = os.path.normpath(os.path.join(directory, word))
        if os.path.isabs(word) or path == directory or not is_inside(path, [directory]) or is_inside(path, shared):
            continue
        files = [path] if stamp_of(path) else []
        files += itertools.islice(files_under(path), _MOST_FILES + 1) if os.path.isdir(path) else ()
        if len(files) > _MOST_FILES or sum((stamp_of(file) or (0,))[0] for file in files) > _MOST_NAMED_BYTES:
            notices.append(
                f"`{word}` has over {_MOST_FILES:,} files or {size(_MOST_NAMED_BYTES)}, and was not sent to the hosts. "
                "Keep it in storage that they all have, and give its absolute path."
            )
        else:
            found += files
    return found, notices


def own_modules(entries: Iterable[str], shared: Iterable[str]) -> list[str]:
    folders = (entry for entry in entries if not is_inside(entry, shared))
    return [file for folder in folders for file in itertools.islice(modules_under(folder), _MOST_FILES)]
