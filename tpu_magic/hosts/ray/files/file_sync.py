"""Copies files between the notebook's machine and the hosts that do not share them. This runs in the driver.

Files travel through Ray, and not through fsspec. That needs no credentials on the hosts, and serves modules, results
and a Trainer's folders as well as checkpoints.
"""

import contextlib
import os
import pickle
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import ray

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.hosts.ray.files.host_files import HostFiles, Piece, Stamp, files_under, is_inside, stamp_of
from tpu_magic.hosts.ray.remote_call import RemoteCall, remote
from tpu_magic.hosts.ray.reservation import HostGone, HostHandle, answers, ask_all
from tpu_magic.machine.files import make_private_folder, replacing
from tpu_magic.protocol import events as e
from tpu_magic.units import MIB

CHUNK = 32 * MIB
# Of the notebook's free disk space, what one file that is no checkpoint may take.
_SHARE_OF_DISK = 0.5


@dataclass
class SyncJob:
    """Holds one run's folders, and which host each of its files came from."""

    checkpoints: str
    # The folder that keeps the notebook's files which a host's files replace.
    replaced: str
    shared: Sequence[str]
    # By path, the host from which it has come in this run.
    origins: dict[str, int] = field(default_factory=dict)


class FileSync:
    """Sends and fetches changed files. It outlasts a reservation, so that new hosts get what the old ones wrote."""

    def __init__(self) -> None:
        self._turn = threading.RLock()
        # As each was on this machine when it last travelled.
        self._stamps: dict[str, Stamp] = {}
        # What cores have written, other than checkpoints.
        self._written: set[str] = set()
        self._checkpoint_folders: set[str] = set()
        self.chunks_moved = 0

    def send(self, handles: Sequence[HostHandle], paths: Iterable[str], run: SyncJob) -> None:
        """Sends whatever a host lacks of these files, the run's checkpoints, and what any host has written."""
        with self._turn:
            self._checkpoint_folders.add(run.checkpoints)
            wanted = {*paths, *self._written, *_resumable(run.checkpoints)}
            listing = {path: stamp for path in wanted if not is_inside(path, run.shared) and (stamp := stamp_of(path))}
            gone = [path for path in self._stamps.keys() - listing.keys() if not stamp_of(path)]
            self._stamps.update(listing)
            needs: dict[tuple[str, ...], list[HostHandle]] = {}
            for handle, lacking in ask_all(handles, remote(HostFiles.lacking, listing, gone)).items():
                needs.setdefault(tuple(lacking), []).append(handle)
            for needed, takers in needs.items():
                for batch in _batches({path: listing[path] for path in needed}):
                    blob = ray.put(pickle.dumps(batch))
                    answers({handle: handle.send(RemoteCall(HostFiles.put, (), {}), blobs=[blob]) for handle in takers})
                    self.chunks_moved += 1

    def bring(self, handles: Sequence[HostHandle], lead: int, run: SyncJob) -> list[e.Event]:
        """Fetches all that the cores wrote, and returns what to tell the user. Core 0's host wins a conflict."""
        with self._turn:
            changes, remarks = ask_all(handles, remote(HostFiles.changes)), list[e.Event]()
            taken: dict[HostHandle, dict[str, Stamp]] = {handle: {} for handle in changes}
            offers = [
                (path, handle, link, stamp)
                for handle, (files, _) in changes.items()
                for path, (link, stamp) in files.items()
            ]
            # A checkpoint gets its name here only after its shards.
            offers.sort(key=lambda offer: (Path(offer[0]).match("checkpoint-*.pt"), offer[1].index != lead))
            is_whole = len(changes) == len(handles)
            for path, handle, link, stamp in offers:
                try:
                    if handle.index == lead or run.origins.get(path, handle.index) == handle.index:
                        remarks += self._take(handle, link, path, stamp, run)
                    taken[handle][path] = stamp
                except HostGone:
                    is_whole = False
                except OSError as error:
                    is_whole = False
                    remarks.append(self._left_behind(handle, path, error))
            # Older checkpoints go only once the newer ones are here.
            deleted: dict[HostHandle, list[str]] = {
                handle: gone if is_whole else [] for handle, (_, gone) in changes.items()
            }
            for path in {path for gone in deleted.values() for path in gone} & run.origins.keys():
                if stamp_of(path) == self._stamps.get(path):
                    _delete(Path(path))
            answers(
                {handle: handle.send(remote(HostFiles.settle, taken[handle], deleted[handle])) for handle in changes}
            )
            return remarks

    def _take(self, handle: HostHandle, link: str, path: str, stamp: Stamp, run: SyncJob) -> list[e.Event]:
        is_checkpoint, target, remarks = is_inside(path, self._checkpoint_folders), Path(path), list[e.Event]()
        if is_checkpoint:
            make_private_folder(target.parent)
        target.parent.mkdir(parents=True, exist_ok=True)
        if not is_checkpoint and stamp[0] > shutil.disk_usage(target.parent).free * _SHARE_OF_DISK:
            raise OSError(0, "it would take over half of the free disk space")
        with replacing(target, 0o666) as file:
            self.copy(handle, link, stamp[0], file)
            file.flush()
            with contextlib.suppress(OSError):  # some mounts offer neither
                os.utime(file.fileno(), ns=(stamp[1], stamp[1]))
                os.fsync(file.fileno())
            if stamp_of(path) not in (None, self._stamps.get(path)):
                make_private_folder((aside := Path(run.replaced + path)).parent)
                shutil.copyfile(path, aside)
                remarks.append(e.Notice(f"The hosts wrote files that were here. The old ones are in {run.replaced}."))
        self._stamps[path], run.origins[path] = stamp_of(path) or stamp, handle.index
        if not is_checkpoint:
            self._written.add(path)
        return remarks

    def _left_behind(self, handle: HostHandle, path: str, error: OSError) -> e.Event:
        message = f"{path} could not be brought from host {handle.index}: {error.strerror}."
        if is_inside(path, self._checkpoint_folders):
            return e.Warned(finding("checkpoint-failed", f"{message} It would be lost with that host."))
        fix = "free some disk space and run any cell on the pod, or write the file to shared storage."
        return e.Warned(finding("results-left", f"{message} It stays there until the pod is given back.", fix=fix))

    def copy(self, handle: HostHandle, own_path: str, length: int, file: BinaryIO) -> None:
        """Copies a host's file into `file`. The next chunk is on its way while one is written."""
        asked = (
            handle.send(remote(HostFiles.read, own_path, at, min(CHUNK, length - at))) for at in range(0, length, CHUNK)
        )
        answer = next(asked, None)
        while answer:
            following = next(asked, None)
            file.write(handle.result(answer))
            answer, self.chunks_moved = following, self.chunks_moved + 1


def _resumable(folder: str) -> Iterator[str]:
    return (path for path in files_under(folder) if not path.removeprefix(folder).startswith(("/set-aside-", "/lock")))


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
        for folder in path.parents[:2]:  # those of its shards
            if ".shards" in str(folder) or folder.name.startswith("checkpoint-"):
                folder.rmdir()


def _batches(listing: dict[str, Stamp]) -> Iterator[list[Piece]]:
    batch, room = list[Piece](), CHUNK
    for path, stamp in listing.items():
        with contextlib.suppress(FileNotFoundError, PermissionError), open(path, "rb") as file:
            for offset in range(0, stamp[0] or 1, CHUNK):
                data = file.read(min(CHUNK, stamp[0] - offset))
                batch.append((path, offset, data, stamp if offset + CHUNK >= stamp[0] else None))
                if (room := room - len(data)) <= 0:
                    yield batch
                    batch, room = [], CHUNK
    if batch:
        yield batch
