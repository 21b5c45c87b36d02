"""Writes the logs of a run's record, with a bounded size and without secrets."""

import re
import time
from collections.abc import Callable
from pathlib import Path

from tpu_magic.machine.files import open_private, replacing
from tpu_magic.masking import Masker

# Of each log, this much of the start is kept, and between one and two times as much of the end.
_PART = 256 * 1024
# Of the kernel's time, what the search for secrets may take while the run goes on.
_SHARE_FOR_MASKING = 0.003
_OPEN_KEY = re.compile(rb"-----BEGIN (?!.*-----END).{0,8000}\Z", re.S)


class Logs:
    """Holds output in memory until it is masked, and then writes it.

    A secret that becomes known later is removed then.
    """

    def __init__(self, directory: Path, masker: Masker) -> None:
        self._directory, self._masker = directory, masker
        self._sizes: dict[str, int] = {}
        self._waiting: dict[str, bytes] = {}
        self._values_known, self._due = len(masker), 0.0

    def _room(self, name: str) -> int:
        return max(0, _PART - self._sizes.get(f"{name}.log", 0))

    def add(self, name: str, data: bytes) -> None:
        data, room = self._waiting.get(name, b"") + data, self._room(name)
        if len(data) > room + 2 * _PART:  # between words, since half a secret is no longer recognised
            head, tail = data[: room + _PART // 2], data[-_PART - _PART // 2 :]
            data = head[: _end_of_words(head)] + re.sub(rb"\A\S{0,4096}", b"", tail)
        self._waiting[name] = data
        self.flush(is_final=False)

    def flush(self, *, is_final: bool) -> None:
        began = time.thread_time()
        if is_final or time.monotonic() >= self._due:
            for name, data in self._waiting.items():
                end = len(data) if is_final else _end_of_lines(data)
                self._waiting[name] = data[end:]
                self._write(name, _masked(data[:end], self._masker))
            self._due = time.monotonic() + (time.thread_time() - began) / _SHARE_FOR_MASKING
        if len(self._masker) != self._values_known:
            self._values_known = len(self._masker)
            for name in self._sizes:
                self._rewrite(self._directory / name)

    def _write(self, name: str, data: bytes) -> None:
        room = self._room(name)
        self._append(f"{name}.log", data[:room])
        if len(data) > room and self._sizes.get(f"{name}.end.log", 0) >= _PART:
            (self._directory / f"{name}.end.log").replace(self._directory / f"{name}.late.log")
            self._sizes[f"{name}.late.log"], self._sizes[f"{name}.end.log"] = _PART, 0
        self._append(f"{name}.end.log", data[room:][-_PART:])

    def _append(self, name: str, data: bytes) -> None:
        if data:
            with open_private(self._directory / name, "ab") as file:
                file.write(data)
            self._sizes[name] = self._sizes.get(name, 0) + len(data)

    def _rewrite(self, path: Path) -> None:
        data = path.read_bytes() if path.exists() else b""
        if (masked := _masked(data, self._masker.by_value)) != data:
            with replacing(path) as file:
                file.write(masked)


def _masked(data: bytes, mask: Callable[[str], str]) -> bytes:
    return mask(data.decode(errors="surrogateescape")).encode(errors="surrogateescape") if data else b""


def _end_of_words(data: bytes) -> int:
    return max(len(data) - 4096, *(data.rfind(space) + 1 for space in (b" ", b"\n", b"\r")))


def _end_of_lines(data: bytes) -> int:
    """Returns how much of the data can be written: whole lines only, since the rest of a secret may be yet to come."""
    if key := _OPEN_KEY.search(data, max(0, len(data) - 8100)):
        return key.start()
    return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
