"""Stops a run before the system kills something for lack of RAM."""

from collections import Counter

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.protocol.snapshot import Snapshot, named, ranks
from tpu_magic.units import GIB, MIB, counted, size

_WARN_AT = 0.85
# How long noticing and killing take, during which the run keeps growing.
_REACTION = 0.5


def _reserve(limit: int) -> float:
    return min(max(limit * 0.03, 200 * MIB), 4 * GIB)


def _allowed(snapshot: Snapshot, ram_limit: int | None) -> float:
    """Returns how much RAM the run may use in all."""
    memory = snapshot.memory
    by_machine = snapshot.ram + memory.available - _reserve(memory.limit) if memory else float("inf")
    return min(by_machine, ram_limit or float("inf"))


def seconds_until_full(snapshot: Snapshot) -> float | None:
    """Returns the seconds until the run would be stopped for its RAM, at the present trend."""
    room = _allowed(snapshot, snapshot.ram_limit) - snapshot.ram
    return max(0, room) / snapshot.ram_trend if snapshot.ram_trend and room < float("inf") else None


def check_ram(snapshot: Snapshot, ram_limit: int | None) -> Diagnosis | None:
    """Returns a `host-oom` diagnosis to stop the run, a `ram-pressure` one to warn, or None."""
    memory, used = snapshot.memory, snapshot.ram
    if ram_limit and used > ram_limit:
        code, what = (
            "host-oom",
            f"The run was stopped at {size(used)}, over its --ram-limit of {size(ram_limit)}.",
        )
    elif memory and _is_about_to_run_out(snapshot):
        code = "host-oom"
        what = f"The run was stopped to save the kernel: {size(memory.available)} of {size(memory.limit)} was left."
    elif ram_limit and used > ram_limit * _WARN_AT:
        code, what = "ram-pressure", f"The run uses {size(used)} of its --ram-limit of {size(ram_limit)}."
    elif memory and memory.available < memory.limit * (1 - _WARN_AT):
        code, what = "ram-pressure", f"Only {size(memory.available)} of {size(memory.limit)} of RAM is left."
    else:
        return None
    return explain_ram(code, what, snapshot, ram_limit)


def _is_about_to_run_out(snapshot: Snapshot) -> bool:
    assert snapshot.memory
    reserve = _reserve(snapshot.memory.limit)
    # A burst of allocation usually ends, so its speed may only raise the reserve so far.
    return snapshot.memory.available < reserve + min(snapshot.ram_growth * _REACTION, 2 * reserve)


def explain_ram(code: str, what: str, snapshot: Snapshot, ram_limit: int | None) -> Diagnosis:
    """Says who used the memory, and what would fit."""
    processes = list({core.process: core for core in snapshot.cores}.values())
    by_host = Counter[int | None]()
    for core in processes:
        by_host[core.host] += core.ram
    host = by_host.most_common(1)[0][0]
    processes, cores = ([core for core in group if core.host == host] for group in (processes, snapshot.cores))
    count, workers = len(cores), max(core.workers for core in cores)
    in_workers = sum(core.worker_ram for core in processes)
    in_cores = sum(core.ram for core in processes) - in_workers
    what += f" {counted(count, 'core')}{'' if host is None else f' on host {host}'} used {size(in_cores)}"
    fix = "load large data in an earlier cell, where the cores share one copy, or keep less on each core."
    if workers and in_workers:
        each = in_workers / (count * workers)
        what += f", and {count} × {workers} loader workers {size(in_workers)} ({size(each)} each)"
        room = _allowed(snapshot, ram_limit) * _WARN_AT - (snapshot.ram - in_workers)
        if room > 0:
            fitting = min(workers - 1, int(room / (each * count)))
            fix = f"num_workers={fitting} would fit, at the workers' present size. Or {fix}"
    typical = sorted(core.ram for core in processes)[(len(processes) - 1) // 2]
    heavy = [core for core in cores if core.ram > 2 * typical > 0]
    if heavy:
        what += f"; {named(heavy)} alone {size(max(core.ram for core in heavy))}"
    return finding(code, what + ".", fix=fix, cores=ranks(heavy or cores))
