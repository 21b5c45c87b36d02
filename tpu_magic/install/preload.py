"""Says which libraries the launcher may import for all later runs.

Imports take most of a cold start. The user's own modules are never among them, so that edits take effect.
"""

import importlib.util
from collections.abc import Iterable

from tpu_magic.protocol.frames import is_library

# Importing these starts no runtime and no thread pool that a fork would break. Anything else, and
# above all the user's own modules, is imported by each core.
_FORK_SAFE = frozenset(
    "accelerate datasets lightning lightning_fabric matplotlib numpy pandas peft PIL pytorch_lightning scipy sklearn "
    "timm torch torch_xla torchmetrics torchvision tqdm transformers trl".split()
)
# These act as they are imported: on the backend, or on the process group.
_NOT_AHEAD = (
    "matplotlib.pyplot",
    "matplotlib.pylab",
    "matplotlib_inline",
    "torch_xla.experimental",
    "tqdm.notebook",
)


def package_origin(name: str) -> str | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec else None


def worth_preloading(names: Iterable[str]) -> list[str]:
    wanted = sorted(name for name in names if name.partition(".")[0] in _FORK_SAFE)
    tops = {name.partition(".")[0] for name in wanted}
    installed = {top for top in tops if is_library(package_origin(top) or "")}
    return [name for name in wanted if name.partition(".")[0] in installed and not name.startswith(_NOT_AHEAD)]
