"""What the kernel needs from a backend. A Profile imports no torch."""

from collections.abc import Mapping
from typing import Protocol

from tpu_magic.install.inspection import Installed
from tpu_magic.install.plan import Plan
from tpu_magic.options import SetupOptions
from tpu_magic.protocol.job import Layout


class Guard(Protocol):
    """Keeps ordinary cells from taking the chips."""

    def arm(self) -> None: ...

    def disarm(self) -> bool:
        """False if it has to stay."""


class Profile(Protocol):
    """A backend's packages, variables and guard."""

    # The class of its `Runtime` as "module:name", for the launcher to import.
    runtime: str
    libraries: tuple[str, ...]
    # A cell that emits `ProbePassed` once it runs, has computed, and has reduced.
    probe: str

    @property
    def guard(self) -> Guard: ...

    def prepare_kernel(self) -> None:
        """As a notebook first uses a magic."""

    def check(self, options: SetupOptions, installed: Installed) -> None:
        """Raises if the options ask for another backend, or this one may not be installed."""

    def plan(self, options: SetupOptions, installed: Installed, *, tpu: bool, strict: bool = False) -> Plan:
        """`strict` is for after a failed probe."""

    def installer_flags(self, plan: Plan, installed: Installed) -> list[str]: ...

    def after_install(self, plan: Plan, before: Installed) -> list[str]:
        """Returns what to tell the user."""

    def environment(self, inherited: Mapping[str, str], all_cores: Layout) -> dict[str, str]:
        """The workers' variables."""

    def environment_notes(self, inherited: Mapping[str, str], all_cores: Layout) -> list[str]: ...

    def is_read_on_import(self, variable: str) -> bool:
        """Whether a change in it takes a new launcher."""
