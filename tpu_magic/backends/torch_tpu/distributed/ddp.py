"""Shows the collectives of DistributedDataParallel, which it makes from C++."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tpu_magic.backends.torch_tpu.distributed.collectives import watched
from tpu_magic.patching import Feature, wrap
from tpu_magic.worker.checks.training_warnings import StepAdvisor
from tpu_magic.worker.core import current

_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
# For each DDP wrapper that has run, this says whether it has reduced its gradients.
_met: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def install() -> None:
    wrap(f"{_DDP}._pre_forward", _before_forward, Feature.WATCHING)
    wrap("torch.distributed:_broadcast_coalesced", _broadcast, Feature.WATCHING)
    wrap("torch.distributed:_verify_params_across_processes", _verify, Feature.WATCHING)


def _broadcast(broadcast: Callable[..., None], group: Any, tensors: list[Any], *args: Any, **kwargs: Any) -> None:
    with watched(current(), "DDP's broadcast", ("of", len(tensors), "tensors"), group):
        broadcast(group, tensors, *args, **kwargs)


def _verify(verify: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
    with watched(current(), "DistributedDataParallel", (), group):
        verify(group, *args, **kwargs)


@torch.compiler.disable(recursive=False)
def _before_forward(prepare: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    if wrapper not in _met:  # not sooner: DDP takes one hook, and the user's own goes first
        _met[wrapper] = False
        if not wrapper._get_ddp_logging_data().get("comm_hook"):
            wrapper.register_comm_hook(weakref.ref(wrapper), _average)
    # After their first reduction the cores agree, once, on new buckets.
    is_due = _met[wrapper] and not wrapper._has_rebuilt_buckets and not wrapper.find_unused_parameters
    if is_due and torch.is_grad_enabled():
        with watched(current(), "DDP's forward pass", (), wrapper.process_group):
            pass
    return prepare(wrapper, *args, **kwargs)


def _average(reference: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket, as DDP does by itself. DDP checks this function's annotations."""
    _met[reference()] = True
    current().state(StepAdvisor).reductions += 1  # also if the bucket has one number
    return allreduce_hook(reference().process_group, bucket)
