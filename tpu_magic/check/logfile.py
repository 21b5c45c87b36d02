"""Reads a log of any size, as editors and shells save it."""

import codecs
import itertools
import sys
from collections.abc import Iterator
from typing import BinaryIO

from tpu_magic.diagnosis.catalogue import Diagnosis
from tpu_magic.diagnosis.rules import CHUNK, diagnose_chunks
from tpu_magic.errors import BadUsage


def diagnose_file(name: str) -> Diagnosis | None:
    """Diagnoses the log in this file. The name `-` means standard input."""
    try:
        if name == "-":
            if sys.stdin.isatty():
                print("Paste the log, then press Ctrl-D.", file=sys.stderr)
            return diagnose_chunks(_text(sys.stdin.buffer, "the input"))
        with open(name, "rb") as file:
            return diagnose_chunks(_text(file, name))
    except OSError as error:
        raise BadUsage(f"cannot read {name}: {error.strerror}.") from None


def _text(file: BinaryIO, name: str) -> Iterator[str]:
    start = file.read(CHUNK)
    # PowerShell's `>` writes UTF-16.
    encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    chunks = codecs.iterdecode(itertools.chain([start], iter(lambda: file.read(CHUNK), b"")), encoding, "replace")
    first = next(chunks, "")
    if not first.strip() and len(start) < CHUNK:
        raise BadUsage(f"{name} is empty. Give the log or traceback of the failure.")
    sample = first[:8192]
    if sample.count("\0") + sample.count("\ufffd") > len(sample) / 10:
        raise BadUsage(f"{name} is binary, not text. Give a plain log; unpack it first if it is compressed.")
    return itertools.chain([first], chunks)
