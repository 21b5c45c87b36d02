"""Makes a sparse tensor, such as a graph's adjacency matrix, dense as it moves to the TPU, which has no sparse ones."""

from collections.abc import Callable
from typing import Any

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.patching import OPTIONAL, wrap
from tpu_magic.units import GIB, size
from tpu_magic.worker.core import current, local_cores
from tpu_magic.worker.reporting.adaptations import note

_LARGEST = 2 * GIB


def install() -> None:
    wrap("torch.sparse:mm", _multiply, OPTIONAL)


def dense(tensor: Any) -> Any:
    if (needed := tensor.numel() * tensor.element_size()) > _LARGEST:
        message = f"A TPU has no sparse tensors, and this one would take {size(needed)} as a dense one."
        fix = "keep its indexes and values as two dense tensors, and multiply with `index_select` and `index_add`."
        raise RunError(finding("gpu-only", message, fix=fix))
    note("sparse tensors are dense")
    return tensor.to_dense()


def _multiply(multiply: Callable[..., Any], left: Any, right: Any, *args: Any, **kwargs: Any) -> Any:
    if local_cores() and not (args or kwargs or left.is_cpu) and current().runtime.is_on_device(left):
        return left @ right
    return multiply(left, right, *args, **kwargs)
