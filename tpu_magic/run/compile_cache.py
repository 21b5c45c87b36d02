"""The folder of compiled programs."""

import os

from tpu_magic.machine.files import remove_least_used
from tpu_magic.machine.platform import home, make_home_folder


def compile_cache(limit: int) -> str:
    """The folder, cut down to `limit` bytes, or "" for no cache."""
    # Off unless asked for: torch_xla 2.8 and 2.9 write entries that neither a TPU nor the CPU can read back.
    # TorchTPU has a cache in RAM without it.
    if os.environ.get("TPU_MAGIC_COMPILE_CACHE", "0") == "0":
        return ""
    folder = home() / "compile-cache"
    try:
        make_home_folder(folder)
        remove_least_used(folder, limit)
    except OSError:
        return ""
    return str(folder) if os.access(folder, os.W_OK) else ""
