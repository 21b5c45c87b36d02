"""Computes the norms from means and products.

torch_xla lowers them all to XLA's batch norm, which the partitioner cannot split: each chip would gather the whole
batch and normalize it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from tpu_magic.backends.xla.operators.repairs import normalized_by
from tpu_magic.patching import OPTIONAL
from tpu_magic.worker.torch_patching.builtin_functions import wrap_builtin


def install() -> None:
    for name, own, arguments in (
        ("batch_norm", _batch_norm, 9),
        ("instance_norm", _instance_norm, 9),
        ("layer_norm", _layer_norm, 6),
        ("group_norm", _group_norm, 6),
    ):
        wrap_builtin(name, _on_the_device(own, arguments), OPTIONAL)


def _on_the_device(own: Callable[..., Any], arguments: int) -> Callable[..., Any]:
    """Wraps a norm so that `own` computes torch.nn.functional's calls. `own` returns None to leave one to torch."""

    def normalize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_usual = not kwargs and len(args) == arguments and args[0].is_xla and args[0].is_floating_point()
        output = own(*args[:-1]) if is_usual and args[0].numel() else None
        return original(*args, **kwargs) if output is None else output

    return normalize


def _precise(x: Any) -> Any:
    return x.float() if x.element_size() < 4 else x


def _standardized(x: Any, axes: list[int], eps: float) -> tuple[Any, Any, Any]:
    """Returns the standardized tensor, its mean and its biased variance."""
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    variance = (centred * centred).mean(axes, keepdim=True)
    return centred * torch.rsqrt(variance + eps), mean, variance


def _scaled(x: Any, weight: Any, bias: Any) -> Any:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _fit_the_channels(x: Any, *vectors: Any) -> bool:
    return x.dim() > 1 and all(vector is None or vector.shape == x.shape[1:2] for vector in vectors)


def _by_channel(x: Any, *vectors: Any) -> list[Any]:
    return [vector if vector is None else vector.view(-1, *[1] * (x.dim() - 2)) for vector in vectors]


def _batch_norm(
    x: Any, weight: Any, bias: Any, running_mean: Any, running_var: Any, is_training: bool, momentum: float, eps: float
) -> Any:
    if not _fit_the_channels(x, weight, bias, running_mean, running_var) or (running_mean is None and not is_training):
        return None
    if not is_training:
        return normalized_by(x, weight, bias, running_mean, running_var, eps)
    output, mean, variance = _standardized(_precise(x), [0, *range(2, x.dim())], eps)
    if running_mean is not None:
        count = x.numel() // x.shape[1]
        unbiasing = count / max(count - 1, 1)
        # Through `.data`, since autograd may have kept them for an earlier call in eval mode.
        running_mean.data.mul_(1 - momentum).add_(mean.detach().view(-1) * momentum)
        running_var.data.mul_(1 - momentum).add_(variance.detach().view(-1) * (momentum * unbiasing))
    return _scaled(output, *_by_channel(x, weight, bias)).to(x.dtype)


def _instance_norm(x: Any, weight: Any, bias: Any, running_mean: Any, _: Any, __: bool, ___: float, eps: float) -> Any:
    if running_mean is not None or x.dim() < 3 or not _fit_the_channels(x, weight, bias):
        return None
    output = _standardized(_precise(x), [*range(2, x.dim())], eps)[0]
    return _scaled(output, *_by_channel(x, weight, bias)).to(x.dtype)


def _as_on_a_gpu(output: Any, x: Any) -> Any:
    """Gives the output the type that it would have on a GPU, where autocast leaves these norms in float32."""
    return output if torch.is_autocast_enabled("xla") else output.to(x.dtype)


def _layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
    if not isinstance(shape, list | tuple) or x.shape[-len(shape) :] != tuple(shape):
        return None
    if any(vector is not None and vector.shape != tuple(shape) for vector in (weight, bias)):
        return None
    return _as_on_a_gpu(_scaled(_standardized(_precise(x), [*range(-len(shape), 0)], eps)[0], weight, bias), x)


def _group_norm(x: Any, groups: int, weight: Any, bias: Any, eps: float) -> Any:
    if not _fit_the_channels(x, weight, bias) or x.shape[1] % groups:
        return None
    grouped = _precise(x).reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    output = _standardized(grouped, [2], eps)[0].view(x.shape)
    return _as_on_a_gpu(_scaled(output, *_by_channel(x, weight, bias)), x)
