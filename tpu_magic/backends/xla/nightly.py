"""Plans the install of a nightly torch_xla."""

import re

from tpu_magic.backends.xla.packages import finish_plan
from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import SetupError
from tpu_magic.install.indexes import COMPANIONS, fetch, index_setting
from tpu_magic.install.inspection import Installed
from tpu_magic.install.plan import Plan

_NIGHTS_TRIED = 10


def nightly_plan(installed: Installed, *, tpu: bool) -> Plan:
    """Plans the newest night that has both torch and torch_xla, since the two fit only if they are of one night."""
    index, wheels = index_setting("TPU_MAGIC_NIGHTLY_TORCH_INDEX"), index_setting("TPU_MAGIC_NIGHTLY_XLA_WHEELS")
    tag = "cp{}{}".format(*installed.python)
    listing = fetch(f"{index}/torch/", 20 * 2**20)
    nights = sorted(set(re.findall(rf"torch-(\d+\.\d+\.\d+\.dev(\d{{8}}))[^\"<>]*?-{tag}-", listing or "")), key=_date)
    for version, _ in reversed(nights[-_NIGHTS_TRIED:]):
        url = f"{wheels}/torch_xla-{version}-{tag}-{tag}-linux_x86_64.whl"
        if fetch(url, 1) is not None:
            return _plan_for_night(installed, version, url, index, tpu)
    if listing is None:
        reason = f"the index of nightly torch builds ({index}) did not answer"
    elif not nights:
        reason = f"{index} has no nightly torch for this Python"
    else:
        reason = f"{wheels} has no torch_xla for any of the latest nights of torch, the newest being {nights[-1][0]}"
    fix = "run `%tpu_setup` without --version, for the newest release."
    raise SetupError(finding("install-failed", f"No nightly can be installed: {reason}.", fix=fix))


def _date(night: tuple[str, str]) -> str:
    return night[1]


def _plan_for_night(installed: Installed, version: str, url: str, index: str, tpu: bool) -> Plan:
    plan, have = Plan(notes=[f"Chose the nightly {version} of torch and torch_xla."]), installed.packages
    if any(have.get(name, "").partition("+")[0] != version for name in ("torch", "torch_xla")):
        plan.install = {"torch": version, "torch_xla": f"[tpu] @ {url}" if tpu else f"@ {url}"}
        plan.install.update({name: "" for name in COMPANIONS if name in have})
        plan.installer_flags = ["--pre", "--extra-index-url", index]
        if tpu and (links := index_setting("TPU_MAGIC_NIGHTLY_LIBTPU_LINKS")):
            plan.installer_flags += ["--find-links", links]
        plan.problems.append(finding("version-mismatch", f"The nightly {version} is not installed."))
    finish_plan(plan, installed, tpu=tpu, may_replace=True)
    return plan
