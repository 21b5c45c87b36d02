"""torch_xla, as the kernel sees it."""

import functools

from tpu_magic.backends.xla import environment, placeholders, swap
from tpu_magic.backends.xla.guard import XlaGuard
from tpu_magic.backends.xla.indexes import cpu_torch_flags, cpu_torch_index, nightly_plan
from tpu_magic.backends.xla.packages import make_plan
from tpu_magic.install.inspection import Installed
from tpu_magic.install.plan import Plan
from tpu_magic.options import SetupOptions

# Small integers, because a TPU multiplies in bfloat16.
_PROBE = """\
import torch
import torch_xla.core.xla_model as xm
from tpu_magic.protocol.events import ProbePassed
from tpu_magic.worker.seat import current

def passed():
    current().swap("the probe", None)
    if tpu.is_master:
        current().emit(ProbePassed())

passed()
mine = torch.full((4, 4), float(tpu.rank % 8 + 1)).to(tpu.device)
if (product := (mine @ mine).cpu()[0, 0].item()) != 4 * (tpu.rank % 8 + 1) ** 2:
    raise ArithmeticError(f"a small matrix product came out wrong: {product}")
passed()
total = xm.all_reduce("sum", torch.tensor([tpu.rank + 1], dtype=torch.int32).to(tpu.device)).item()
if total != sum(range(1, tpu.world_size + 1)):
    raise ArithmeticError(f"an all-reduce over {tpu.world_size} cores came out wrong: {total}")
passed()
"""


class XlaProfile:
    """Meets `Profile`."""

    runtime = "tpu_magic.backends.xla.runtime:XlaRuntime"
    libraries: tuple[str, ...] = ("torch", "torch_xla")
    probe = _PROBE
    prepare_kernel = staticmethod(placeholders.finder.install)
    check = staticmethod(swap.check_backend)
    environment_notes = staticmethod(environment.environment_notes)
    is_read_on_import = staticmethod(environment.is_read_on_import)
    environment = staticmethod(environment.worker_environment)

    @functools.cached_property
    def guard(self) -> XlaGuard:
        return XlaGuard()

    def plan(self, options: SetupOptions, installed: Installed, *, tpu: bool, strict: bool = False) -> Plan:
        if options.version == "nightly":
            return nightly_plan(installed, tpu=tpu)
        may_replace = swap.may_replace(options, installed)
        return make_plan(installed, tpu=tpu, wanted=options.version, strict=strict, may_replace=may_replace)

    def installer_flags(self, plan: Plan, installed: Installed) -> list[str]:
        return plan.installer_flags + cpu_torch_flags(plan, installed)

    def after_install(self, plan: Plan, before: Installed) -> list[str]:
        if "torch-tpu" not in plan.remove:
            return []
        swap.retire_torch_tpu()
        return [swap.describe_swap(plan, before, cpu_torch_index())]
