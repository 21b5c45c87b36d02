"""Keeps the record of a run."""

from __future__ import annotations

from typing import Any


class Recorder:
    trouble = ""

    def mark(self, text: str) -> None: ...
    def log(self, rank: int | None, data: bytes) -> None: ...
    def sample(self, *_: Any) -> None: ...
    def finish(self, *_: Any) -> None: ...
