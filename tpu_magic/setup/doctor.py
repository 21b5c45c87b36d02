"""A health report that only reads: it imports no torch, starts nothing and ends nothing."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.errors import SetupError
from tpu_magic.host.chips import find_chips
from tpu_magic.host.holders import check_access, explain_holders, find_holders
from tpu_magic.host.memory import MemoryGauge
from tpu_magic.host.platform import detect_platform
from tpu_magic.options import SetupOptions
from tpu_magic.setup.backend import may_replace
from tpu_magic.setup.choose import check_single_host, no_tpu
from tpu_magic.setup.environment import environment_notes
from tpu_magic.setup.inspection import inspect_environment
from tpu_magic.setup.plan import make_plan
from tpu_magic.units import counted, size
from tpu_magic.wire.job import Layout


@dataclass
class Health:
    facts: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    findings: list[Diagnosis] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{name + ':':<10}{value}" for name, value in self.facts.items()]
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join([*lines, "", "\n\n".join(map(str, self.findings)) or "No problems found."])


def examine(root: Path, chips_taken_by: str = "") -> Health:
    installed, chips, memory = inspect_environment(), find_chips(root), MemoryGauge().read()
    health = Health()
    health.facts = {
        "Platform": detect_platform(os.environ),
        "Python": "{}.{}".format(*installed.python),
        "Packages": ", ".join(f"{name} {version}" for name, version in installed.packages.items()) or "no torch",
        "TPU": f"{chips.generation}, {counted(chips.count, 'chip')}, {counted(chips.count * chips.cores_each, 'core')}"
        if chips
        else "none; runs can rehearse on virtual cores",
        "RAM": f"{size(memory.available)} free of {size(memory.limit)}",
    }
    if os.path.isdir("/dev/shm"):
        health.facts["/dev/shm"] = f"{size(shutil.disk_usage('/dev/shm').free)} free"
    found: list[Diagnosis | None] = []
    if chips:
        holders = explain_holders(find_holders(chips), chips_taken_by)
        found += [check_access(chips), holders, check_single_host(chips, os.environ)]
        health.notes += environment_notes(os.environ, Layout("tpu", chips.count))
    elif detect_platform(os.environ) != "other":
        found.append(no_tpu(os.environ))
    try:
        plan = make_plan(installed, tpu=chips is not None, may_replace=may_replace(SetupOptions(), installed))
        found += plan.problems
        health.notes += plan.notes
    except SetupError as error:
        found.append(error.diagnosis)
    if legacy := sorted(name for name in os.environ if name.startswith("XRT_")):
        found.append(finding("legacy-xrt", f"{', '.join(legacy)} is set, for a runtime that torch_xla dropped in 2.1."))
    health.findings = [diagnosis for diagnosis in found if diagnosis]
    return health
