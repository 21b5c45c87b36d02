"""Takes secrets out of data that is about to be stored, and puts them back as it is read.

Each is overwritten with as many asterisks, so that a pickle stays valid. That is done to the bytes as they are written,
so no object that holds the secret can be missed. What is stored beside it is only where the secret was found, by which
another kernel can take its own.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tpu_magic.masking import SHORTEST

# Under any other name, such as `token` or `sort_key`, an ordinary word is taken for data.
_SURELY_SECRET = re.compile(
    r"secret|pass|pwd|credential|(api|access|private)_?key|(hf|hub|auth|access|api)[._]token", re.I
)
_ORDINARY = re.compile(r"[<\[].*[>\]]|[#▁Ġ]*[A-Za-z][a-z]{0,14}([_ ./-][a-z]{1,14}|_?\d{1,2})*")
# NumPy keeps its texts in the second.
_ENCODINGS = ("utf-8", "utf-32-le")


class Gap(NamedTuple):
    """Says where a secret has been taken out, and where it was found."""

    start: int
    length: int
    origin: str
    encoding: str


def _encoded(secret: str, encoding: str) -> bytes:
    return secret.encode(encoding, "surrogateescape" if encoding == "utf-8" else "surrogatepass")


class SecretFilter:
    """Masks the known secrets in bytes. It is built from a dict of each secret and where it was found."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        # A word that is wrongly masked in a log costs little, but in stored data it would be lost.
        self._secrets = {
            secret: origin
            for secret, origin in sorted(secrets.items(), key=lambda item: -len(item[0]))
            if len(secret) >= SHORTEST and (_SURELY_SECRET.search(origin) or not _ORDINARY.fullmatch(secret))
        }
        self._forms = [
            (re.compile(re.escape(_encoded(secret, encoding))), origin, encoding)
            for secret, origin in self._secrets.items()
            for encoding in _ENCODINGS
        ]

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def take_out(self, data: Any, offset: int = 0) -> tuple[Any, dict[Gap, bytes]]:
        """Returns the data itself or a masked copy, and what each gap has held. `offset` is the data's in its file."""
        taken: dict[Gap, bytes] = {}
        for form, origin, encoding in self._forms:
            for start, end in [match.span() for match in form.finditer(data)]:
                data = data if taken else bytearray(data)
                taken[Gap(offset + start, end - start, origin, encoding)] = bytes(data[start:end])
                data[start:end] = ("*" * (end - start)).encode(encoding)[: end - start]
        return data, taken

    def is_in(self, text: str) -> bool:
        return any(secret in text for secret in self._secrets)

    def fillings(self, gaps: Iterable[Gap]) -> dict[Gap, bytes]:
        """Returns for each gap that another kernel left this one's secret of the same origin, if just one fits."""
        found = {}
        for gap in gaps:
            own = (_encoded(secret, gap.encoding) for secret, origin in self._secrets.items() if origin == gap.origin)
            if len(fitting := [data for data in own if len(data) == gap.length]) == 1:
                found[gap] = fitting[0]
        return found


def put_back(target: Any, offset: int, fillings: Mapping[Gap, bytes]) -> None:
    """Writes the secrets back into `target`, which has a file's bytes from `offset` on."""
    view = memoryview(target)
    for gap, secret in fillings.items():
        if offset <= gap.start <= offset + view.nbytes - gap.length:
            view.cast("B")[gap.start - offset : gap.start - offset + gap.length] = secret


def may_hold_text(buffer: Any) -> bool:
    """Says whether a pickle's buffer is worth searching for secrets. Gigabytes of numbers would only take time."""
    view = memoryview(buffer)
    return view.itemsize == 1 or view.format.lstrip("<>=@") not in tuple("hHiIlLqQefdg")
