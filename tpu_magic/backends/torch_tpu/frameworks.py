"""Refuses the frameworks that do not know TorchTPU's ranks. Each core would train a model of its own."""

from collections.abc import Callable
from typing import Any

from tpu_magic.diagnosis.catalogue import backend_mismatch, finding
from tpu_magic.errors import RunError
from tpu_magic.patching import Feature, wrap
from tpu_magic.worker.core import current, local_cores

_LIGHTNING = (
    *(f"{package}.trainer.trainer:Trainer.__init__" for package in ("lightning.pytorch", "pytorch_lightning")),
    *(f"{package}.fabric:Fabric.__init__" for package in ("lightning.fabric", "lightning_fabric")),
)


def install() -> None:
    # An Accelerator that was made in the notebook arrives without a call of its __init__.
    for name in ("__init__", "prepare", "prepare_model", "backward"):
        wrap(f"accelerate.accelerator:Accelerator.{name}", _only_on_one_core, Feature.TRAINING)
    for target in _LIGHTNING:
        wrap(target, _only_in_mode_once, Feature.TRAINING)


def _only_on_one_core(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if local_cores() and (cores := current().world_size) > 1:
        message = (
            f"accelerate, and so Hugging Face's Trainer, would not average the gradients of {cores} cores under "
            "torch_tpu: it takes each for the only one."
        )
        fix = "add `--cores 1`, switch with `%tpu_setup --backend xla`, or write the loop with `tpu.step`."
        raise RunError(finding("backend-mismatch", message, fix=fix))
    return call(*args, **kwargs)


def _only_in_mode_once(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if local_cores() and current().job.mode != "once":
        raise RunError(backend_mismatch("Lightning reaches a TPU only through torch_xla", "torch_tpu"))
    return call(*args, **kwargs)
