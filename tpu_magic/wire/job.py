"""The description of one attempt, as the kernel hands it to the launcher."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tpu_magic.limits import Limits
from tpu_magic.units import counted
from tpu_magic.wire.frames import Sources

Mode = Literal["cores", "once", "spmd"]


@dataclass(frozen=True)
class Layout:
    """Where the cores are: `processes` processes of `threads` cores each."""

    device: Literal["tpu", "cpu"]
    processes: int
    threads: int = 1
    chip: str = ""

    @property
    def cores(self) -> int:
        return self.processes * self.threads

    @property
    def virtual(self) -> bool:
        return self.device == "cpu"

    def __str__(self) -> str:
        if not self.virtual:
            return f"{counted(self.cores, 'core')} of a TPU {self.chip}"
        shape = f" ({self.processes}x{self.threads})" if self.threads > 1 else ""
        return f"{counted(self.cores, 'virtual core')}{shape} on the CPU"


@dataclass(frozen=True)
class Program:
    """A cell, or a script if it has `argv`."""

    filename: str
    source: str
    argv: list[str] | None = None
    # For compile(): the notebook's `from __future__` imports.
    flags: int = 0


@dataclass(frozen=True)
class ResultRules:
    """What a success puts into the notebook: `names`, or if that is None, the usual ones; and `also`."""

    names: list[str] | None = None
    also: list[str] = field(default_factory=list)
    inputs: frozenset[str] = frozenset()
    # Where all results are kept. Without it, none are looked for.
    folder: str = ""
    # A script's variables matter only if it fails.
    only_in_a_rescue: bool = False
    # Variables of the notebook that are not sent, and that the cell may set and then delete.
    deletable: frozenset[str] = frozenset()

    @property
    def asked_for(self) -> list[str]:
        return [*(self.names or ()), *self.also]


@dataclass(frozen=True)
class CheckpointRules:
    folder: str = ""
    resume_from: str = ""
    # The files that were there before this run, which it never deletes.
    of_others: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Job:
    program: Program
    mode: Mode
    layout: Layout
    environment: dict[str, str]
    directory: str
    path: list[str]
    sources: Sources
    results: ResultRules = ResultRules()
    # Dotted names in libraries that the launcher imports once, for this and all later runs.
    preload: list[str] = field(default_factory=list)
    # The pickled `transfer.ambient.Ambient`, which must not be opened in the launcher.
    ambient: bytes = b""
    attempt: int = 1
    seed: int | None = None
    # For the device and the order of tpu.loader, where there is no `seed`.
    notebook_seed: int | None = None
    checkpoints: CheckpointRules = CheckpointRules()
    limits: Limits = Limits()
    compile_cache: str = ""
    # Variables of the notebook's that `environment` lacks.
    withheld: dict[str, str] = field(default_factory=dict)
    # It reads the same in all processes of a machine.
    clock: Callable[[], float] = time.monotonic
    deadline: float | None = None

    @property
    def device_seed(self) -> int | None:
        return self.notebook_seed if self.seed is None else self.seed
