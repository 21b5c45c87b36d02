"""Writes and maps a file of pickles whose large buffers lie beside their streams.

The inputs lie in one such memory file, which each core maps copy-on-write. A copy for each of 8 cores could exhaust the
host's RAM, and /dev/shm is small. The notebook's own memory is copied into the file for each run and never remapped,
since another thread may write to it or free it at any moment.
"""

import mmap
import os
import pickle
import struct
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tpu_magic.machine.memory import address_of, copied_pages

# Smaller buffers are cheaper to copy than to give pages of their own.
LARGE_BUFFER = 64 * 1024
# Interrupt gets through between two writes.
_PIECE = 64 * 2**20
_TRAILER = struct.Struct("Q")


class TooLarge(Exception):
    """Says that a pickle has outgrown its budget."""

    def __init__(self, needed: int) -> None:
        self.needed = needed


@dataclass
class PickleTarget:
    """Collects a pickler's output. It raises TooLarge before it grows past `budget`, and copies no large buffer."""

    budget: float = float("inf")
    # How many copies of the stream will exist; a large buffer exists once.
    copies: int = 1
    cost: int = 0
    stream: list[bytes] = field(default_factory=list)
    buffers: list[memoryview] = field(default_factory=list)

    def check(self, extra: int) -> None:
        if self.cost + extra > self.budget:
            raise TooLarge(self.cost + extra)

    def write(self, data: Any) -> None:
        self._charge(memoryview(data).nbytes * self.copies)
        self.stream.append(bytes(data))

    def take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Serves as the pickler's buffer_callback. Returning True leaves the buffer in the stream."""
        raw = buffer.raw()
        if raw.nbytes < LARGE_BUFFER:
            return True
        self._charge(raw.nbytes)
        self.buffers.append(raw)
        return False

    def _charge(self, size: int) -> None:
        self.check(size)
        self.cost += size


def write_pickle_file(fd: int, entries: Mapping[str, PickleTarget], note: Any = None) -> None:
    """Writes the pickles and `note` into an empty file, with each stream and buffer at the start of a page."""
    position = 0
    written_at: dict[tuple[int, int], tuple[int, int]] = {}

    def put(*parts: bytes | memoryview) -> tuple[int, int]:
        nonlocal position
        start = position = -(-position // mmap.PAGESIZE) * mmap.PAGESIZE
        for part in parts:
            data = memoryview(part)
            while data:
                written = os.pwrite(fd, data[:_PIECE], position)
                position, data = position + written, data[written:]
        return start, position

    def put_once(buffer: memoryview) -> tuple[int, int]:
        if (key := (address_of(buffer), len(buffer))) not in written_at:
            written_at[key] = put(buffer)
        return written_at[key]

    index = {name: (put(*p.stream), [put_once(buffer) for buffer in p.buffers]) for name, p in entries.items()}
    start, end = put(pickle.dumps((index, note)))
    os.pwrite(fd, _TRAILER.pack(start), end)


class PickleFile:
    """Maps a file of pickles privately: all readers share the pages, and one that writes to a page gets its own."""

    def __init__(self, fd: int) -> None:
        self._index: dict[str, tuple[tuple[int, int], list[tuple[int, int]]]] = {}
        self._view = memoryview(b"")
        self.note: Any = None
        if os.fstat(fd).st_size:
            self._file = open(os.dup(fd), "rb", buffering=0)
            weakref.finalize(self, self._file.close).atexit = False
            self._view = view = memoryview(mmap.mmap(fd, 0, flags=mmap.MAP_PRIVATE))
            (start,) = _TRAILER.unpack(view[-_TRAILER.size :])
            self._index, self.note = pickle.loads(view[start : -_TRAILER.size])

    def names(self) -> list[str]:
        return list(self._index)

    def stream(self, name: str) -> bytes:
        return bytes(self._view[slice(*self._index[name][0])])

    def buffers(self, name: str) -> Iterator[memoryview]:
        return (self._view[start:end] for start, end in self._index[name][1])

    def copies(self, name: str) -> list[bytearray]:
        """Returns copies of the buffers in ordinary memory, which outlives the mapping."""
        return [bytearray(buffer) for buffer in self.buffers(name)]

    def is_written(self, buffer: memoryview) -> bool | None:
        """Says whether this process has changed the buffer, or returns None if it does not lie in this file."""
        view, page_size = self._view, mmap.PAGESIZE
        if not view or not 0 <= (start := address_of(buffer) - address_of(view)) < len(view):
            return None
        first, count = start // page_size, -(-(start % page_size + len(buffer)) // page_size)
        try:  # only a page that has been copied for us can differ, and the system knows which those are
            suspects = copied_pages(address_of(view) + first * page_size, count)
        except OSError:
            suspects = range(count)
        offsets = ((first + int(page)) * page_size for page in suspects)
        return any(os.pread(self._file.fileno(), page_size, at) != bytes(view[at : at + page_size]) for at in offsets)

    def release(self) -> bool:
        """Unmaps the file unless one of its buffers is still in use, and returns whether it has."""
        if not self._view:
            return True
        mapping: Any = self._view.obj
        self._view.release()
        try:
            mapping.close()
        except BufferError:
            self._view = memoryview(mapping)
            return False
        self._file.close()
        self._view, self._index, self.note = memoryview(b""), {}, None
        return True
