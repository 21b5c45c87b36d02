"""Keeps a TorchTPU that `import torch` has loaded into the kernel from taking the chips."""

from __future__ import annotations

import ctypes
import sys

_DEVICE_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"


def retire_torch_tpu() -> None:
    """From here on, the kernel's torch sees no TPU. Checked on torch_tpu 0.2.0 with torch 2.14.1."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "tpu"):
        return
    # Seeding, fork_rng and a DataLoader's pin_memory all ask these before they start the runtime.
    torch.tpu.is_available, torch.tpu.device_count = lambda: False, lambda: 0
    # Even for a backward pass on the CPU, autograd has each registered backend count its devices. That starts
    # the runtime from C++, and torch has no call that takes a backend out of the table.
    slot = torch._C._autograd.DeviceType.PrivateUse1.value
    (ctypes.c_void_p * (slot + 1)).in_dll(ctypes.CDLL("libc10.so"), _DEVICE_GUARDS)[slot] = None
