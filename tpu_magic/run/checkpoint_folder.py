"""Settles, before a run starts, where its checkpoints go and come from, and where compiled programs are cached."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from tpu_magic.checkpoints.files import SET_ASIDE, all_checkpoints, newest_first
from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import BadUsage, RunError
from tpu_magic.machine.files import make_private_folder, remove_least_used
from tpu_magic.machine.platform import home, make_home_folder
from tpu_magic.machine.processes import identity, is_alive
from tpu_magic.options import RunOptions
from tpu_magic.protocol.job import CheckpointRules


def named_folder(name: str) -> Path:
    return home() / "checkpoints" / name


@contextlib.contextmanager
def holding(name: str) -> Iterator[Path]:
    """Yields the folder of a --name, locked against other kernels."""
    folder = named_folder(name)
    try:
        make_home_folder(folder)
        lock = open(folder / "lock", "a+b", buffering=0)
    except OSError as error:
        raise RunError(finding("checkpoint-failed", f"{folder} cannot be written: {error.strerror}.")) from None
    with lock:
        try:
            # lockf, since a fork of the kernel would inherit flock. It ends with the process, however that ends.
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Google Drive and Cloud Storage have no locks, so the file also names its owner.
            lock.seek(0)
            if isinstance(error, BlockingIOError) or is_alive(lock.read(100).decode(errors="replace")):
                raise RunError(finding("name-in-use", f"Another kernel is running with --name {name}.")) from None
        with contextlib.suppress(OSError):
            lock.truncate(0)
            lock.write(str(identity(os.getpid())).encode())
        try:
            yield folder
        finally:
            with contextlib.suppress(OSError):
                lock.truncate(0)


def set_aside(folder: Path, run_id: str) -> Path | None:
    """Moves all checkpoints to where no resume looks, and returns that place."""
    if not all_checkpoints(folder):
        return None
    aside = folder / f"{SET_ASIDE}{run_id}"
    try:
        moving = [path for path in folder.iterdir() if path.name.startswith(("checkpoint-", "best-", "series-"))]
        make_private_folder(aside)
        for path in moving:
            path.rename(aside / path.name)
    except OSError as error:
        message = f"--start-over could not move the checkpoints in {folder}: {error.strerror}."
        raise RunError(finding("checkpoint-failed", message)) from None
    return aside


def resume_source(options: RunOptions) -> str:
    """Returns the path that --resume-from means, or "" without the flag. Raises BadUsage.

    The flag may name a checkpoint, its folder, or a copy of the folders around that.
    """
    if options.start_over and not options.name:
        raise BadUsage("--start-over needs --name. A run without a name starts at 0 anyway.")
    if options.resume_anyway and options.start_over and not options.resume_from:
        raise BadUsage("--start-over begins at 0, and --resume-anyway goes on from a checkpoint. Give one of the two.")
    if options.resume_from is None:
        return ""
    given = Path(options.resume_from).expanduser().resolve()
    if not given.exists():
        raise BadUsage(f"--resume-from {options.resume_from} does not exist. Give a folder of checkpoints.")
    found = [given]
    if given.is_dir() and not all_checkpoints(given):
        patterns = ("*", "checkpoints/*", ".tpu_magic/checkpoints/*")
        found = sorted(path for pattern in patterns for path in given.glob(pattern) if all_checkpoints(path))
        found = [path for path in found if path.name == options.name] or found
    if len(found) != 1:
        choice = f"Choose one of {', '.join(map(str, found[:5]))}." if found else "Give a folder that has some."
        raise BadUsage(f"--resume-from {given} holds no checkpoint of its own. {choice}")
    if options.name and named_folder(options.name).resolve() in (found[0], given.is_file() and given.parent):
        raise BadUsage(f"--name {options.name} writes to {given}, and resumes from there. Leave --resume-from out.")
    return str(found[0])


def passed_over(options: RunOptions, folder: Path, earlier: Path | None) -> str:
    """Returns a notice if the --name has checkpoints that this run will not use. `earlier` is its last folder."""
    if not options.name or options.start_over:
        return ""
    if all_checkpoints(folder):
        notice = f"--name {options.name} has checkpoints of its own. To go on from those, leave --resume-from out."
        return notice if options.resume_from else ""
    above = (parent / ".tpu_magic" / "checkpoints" / options.name for parent in Path.cwd().parents)
    others = [earlier] if "TPU_MAGIC_HOME" in os.environ else [earlier, *above]
    if options.resume_from or not (other := next((path for path in others if path and all_checkpoints(path)), None)):
        return ""
    return (
        f"--name {options.name} starts at 0 in {folder}, since the working directory or TPU_MAGIC_HOME has changed. "
        f"To go on from its earlier checkpoints, add `--resume-from {other}`."
    )


def resume_hint(options: RunOptions, newest: Path | None) -> str:
    """Says how to resume a run that did not succeed. `newest` is the last checkpoint that it wrote or read."""
    if options.name and not newest:
        newest = next(iter(newest_first(named_folder(options.name))), None)
    if not newest:
        return ""
    flags = " without --start-over" if options.start_over else ""
    flags += " without --resume-from" if options.resume_from else ""
    how = f"Running the cell again{flags} resumes from it." if options.name else "With --name, a new run would resume."
    return f"The last checkpoint is {newest}. {how}"


def checkpoint_rules(options: RunOptions, folder: Path, resume_from: str) -> CheckpointRules:
    is_retried = options.retries or options.on_hang == "retry"
    are_asked_for = bool(options.name or resume_from or is_retried or options.time_limit)
    of_others = frozenset(map(str, all_checkpoints(folder)))
    return CheckpointRules(str(folder), resume_from, of_others, are_asked_for, options.resume_anyway)


def compile_cache(limit: int) -> str:
    """Returns the folder for compiled programs, cut down to `limit` bytes, or "" for no cache."""
    # Off unless asked for: torch_xla 2.8 and 2.9 write entries that neither a TPU nor the CPU can read back.
    # TorchTPU has a cache in RAM without it.
    if os.environ.get("TPU_MAGIC_COMPILE_CACHE", "0") == "0":
        return ""
    folder = home() / "compile-cache"
    try:
        make_home_folder(folder)
        remove_least_used(folder, limit)
    except OSError:
        return ""
    return str(folder) if os.access(folder, os.W_OK) else ""
