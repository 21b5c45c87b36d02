"""Warns of a required patch that did not apply, and refuses the run if it uses the feature that depends on it."""

import sys
import traceback
from collections.abc import Collection
from typing import Any

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.errors import RunError
from tpu_magic.patching import Feature, Patch, patches
from tpu_magic.transfer.models import parameters_of
from tpu_magic.worker.core import Core

# The launcher keeps these imported for later runs, so being imported does not show that this run uses one.
_FRAMEWORKS = {"accelerate", "transformers", "lightning", "lightning_fabric", "pytorch_lightning"}
_NEWEST_TESTED = {
    "accelerate": "accelerate==1.16.0",
    "huggingface_hub": "huggingface_hub==2.8.0",
    "lightning": "lightning==2.6.6",
    "lightning_fabric": "pytorch-lightning==2.6.6",
    "optuna": "optuna==5.1.0",
    "pytorch_lightning": "pytorch-lightning==2.6.6",
    "tqdm": "tqdm==4.70.2",
    "transformers": "transformers==5.27.1",
}


def check_imported_libraries(core: Core) -> None:
    """Checks the patches of the imported libraries, except frameworks. Call it before the user's code starts."""
    check_patches(core, {patch.library for patch in list(patches.values())} - _FRAMEWORKS)


def check_calling_libraries(core: Core, optimizer: Any) -> None:
    """Checks the patches of the libraries on the stack, before an optimizer's first step.

    This finds a framework even if none of our patches of it applied.
    """
    frames = traceback.walk_stack(sys._getframe())
    libraries = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames}
    check_patches(core, {*libraries, core.job.backend}, optimizer)


def check_patches(core: Core, libraries: Collection[str], optimizer: Any = None) -> None:
    """Warns or raises if a required patch is missing in `libraries`, which are those that the run uses."""
    required = (patch for patch in list(patches.values()) if patch.required_for and patch.library in libraries)
    missing = [patch for patch in required if patch.is_missing]
    if needed := [patch for patch in missing if _depends_on(core, patch.required_for, optimizer)]:
        raise RunError(_explain(core, needed, "The run was stopped, since it could have given a wrong result."))
    if missing:
        core.warn(_explain(core, missing, "This run went on without that."))


def _depends_on(core: Core, feature: Feature | None, optimizer: Any) -> bool:
    match feature:
        case Feature.TRAINING:
            return True
        case Feature.GPU_CODE:
            return core.job.mode == "single"
        case Feature.RESUMING:
            return core.cell.checkpoints.are_asked_for
        case Feature.TWO_CORES_A_PROCESS:
            return core.job.layout.threads > 1
        case Feature.SHARDING if optimizer is not None:
            return core.job.mode == "spmd" or any(hasattr(p, "_is_sharded") for p in parameters_of(optimizer))
    return False


def _explain(core: Core, missing: list[Patch], outcome: str) -> Diagnosis:
    sentences = []
    for patch in missing:
        assert patch.required_for
        release = f"{patch.library} {getattr(sys.modules[patch.library], '__version__', '')}".strip()
        name = f"{patch.module}.{patch.attribute}"
        sentences.append(f"{release} has no `{name}`, which tpu_magic needs {patch.required_for.value}.")
    if pins := sorted({_NEWEST_TESTED[patch.library] for patch in missing if patch.library in _NEWEST_TESTED}):
        fix = f"install a release that we have tested, with `%pip install {' '.join(pins)}`, and run the cell again."
    elif core.job.backend == "torch_xla":
        fix = "install a release that we have tested, with `%tpu_setup --version 2.9`."
    else:
        fix = "install a release that we have tested, with `%pip install torch==2.14.1 torch-tpu==0.2.0`."
    if all(patch.required_for is Feature.RESUMING for patch in missing):
        fix += " Until then, it trains only without `--name`, `--retries`, `--resume-from` and `--time-limit`."
    return finding("untested-version", " ".join([*sentences[:6], outcome]), fix=fix)
