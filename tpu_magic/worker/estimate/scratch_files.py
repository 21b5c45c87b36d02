"""Sends what the cell writes to a temporary folder, where the cell still finds it. The user's files stay as they are.

Only the caches of downloads are really written, since a tokenizer or a dataset is needed for the real run as well.
"""

import contextlib
import errno
import functools
import inspect
import os
import pkgutil
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from tpu_magic.patching import OPTIONAL, substitute, wrap
from tpu_magic.units import GIB
from tpu_magic.worker.estimate.guards import REFUSAL, WRITING, refuse_writes
from tpu_magic.worker.temp_folder import use_temp_folder

_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
# These open their file from native code. The value names the argument with the path, and says whether it is written.
_NATIVE = {
    "torch:save": ("f", True),
    "torch.serialization:save": ("f", True),
    "safetensors.torch:save_file": ("filename", True),
    "safetensors.torch:load_file": ("filename", False),
    "pyarrow.parquet:write_table": ("where", True),
    "torch.utils.tensorboard.writer:FileWriter.__init__": ("log_dir", True),
}
_stat, _open, _mkdir = os.stat, os.open, os.mkdir


def _exists(path: str) -> bool:
    return os.access(path, os.F_OK, follow_symlinks=False)


def _is_a_path(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


class _Entries(contextlib.AbstractContextManager[Any]):
    """Stands in for what `os.scandir` returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *_: Any) -> None: ...

    def close(self) -> None: ...


class ScratchFiles:
    """Keeps a copy of each path that is written below `root`, and hides each that is deleted."""

    def __init__(self, root: str, free_folders: list[str]) -> None:
        self._root, self._free = root, tuple(os.path.join(os.path.realpath(own), "") for own in free_folders)
        self._hidden: tuple[str, ...] = ()

    def is_free(self, path: Any) -> bool:
        """Says whether the path may really be written."""
        whole = os.path.abspath(os.fsdecode(path))
        is_a_device = whole.startswith(("/dev/", "/proc/")) and not whole.startswith("/dev/shm/")
        return is_a_device or f"{_unredirected_realpath(whole)}/".startswith(self._free)

    def _copy_of(self, path: Any) -> str:
        return self._root + os.path.abspath(os.fsdecode(path))

    def _is_hidden(self, path: Any) -> bool:
        return bool(self._hidden) and f"{os.path.abspath(os.fsdecode(path))}/".startswith(self._hidden)

    def to_read(self, path: Any) -> Any:
        if not _is_a_path(path) or not os.fspath(path):
            return path
        copy = self._copy_of(path)
        is_only_a_parent = _exists(f"{copy}/") and _exists(os.fsdecode(path))
        return copy if self._is_hidden(path) or (_exists(copy) and not is_only_a_parent) else path

    def to_write(self, path: Any, *, keeps_contents: bool = False) -> Any:
        if not _is_a_path(path) or self.is_free(path):
            return path
        copy, source = self._copy_of(path), self.to_read(path)
        if os.path.isdir(os.path.dirname(os.path.abspath(path))):
            _make_folders(os.path.dirname(copy))
        if keeps_contents and source != copy and os.path.isfile(source):
            if _stat(source).st_size > GIB:
                raise PermissionError(errno.EACCES, f"{REFUSAL}. Open so large a file only for reading", source)
            shutil.copyfile(source, copy)
        return copy

    def open(self, call: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if set(mode).isdisjoint("wax+"):
            return call(self.to_read(file), mode, *args, **kwargs)
        return call(self.to_write(file, keeps_contents="w" not in mode), mode, *args, **kwargs)

    def open_descriptor(self, call: Callable[..., Any], path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            keeps = not flags & os.O_TRUNC
            path = self.to_write(path, keeps_contents=keeps) if flags & WRITING else self.to_read(path)
        return call(path, flags, *args, **kwargs)

    def read(self, call: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        return call(path if kwargs.get("dir_fd") is not None else self.to_read(path), *args, **kwargs)

    def change(self, call: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        is_a_users_folder = _is_a_path(path) and os.path.isdir(path) and not self.is_free(path)
        return None if is_a_users_folder else call(self.to_write(path, keeps_contents=True), *args, **kwargs)

    def make_folder(self, call: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        return call(self.to_write(path), *args, **kwargs)

    def delete(self, call: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is not None or self.is_free(path):
            return call(path, *args, **kwargs)
        is_the_users = _exists(os.fsdecode(path)) and not self._is_hidden(path)
        if _exists(copy := self._copy_of(path)) or not is_the_users:
            call(copy, *args, **kwargs)
        self._hidden += (f"{os.path.abspath(os.fsdecode(path))}/",) * is_the_users

    def rename(self, call: Callable[..., Any], src: Any, dst: Any, **kwargs: Any) -> None:
        if self.is_free(src):
            return call(src, self.to_write(dst), **kwargs)
        if os.path.isdir(src) and self.to_read(src) == src:
            raise PermissionError(errno.EACCES, REFUSAL, src)
        call(self.to_write(src, keeps_contents=True), self.to_write(dst), **kwargs)
        self._hidden += (f"{os.path.abspath(os.fsdecode(src))}/",)

    def scan(self, call: Callable[..., Any], path: Any = ".") -> Any:
        if not _is_a_path(path) or isinstance(path, bytes) or self.to_read(path) != path:
            return call(self.to_read(path))
        if not (self._hidden or _exists(self._copy_of(path))):
            return call(path)
        copies = call(self._copy_of(path)) if _exists(self._copy_of(path)) else []
        entries = {own.name: own for own in copies} | {own.name: own for own in call(path) if not self._is_hidden(own)}
        return _Entries([*entries.values()])

    def names(self, call: Callable[..., Any], path: Any = ".") -> Any:
        return [entry.name for entry in os.scandir(path)] if _is_a_path(path) else call(path)

    def native(self, name: str, writes: bool, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(call).bind(*args, **kwargs)
        bound.arguments[name] = (self.to_write if writes else self.to_read)(bound.arguments[name])
        return call(*bound.args, **bound.kwargs)


def _unredirected_realpath(path: str) -> str:
    """Resolves the links in the part of the path that exists. `os.path.realpath` would see the redirected files."""
    rest = ""
    while not os.access(path, os.F_OK):
        if _exists(path):  # a link to nowhere, through which a file could be made anywhere
            return "/"
        path, last = os.path.split(path)
        rest = f"/{last}{rest}"
    opened = _open(path, os.O_PATH)
    try:
        return os.readlink(f"/proc/self/fd/{opened}").rstrip("/") + rest
    finally:
        os.close(opened)


def _make_folders(path: str) -> None:
    if not _exists(path):
        _make_folders(os.path.dirname(path))
        _mkdir(path)


def redirect_writes() -> None:
    """Redirects this process's writes from now on, and refuses those that cannot be redirected."""
    sys.dont_write_bytecode = True
    root = tempfile.mkdtemp()
    caches = [os.path.expanduser(os.environ.get(name) or "~/.cache") for name in _CACHES]
    # A cache may have been set to a folder that also holds the user's work.
    caches = [own for own in caches if not f"{os.getcwd()}/".startswith(os.path.join(os.path.abspath(own), ""))]
    for cache in caches:
        with contextlib.suppress(OSError):
            os.makedirs(cache, exist_ok=True)
    use_temp_folder(root, is_anywhere=True)
    files = ScratchFiles(os.path.join(root, "files"), free := [root, *caches])
    wrappers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("builtins:open", "io:open"), files.open),
        **dict.fromkeys(("os:stat", "os:lstat"), files.read),
        **dict.fromkeys(("os:chmod", "os:utime", "os:truncate", "sqlite3:connect"), files.change),
        **dict.fromkeys(("os:remove", "os:unlink", "os:rmdir", "shutil:rmtree"), files.delete),
        **dict.fromkeys(("os:rename", "os:replace"), files.rename),
        "os:open": files.open_descriptor,
        "os:mkdir": files.make_folder,
        "os:scandir": files.scan,
        "os:listdir": files.names,
        "cv2:imwrite": files.change,
        **{target: functools.partial(files.native, *argument) for target, argument in _NATIVE.items()},
    }
    for target, wrapper in wrappers.items():
        wrap(target, wrapper, OPTIONAL)
        if target.startswith(("os:", "io:")) and target != "os:open":  # Python 3.10's pathlib holds the functions
            patched = staticmethod(pkgutil.resolve_name(target))
            substitute(f"pathlib:_NormalAccessor.{target[3:]}", lambda _, own=patched: own, OPTIONAL)  # type: ignore[misc]
    refuse_writes(free, files.is_free)
