"""This process's own pages: which have been written to, and what they are mapped from."""

import mmap
import os
from typing import Any

from tpu_magic.machine.files import text_of


def address_of(buffer: Any) -> int:
    import numpy

    return int(numpy.frombuffer(buffer, "u1").ctypes.data)


def copied_pages(address: int, count: int) -> Any:
    """Of so many pages of a private mapping of a file, the numbers of those that were written. Raises OSError."""
    import numpy

    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        entries = os.pread(table.fileno(), 8 * count, 8 * (address // mmap.PAGESIZE))
    if len(entries) != 8 * count:
        raise OSError("the page table is cut short")
    # The top three bits: present, swapped, and still the file's.
    flags = numpy.frombuffer(entries, "u8") >> 61
    return numpy.flatnonzero((flags > 1) & (flags % 2 == 0))


def file_mapped_at(address: int) -> str:
    """The path that the file has now. The system adds " (deleted)" once it has been removed or replaced."""
    for line in text_of("/proc/self/maps").splitlines():
        span, *fields = line.split(maxsplit=5)
        start, end = (int(number, 16) for number in span.split("-"))
        if start <= address < end:
            return fields[4] if len(fields) > 4 else ""
    return ""
