"""Finds the processes that have the chips open, and explains why the cores cannot have them."""

import contextlib
import errno
import os
import shlex
from dataclasses import dataclass
from pathlib import Path

import psutil

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.machine.chips import Chips
from tpu_magic.machine.processes import is_alive, owner_of

_UNSEEN_HOLDER = (
    "wait a moment and run it again. If it stays busy, end the program of another user or container that has the TPU."
)


@dataclass(frozen=True)
class Holder:
    """Describes a process that has a chip's device file open."""

    pid: int
    command: str
    node: str
    # The identity of the kernel whose worker it is; empty for a stranger.
    owner: str = ""

    @property
    def is_stray(self) -> bool:
        return bool(self.owner) and not is_alive(self.owner)


def node_held_by(pid: int, chips: Chips) -> str | None:
    nodes = {os.path.realpath(node) for node in chips.nodes}
    with contextlib.suppress(OSError):  # gone, or another user's
        for entry in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if (target := os.readlink(entry)) in nodes:
                    return target
    return None


def find_holders(chips: Chips) -> list[Holder]:
    holders = []
    for pid in psutil.pids():
        if node := node_held_by(pid, chips):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                holders.append(Holder(pid, shlex.join(process.cmdline())[:200], node, owner_of(process)))
    return holders


def check_access(chips: Chips) -> Diagnosis | None:
    if not chips.nodes:
        message = f"A TPU {chips.generation} is on the PCI bus, but its device files are missing from /dev."
        return finding("device-permission", message)
    if closed := [node for node in chips.nodes if not os.access(node, os.R_OK | os.W_OK)]:
        return finding("device-permission", f"User {os.geteuid()} may not open {closed[0]}.")
    return None


def find_busy_node(chips: Chips) -> Diagnosis | None:
    """Returns a diagnosis if a chip's device file is busy.

    A killed process has no descriptors, yet its chips stay busy for seconds, and libtpu does not try again.
    """
    for node in chips.nodes:
        try:
            if node.parent.name == "vfio":  # opening such a group does nothing to its chip
                os.close(os.open(node, os.O_RDWR))
        except OSError as error:
            if error.errno == errno.EBUSY:
                message = f"{node} is busy, although no process that we can see has it open."
                return finding("device-busy", message, fix=_UNSEEN_HOLDER)
    return None


def may_be_a_teardown(obstacle: Diagnosis) -> bool:
    """Returns whether the chips may be busy only because a killed process is still releasing them."""
    return obstacle.fix == _UNSEEN_HOLDER


def explain_holders(holders: list[Holder], taken_by: str = "") -> Diagnosis | None:
    """Returns a diagnosis, if there are holders. `taken_by` names the cell that took the chips, if we hold them."""
    if own := next((holder for holder in holders if holder.pid == os.getpid()), None):
        since = f" {taken_by}" if taken_by else ""
        return finding("kernel-holds-device", f"This kernel has {own.node} open, so no core can get it.{since}")
    if not holders:
        return None
    first = holders[0]
    message = "; ".join(f"pid {h.pid} (`{h.command}`) has {h.node} open" for h in holders[:4])
    if len(holders) > 4:
        message += f", and {len(holders) - 4} more"
    if first.is_stray:
        return finding("device-busy", f"Left by a dead run: {message}.", fix="run `%tpu_reset`, which ends it.")
    if first.owner:
        kernel = first.owner.partition(".")[0]
        message = f"Another notebook (kernel pid {kernel}) is training: {message}."
        return finding("device-busy", message, fix="wait for that run, or stop it in its own notebook.")
    pids = " ".join(str(holder.pid) for holder in holders)
    fix = f"if you can do without it, end it with `!kill {pids}`, then run `%tpu_reset`."
    return finding("device-busy", f"The TPU is in use: {message}.", fix=fix)
