"""Speaks to Ray for one kernel, as a process of its own, since Ray ends a driver whose head has died."""

import contextlib
import io
import os
import socket
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from tpu_magic.backends.profile import Profile
from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import SetupError
from tpu_magic.hosts.ray.files.file_sync import FileSync
from tpu_magic.hosts.ray.files.host_files import HostFiles
from tpu_magic.hosts.ray.host_agent import HostAgent
from tpu_magic.hosts.ray.pod_job import InputUploads, PodJob
from tpu_magic.hosts.ray.remote_call import Answer, RemoteCall, remote
from tpu_magic.hosts.ray.reservation import HostGone, HostHandle, Reservation, ask_all, connect
from tpu_magic.hosts.ray.slices import PodRequest
from tpu_magic.ipc.channels import Link
from tpu_magic.protocol.job import Job

_BEAT = 0.25


class Driver:
    """Answers the requests that concern the whole pod, and passes any other to the `PodJob` of its map slot."""

    def __init__(self) -> None:
        self._reservation: Reservation | None = None
        self._file_sync, self._input_files, self._pod_jobs = FileSync(), InputUploads(), dict[int, PodJob]()
        self._is_shared: dict[str, bool] = {}
        self._installs: dict[HostHandle, Any] = {}
        self._is_connected = False

    @property
    def _handles(self) -> list[HostHandle]:
        return self._reservation.handles if self._reservation else []

    def reserve(self, pod_request: PodRequest, profile: type[Profile], root: Path) -> None:
        if not self._is_connected:
            connect(pod_request.address)
            self._is_connected = True
        self.release()
        self._reservation, self._is_shared = Reservation(pod_request), {}
        self._pod_jobs = {0: PodJob(self._handles, 0, self._file_sync, self._input_files, self._shared)}
        self.on_all(remote(HostAgent.open, profile, root, [handle.node for handle in self._handles]))

    def release(self) -> None:
        reservation, self._reservation = self._reservation, None
        if reservation:
            reservation.release()

    def is_whole(self) -> bool:
        handles = self._handles
        return bool(handles) and len(ask_all(handles, remote(HostAgent.ping))) == len(handles)

    def on_all(self, call: RemoteCall[Answer]) -> list[Answer]:
        """Calls a method on every host, and returns the answers by host. Raises if one is lost."""
        if not self._handles:
            raise HostGone(finding("host-lost", "The pod has no hosts now."))
        pending = [handle.send(call) for handle in self._handles]
        return [handle.result(answer) for handle, answer in zip(self._handles, pending, strict=True)]

    def begin_install(self, work: dict[int, Sequence[Any]]) -> None:
        self._installs = {
            (m := self._handles[host]): m.send(remote(HostAgent.install, *own)) for host, own in work.items()
        }

    def follow_install(self, is_called_off: bool) -> dict[int, str]:
        """Returns, by host, what the unfinished installs are doing."""
        wait(self._installs.values(), _BEAT)
        busy = [handle for handle, answer in self._installs.items() if not answer.done()]
        return {m.index: doing for m, doing in ask_all(busy, remote(HostAgent.follow_install, is_called_off)).items()}

    def end_install(self) -> list[str]:
        lines = []
        for handle, answer in self._installs.items():
            try:
                lines += handle.result(answer)
            except HostGone:
                raise
            except SetupError as error:
                raise type(error)(error.diagnosis.on_host(handle.index)) from None
        return list(dict.fromkeys(lines))

    def _shared(self, folders: Sequence[str]) -> list[str]:
        """Returns the folders in which every host sees a file that was made here."""
        for folder in set(folders) - self._is_shared.keys():
            existing = next(level for level in (Path(folder), *Path(folder).parents) if level.is_dir())
            try:
                with tempfile.NamedTemporaryFile(prefix=".tpu_magic-", dir=existing) as token:
                    found = ask_all(self._handles, remote(HostFiles.exists, token.name))
                    self._is_shared[folder] = len(found) == len(self._handles) and all(found.values())
            except OSError:
                self._is_shared[folder] = False
        return [folder for folder in folders if self._is_shared[folder]]

    def split(self, job: Job, *fds: int) -> list[tuple[int, int]]:
        """Makes a map slot for each socket. Returns each one's place among its host's, and how many those are."""
        hosts = len(self._handles)
        map_slots = [range(1 + host, 1 + len(fds), hosts) for host in range(hosts)]
        self.on_all(remote(HostAgent.split, job, map_slots))
        for map_slot, fd in enumerate(fds, 1):
            handle = self._handles[(map_slot - 1) % hosts]
            self._pod_jobs[map_slot] = PodJob([handle], map_slot, self._file_sync, self._input_files, self._shared)
            threading.Thread(target=self._serve_map_slot, args=(os.dup(fd), map_slot), daemon=True).start()
        return [(at // hosts, len(map_slots[at % hosts])) for at in range(len(fds))]

    def _serve_map_slot(self, fd: int, map_slot: int) -> None:
        pod_job = self._pod_jobs[map_slot]
        self.serve(fd, map_slot)
        if self._pod_jobs.get(map_slot) is pod_job:
            del self._pod_jobs[map_slot]
        if len(self._pod_jobs) == 1:
            self._input_files.drop()

    def serve(self, fd: int, map_slot: int) -> None:
        """Answers requests until the kernel closes the socket. During a long one it sends signs of life."""
        link = Link(socket.socket(fileno=fd))
        with contextlib.suppress(EOFError, ConnectionError), contextlib.closing(link), ThreadPoolExecutor(1) as thread:
            while True:
                (method, args), fds = link.receive()
                work = thread.submit(self._do, map_slot, method, [*args, *fds])
                while not wait([work], _BEAT).done:
                    link.send(None)
                for received in fds:
                    os.close(received)
                if error := work.exception():
                    link.send((None, error))
                elif isinstance(value := work.result(), io.IOBase):
                    with value:
                        link.send((None, None), [value.fileno()])
                else:
                    link.send((value, None))

    def _do(self, map_slot: int, method: str, args: list[Any]) -> Any:
        return getattr(self if hasattr(self, method) else self._pod_jobs[map_slot], method)(*args)


def main(fd: int, kernel: int) -> None:
    os.set_inheritable(fd, False)
    serving = threading.Thread(target=Driver().serve, args=(fd, 0), daemon=True)
    serving.start()
    # A fork of the kernel may hold the socket open, so its end is not enough of a sign.
    while serving.is_alive() and os.getppid() == kernel:
        time.sleep(0.2)
    os._exit(0)
