"""Defines what the kernel asks of a host: a `Job` says which cores to start, and a `Cell` what to run on them."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tpu_magic.limits import Limits
from tpu_magic.protocol.frames import Sources
from tpu_magic.units import counted

RETURN_VALUE = "return_value"
_CHECKPOINTING = re.compile(r"checkpoint|\.epochs\(|Trainer")
Mode = Literal["single", "cores", "once", "spmd"]
Shard = Literal["auto", "on", "off"]
# In these, one process on each host drives all of its chips.
ONE_PROGRAM = ("single", "spmd")


@dataclass(frozen=True)
class Layout:
    """Says where the cores are: each of `hosts` has `processes` processes of `threads` cores each.

    A report has a slot for each core, host by host, and then one for each host's job process, with host 0's last.
    """

    device: Literal["tpu", "cpu"]
    processes: int
    threads: int = 1
    chip: str = ""
    hosts: int = 1
    # Whether the host has more chips, which this container was not given.
    is_part_of_a_host: bool = field(default=False, compare=False)

    @property
    def cores(self) -> int:
        return self.host_cores * self.hosts

    @property
    def host_cores(self) -> int:
        return self.processes * self.threads

    @property
    def job_processes(self) -> range:
        """Returns the slots of the job processes, by host."""
        return range(self.cores + self.hosts - 1, self.cores - 1, -1)

    def slot_of(self, host: int, index: int) -> int:
        """Returns the slot in a report for the slot `index` of that host's own counters."""
        return host * self.host_cores + index if 0 <= index < self.host_cores else self.job_processes[host]

    def host_of(self, slot: int) -> int:
        slot %= self.cores + self.hosts
        return slot // self.host_cores if slot < self.cores else self.job_processes.index(slot)

    @property
    def virtual(self) -> bool:
        return self.device == "cpu"

    def __str__(self) -> str:
        is_pod = self.hosts > 1
        if not self.virtual:
            return f"{counted(self.cores, 'core')} of a TPU {self.chip}" + (f" on {self.hosts} hosts" if is_pod else "")
        shape = f" ({self.processes}x{self.threads})" if self.threads > 1 else ""
        return f"{counted(self.cores, 'virtual core')}{shape} on the CPU" + (
            f"s of {self.hosts} hosts" if is_pod else ""
        )


@dataclass(frozen=True)
class Program:
    """Holds the code of a cell, or of a script if it has `argv`."""

    filename: str
    source: str
    argv: list[str] | None = None
    # For compile(): the notebook's `from __future__` imports.
    flags: int = 0
    # Whether it only calls a function, whose value is then RETURN_VALUE.
    is_call: bool = False


@dataclass(frozen=True)
class ResultRules:
    """Says what a success puts into the notebook: `names`, or everything if that is None, and `also`."""

    names: list[str] | None = None
    also: list[str] = field(default_factory=list)
    # By variable: the statement that imports it, if nothing else in the cell assigns it.
    imports: dict[str, str] = field(default_factory=dict)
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
    """Says where a cell's checkpoints go, and where it may resume from."""

    folder: str = ""
    resume_from: str = ""
    # The files that were there before this run. It deletes only those of the same training that it has overtaken.
    of_others: frozenset[str] = frozenset()
    # Whether a flag relies on them, such as --name or --retries.
    are_asked_for: bool = False
    resumes_anyway: bool = False


@dataclass(frozen=True)
class Pod:
    """Holds what a job that spans hosts knows of them."""

    host: int
    # By host.
    addresses: tuple[str, ...]
    # The socket of this host's `ExchangeServer`, and the name that this start of the job has there.
    exchange_socket: str
    job_name: str
    # The same on all hosts, for a library that opens a port.
    port: int
    # As Ray names it, such as "4x4"; empty off a slice.
    topology: str = ""
    # A folder of this host's under which the notebook's files lie, unless they are in a folder that it shares.
    host_files: str = ""


@dataclass(frozen=True)
class Tracing:
    """Says of an estimate's job which run it stands for. The job itself is one process in mode single."""

    mode: Mode
    chips: int
    is_offline: bool = False

    @property
    def is_per_core(self) -> bool:
        return self.mode not in ONE_PROGRAM


