"""Maps CUDA's mixed precision to the TPU's. bfloat16 has the range of float32, so no loss needs scaling."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from tpu_magic.patching import OPTIONAL, Feature, wrap
from tpu_magic.worker.core import current, local_cores
from tpu_magic.worker.reporting.adaptations import note

NO_SCALING = "the `GradScaler` scales nothing"


def install() -> None:
    wrap("torch.amp.autocast_mode:autocast.__init__", _autocast, Feature.GPU_CODE)
    wrap("torch.amp.grad_scaler:GradScaler.__init__", _scale_nothing, Feature.GPU_CODE)
    wrap("torch:Tensor.numpy", _numpy, OPTIONAL)


def _autocast(
    initialize: Callable[..., None],
    context: Any,
    device_type: Any,
    dtype: Any = None,
    enabled: Any = True,
    *args: Any,
    **kwargs: Any,
) -> None:
    if not torch.compiler.is_compiling() and local_cores():
        own = current().runtime.device_type
        if device_type == "cuda" or (device_type == own != "cpu" and dtype == torch.float16):
            device_type, enabled, dtype = own, enabled and dtype != torch.float32, torch.bfloat16
            if enabled:
                note("autocast uses bfloat16")
    initialize(context, device_type, dtype, enabled, *args, **kwargs)


def _scale_nothing(initialize: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*GradScaler is enabled, but CUDA is not available")
        initialize(scaler, *args, **kwargs)
    if local_cores():
        note(NO_SCALING)
        scaler._enabled = False


def _numpy(convert: Callable[..., Any], tensor: Any, **kwargs: Any) -> Any:
    """Converts bfloat16 to float32 first. NumPy has the float16 that autocast gives on a GPU, but no bfloat16."""
    return convert(tensor.float() if tensor.dtype == torch.bfloat16 else tensor, **kwargs)
