"""Defines what a run needs from a machine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO, Protocol

from tpu_magic.backends.profile import Profile
from tpu_magic.diagnosis.catalogue import Diagnosis
from tpu_magic.install.inspection import Installed
from tpu_magic.limits import Limits
from tpu_magic.machine.chips import Chips
from tpu_magic.machine.resource_limits import ResourceLimits
from tpu_magic.protocol.job import Cell, Job
from tpu_magic.protocol.report import Report
from tpu_magic.protocol.snapshot import Memory


@dataclass(frozen=True)
class Inspection:
    """Holds a machine's packages, chips, memory and limits."""

    installed: Installed
    chips: Chips | None
    memory: Memory
    # None without a /dev/shm.
    free_shared_memory: int | None
    resource_limits: ResourceLimits = ResourceLimits()


class Host(Protocol):
    """Runs one job at a time on a machine: start it, then submit and poll for each cell, then stop it."""

    def use(self, profile: Profile) -> None:
        """Makes later jobs run on this backend."""

    def inspect(self) -> Inspection:
        """Returns what the machine has. It only reads, and starts no runtime."""

    def find_chips(self) -> Chips | None: ...

    def find_obstacles(self, chips: Chips, taken_by: str) -> list[Diagnosis]:
        """Returns why the cores could not have these chips. `taken_by` names the cell, if the kernel has them."""

    def end_strays(self, limits: Limits) -> None:
        """Ends the workers of dead kernels."""

    def warm_for(self, environment: Mapping[str, str]) -> str | None:
        """Names the launcher, if there is one that a job with this environment would use."""

    def split(self, job: Job, count: int, interrupted: Callable[[], int]) -> list["Host"]:
        """Returns hosts on this machine that each run their own job. Close them before this one starts another."""

    def start(self, job: Job) -> None:
        """Starts the job and returns at once. Whatever goes wrong from here on is in a report."""

    def submit(self, cell: Cell, inputs: BinaryIO) -> None:
        """Sends a cell to the job. `inputs` is the file with the notebook's pickled variables."""

    def poll(self, timeout: float, *, exact_ram: bool = False) -> Report:
        """Waits up to `timeout` and returns a report. It returns early if the job ends, or for an urgent event."""

    def look(self) -> Report:
        """Returns a report between two cells. What the cores have printed meanwhile stays for the next cell."""

    def dismiss(self, timeout: float) -> None:
        """Tells idle cores that no cell follows, and waits for them to exit."""

    def dump_stacks(self, frozen: Sequence[int], starved: Sequence[int]) -> None:
        """Gets the stacks of frozen slots, and of starved ones' loader workers, into the next report."""

    def send_command(self, slots: Sequence[int], counter: int, value: int) -> None:
        """Sets, in these slots, one of the counters that are the kernel's to write."""

    def answer(self, slot: int, line: str) -> None:
        """Gives a line to that core's debugger."""

    def reply(self, request: str, answer: dict[str, str]) -> None:
        """Answers a `SecretWanted`, through memory alone."""

    def end_cores(self) -> None:
        """Kills the cores that the job process has spawned, so that its own code goes on."""

    def stop(self, *, is_clean: bool) -> Report:
        """Leaves no process of the job, and returns the last report. Temporary files stay only if `is_clean`."""

    def fetch_results(self) -> BinaryIO | None:
        """Hands over, once a cell is over, its results for which the disk had no room."""

    def close(self) -> None:
        """Ends the launcher. The next job gets a new one."""
