"""Whether torch_xla may take the place of torch_tpu, and what that takes beside the install."""

import ctypes
import sys

from tpu_magic.backends.xla.packages import keeping_torch_tpu
from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import BadUsage, SetupError
from tpu_magic.install.inspection import Installed
from tpu_magic.install.plan import Plan
from tpu_magic.options import SetupOptions
from tpu_magic.patching import wrap

_DEVICE_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"


def check_backend(options: SetupOptions, installed: Installed) -> None:
    """Raises unless the choice comes out as torch_xla, the one backend that there is."""
    if options.backend == "torch_tpu":
        if options.version:
            raise BadUsage("--version chooses a torch_xla, so it cannot go with --backend torch_tpu. Leave one out.")
        message = "This tpu_magic cannot run on TorchTPU (torch_tpu) yet. Nothing was changed."
        fix = "run `%tpu_setup --backend xla`, which installs torch_xla, in place of torch_tpu if that is there."
        raise SetupError(finding("backend-mismatch", message, fix=fix))
    have = installed.packages
    if "torch-tpu" in have and "torch_xla" not in have and not may_replace(options, installed):
        raise keeping_torch_tpu(have["torch-tpu"])


def may_replace(options: SetupOptions, installed: Installed) -> bool:
    """A hosted machine is thrown away after the session. Anywhere else, the environment is somebody's work."""
    return options.backend == "xla" or options.version is not None or installed.platform != "other"


def describe_swap(plan: Plan, before: Installed, cpu_index: str) -> str:
    """One line: what took the place of torch_tpu, and how to get it back."""
    had = before.packages
    changed = [name for name in plan.install if name in had]
    moves = ", ".join(f"{name} {had[name]} → {plan.install[name] or 'nightly'}" for name in changed)
    pins = [f"{name}=={had[name]}" for name in ("torch-tpu", *changed) if name != "torch_xla"]
    if cpu_index and any(pin.endswith("+cpu") for pin in pins):
        pins.append(f"--extra-index-url {cpu_index}")
    replaced = f"Replaced torch_tpu {had['torch-tpu']} with torch_xla" + (f" ({moves})" if moves else "")
    way_back = f"`%pip uninstall -y torch_xla`, `%pip install {' '.join(pins)}`"
    return f"{replaced}. To get it back: {way_back}, and restart the kernel."


def retire_torch_tpu() -> None:
    """Keeps a TorchTPU that `import torch` has loaded into the kernel from taking the chips."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "tpu"):
        return
    # Seeding, fork_rng and a DataLoader's pin_memory all ask these before they start the runtime.
    wrap("torch:tpu.is_available", lambda _: False)
    wrap("torch:tpu.device_count", lambda _: 0)
    # Even for a backward pass on the CPU, autograd has each registered backend count its devices. That starts
    # the runtime from C++, and torch has no call that takes a backend out of the table.
    slot = torch._C._autograd.DeviceType.PrivateUse1.value
    (ctypes.c_void_p * (slot + 1)).in_dll(ctypes.CDLL("libc10.so"), _DEVICE_GUARDS)[slot] = None