@dataclass(frozen=True)
class Job:
    """Says which cores to start, and with which folder, environment and process state."""

    mode: Mode
    layout: Layout
    directory: str
    path: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    # Variables of the notebook's that `environment` lacks.
    withheld: dict[str, str] = field(default_factory=dict)
    # Dotted names in libraries that the launcher imports once, for this and all later runs.
    preload: list[str] = field(default_factory=list)
    # The pickled `ProcessState` of `transfer/to_cores/process_state.py`, which must not be opened in the launcher.
    process_state: bytes = b""
    backend: str = "torch_xla"
    attempt: int = 1
    limits: Limits = Limits()
    compile_cache: str = ""
    # For an item of a map: which of the chips it has, and how many there are.
    map_slot: tuple[int, int] | None = None
    # It reads the same in all processes of a machine.
    clock: Callable[[], float] = time.monotonic
    pod: Pod | None = None
    shard: Shard = "auto"
    tracing: Tracing | None = None

    @property
    def host(self) -> int:
        return self.pod.host if self.pod else 0

    @property
    def runners(self) -> int:
        """Returns how many slots run each cell."""
        return self.layout.cores if self.mode == "cores" else self.layout.hosts


@dataclass(frozen=True)
class ProcessChanges:
    """Holds what has changed in the kernel's process since the last cell on kept cores."""

    directory: str | None = None
    path: list[str] | None = None
    # None removes a variable.
    environment: dict[str, str | None] = field(default_factory=dict)
    # As in `Job`. Its random states count only if the notebook has been seeded anew.
    process_state: bytes = b""
    is_reseeded: bool = False


@dataclass(frozen=True)
class KeptUpdate:
    """Tells kept cores, before a further cell, how their variables compare with the notebook's."""

    # Those that the cell may use. Of them, the notebook has a copy of `alike`, and a failed cell has set `unreturned`.
    reached: frozenset[str] = frozenset()
    alike: frozenset[str] = frozenset()
    unreturned: frozenset[str] = frozenset()
    # The keys of the shared objects that it may use, each with a variable; and those that the cores have changed.
    objects: dict[int, str] = field(default_factory=dict)
    ahead: frozenset[int] = frozenset()
    # The names that the cell may assign; and those of them whose value the notebook has replaced.
    assigned: frozenset[str] = frozenset()
    outdated: frozenset[str] = frozenset()
    # The keys that the cores have for objects which the notebook has not taken, or has dropped.
    unshared: frozenset[int] = frozenset()
    process_changes: ProcessChanges = ProcessChanges()


@dataclass(frozen=True)
class DeviceNames:
    """Holds what the notebook's source says about the variables, attributes and keys with its choice of a device."""

    # Those that are set by asking for CUDA, or are used as a device.
    devices: frozenset[str] = frozenset()
    # Those that hold the answer to that question, and are used as a condition.
    flags: frozenset[str] = frozenset()
    # Those that are set to the CPU in so many words: variables, and then attributes, keys and arguments.
    cpu_variables: frozenset[str] = frozenset()
    cpu_parts: frozenset[str] = frozenset()
    # Whether an earlier cell has asked for CUDA.
    was_chosen_earlier: bool = False


@dataclass(frozen=True)
class Cell:
    """Holds one piece of code for a job's cores, with the rules for its results, checkpoints and seeds."""

    program: Program
    sources: Sources
    results: ResultRules = ResultRules()
    checkpoints: CheckpointRules = CheckpointRules()
    seed: int | None = None
    # For the device and the order of tpu.loader, where there is no `seed`.
    notebook_seed: int | None = None
    seeds_each_core: bool = False
    # The lengths of `--buckets`, of which `auto` has none.
    buckets: tuple[int, ...] | None = None
    # On the job's clock.
    deadline: float | None = None
    # Whether the cores exit after it.
    is_last: bool = True
    run_id: str = ""
    kept_update: KeptUpdate | None = None
    # Whether somebody can answer a debugger's prompt.
    can_ask: bool = False
    # The strings and paths among its inputs. A pod's hosts get the files that they name.
    words: tuple[str, ...] = ()
    is_on_colab: bool = False
    device_names: DeviceNames = DeviceNames()
    # The names, attributes and imports in the user's code that the cell reaches.
    identifiers: frozenset[str] = frozenset()
    # Whether that code takes a core's part out of a tensor, as in `batch[rank::world_size]`.
    slices_by_rank: bool = False
    # The secrets that the notebook knows, each with where it has them. None is written to disk.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def device_seed(self) -> int | None:
        return self.notebook_seed if self.seed is None else self.seed

    @property
    def may_train(self) -> bool:
        return not self.identifiers.isdisjoint({"backward", "step", "train", "fit", "grad"})

    @property
    def mentions_checkpoints(self) -> bool:
        return any(_CHECKPOINTING.search(source) for _, source in self.sources.cells.values())
