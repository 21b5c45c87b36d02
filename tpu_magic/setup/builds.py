"""Which releases go together. torch_xla does not declare torch, so no installer knows this."""

from __future__ import annotations

from dataclasses import dataclass

Minor = tuple[int, int]


@dataclass(frozen=True)
class Build:
    # Of torch, torchaudio and torch_xla.
    minor: Minor
    # The last is the one to install: 2.8.0, for one, was built without optimisation.
    torch_xla: tuple[str, ...]
    torchvision: Minor
    libtpu: str
    newest_python: Minor

    def libtpu_for(self, python: Minor) -> str:
        # torch_xla 2.9's own pin has no wheel for Python 3.13, so its [tpu] extra cannot resolve there.
        return "0.0.21.1" if self.libtpu == "0.0.21" and python >= (3, 13) else self.libtpu


OLDEST_PYTHON = (3, 10)
BUILDS = (
    Build((2, 9), ("2.9.0",), (0, 24), "0.0.21", (3, 13)),
    Build((2, 8), ("2.8.0", "2.8.1"), (0, 23), "0.0.17", (3, 13)),
    Build((2, 7), ("2.7.0",), (0, 22), "0.0.11.1", (3, 11)),
    Build((2, 6), ("2.6.0", "2.6.1"), (0, 21), "0.0.7.1", (3, 11)),
)
