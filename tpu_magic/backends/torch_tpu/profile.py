"""Describes TorchTPU to the kernel."""

import contextlib
import functools
from collections.abc import Mapping
from importlib import metadata

from tpu_magic.backends.environment import is_read_on_import
from tpu_magic.backends.profile import probe_source, refuse_imports
from tpu_magic.backends.torch_tpu import environment, packages
from tpu_magic.backends.torch_tpu.compiles import SHARED_CACHES, shared_caches_size
from tpu_magic.backends.torch_tpu.guard import TorchTpuGuard
from tpu_magic.diagnosis.catalogue import backend_mismatch
from tpu_magic.errors import RunError
from tpu_magic.install.indexes import cpu_torch_flags
from tpu_magic.install.inspection import Installed
from tpu_magic.install.plan import Plan
from tpu_magic.options import SetupOptions
from tpu_magic.protocol.job import Layout, Mode
from tpu_magic.source.usage import LAUNCHES, TPU, Usage
from tpu_magic.units import size


def _cpu_plugin(variables: Mapping[str, str]) -> str:
    """Returns the path of XLA's CPU plug-in, or "". Setup never installs it, since nobody is known to vouch for it."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        if variables.get("TPU_MAGIC_CPU_PLUGIN") != "0":
            return next(
                (str(file.locate()) for file in metadata.files("xla-cpu-pjrt") or () if file.suffix == ".so"), ""
            )
    return ""


class TorchTpuProfile:
    """Implements `Profile` for TorchTPU."""

    name = "torch_tpu"
    runtime = "tpu_magic.backends.torch_tpu.runtime:TorchTpuRuntime"
    libraries: tuple[str, ...] = ("torch", "torch-tpu")
    splits_batches = False
    probe = probe_source("import torch.distributed as dist", "dist.all_reduce(total)")
    check = staticmethod(packages.check_backend)
    installer_flags = staticmethod(cpu_torch_flags)

    @functools.cached_property
    def guard(self) -> TorchTpuGuard:
        return TorchTpuGuard()

    def prepare_kernel(self) -> None:
        self.guard.prevent_the_crash_without_libtpu()

    def check_code(self, usage: Usage, mode: str) -> None:
        refuse_imports(usage, self.name, "torch_xla")
        if mode == "spmd":
            raise RunError(backend_mismatch("`--mode spmd` needs torch_xla", self.name))
        launchers = sorted(name for name in usage.used if LAUNCHES.fullmatch(name) and "torch_xla" not in name)
        if launchers and mode != "once":
            raise RunError(backend_mismatch(f"`{launchers[0]}` reaches a TPU only through torch_xla", self.name))

    def mode(self, usage: Usage, variables: Mapping[str, str]) -> Mode:
        is_per_core = usage.speaks_of_cores() or f"{TPU}.step" in usage.mentioned
        return "cores" if is_per_core else "single"

    def plan(self, options: SetupOptions, installed: Installed, *, tpu: bool, strict: bool = False) -> Plan:
        return packages.make_plan(installed, tpu=tpu, strict=strict)

    def after_install(self, plan: Plan, before: Installed) -> list[str]:
        if "torch_xla" not in plan.remove:
            return []
        replaced = f"Replaced torch_xla {before.packages['torch_xla']} with torch_tpu."
        return [f"{replaced} To get it back: `%tpu_setup --backend xla`."]

    def environment(self, inherited: Mapping[str, str], all_cores: Layout) -> dict[str, str]:
        return environment.worker_environment(inherited, all_cores, _cpu_plugin(inherited))

    def environment_notes(self, inherited: Mapping[str, str], all_cores: Layout) -> list[str]:
        notes = environment.dropped_variables(inherited)
        if not all_cores.virtual:
            return notes if "TORCH_TPU_DEFER_AND_FUSE" in inherited else [*notes, environment.FUSING]
        if _cpu_plugin(inherited):
            return [*notes, "TorchTPU computes on XLA's CPU plug-in, since xla-cpu-pjrt is installed."]
        return [*notes, environment.ON_THE_HOST]

    def health_facts(self) -> dict[str, str]:
        return {"Cache": f"{size(shared_caches_size())} of compiled programs in {SHARED_CACHES}, which takes RAM"}

    def is_read_on_import(self, variable: str) -> bool:
        return variable == environment.DEVICE or is_read_on_import(variable)
