"""Names the sources of wheels beyond the user's own index. Each is a setting, and an empty one is not used."""

import http.client
import os
import urllib.request

from tpu_magic.install.inspection import Installed
from tpu_magic.install.plan import Plan

_DEFAULTS = {
    "TPU_MAGIC_TORCH_INDEX": "https://download.pytorch.org/whl/cpu",
    "TPU_MAGIC_NIGHTLY_TORCH_INDEX": "https://download.pytorch.org/whl/nightly/cpu",
    "TPU_MAGIC_NIGHTLY_XLA_WHEELS": "https://storage.googleapis.com/pytorch-xla-releases/wheels/tpuvm",
    "TPU_MAGIC_NIGHTLY_LIBTPU_LINKS": "https://storage.googleapis.com/libtpu-wheels/index.html",
}
COMPANIONS = ("torchvision", "torchaudio", "torchcodec")
_TIMEOUT = 5


def index_setting(name: str) -> str:
    value = os.environ.get(name, _DEFAULTS[name]).rstrip("/")
    return f"file://{value}" if value.startswith("/") else value


def fetch(url: str, most: int) -> str | None:
    if url.startswith("file:") and url.endswith("/"):
        url += "index.html"
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT) as response:
            return str(response.read(most).decode(errors="replace"))
    except (OSError, ValueError, http.client.HTTPException):
        return None


def cpu_torch_index() -> str:
    return index_setting("TPU_MAGIC_TORCH_INDEX")


def cpu_torch_flags(plan: Plan, installed: Installed) -> list[str]:
    """Returns the flags for torch's CPU build, since the default brings some 3 GB of CUDA that a TPU cannot use."""
    has_cpu_build = installed.packages.get("torch", "").endswith("+cpu")
    wanted = "torch" in plan.install or (has_cpu_build and plan.install.keys() & COMPANIONS)
    index = cpu_torch_index()
    if wanted and index and not plan.installer_flags and fetch(f"{index}/torch/", 1) is not None:
        return ["--extra-index-url", index]
    return []
