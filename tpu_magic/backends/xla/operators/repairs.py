"""Repairs the operators that fail on XLA, or give other numbers than on a CPU or a GPU.

Each repair gets the original and its arguments, and leaves to it every call that it computes rightly.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch_xla.runtime as xr
from torch.utils._pytree import tree_map_only

from tpu_magic.backends.xla.operators import packed_sequences
from tpu_magic.patching import OPTIONAL, Feature
from tpu_magic.worker.reporting.adaptations import note
from tpu_magic.worker.torch_patching.builtin_functions import wrap_builtin
from tpu_magic.worker.torch_patching.operators import override

Original = Callable[..., Any]
_BY_A_VECTOR_OF_INDEXES = """
    index_select index_add index_add_ index_copy index_copy_ index_fill.int_Scalar index_fill_.int_Scalar
""".split()


def install() -> None:
    repairs: dict[str, Callable[..., Any]] = {
        # These raise.
        "slice.Tensor": _slice_within_bounds,
        "batch_norm": _frozen_batch_norm,
        **packed_sequences.REPAIRS,
        "embedding": _dense_embedding,
        "abs": _complex_abs,
        "histc": _histogram_of_integers,
        "pixel_shuffle": _pixel_shuffle,
        "logdet": _with_a_gradient_on_the_host,
        "linalg_slogdet": _with_a_gradient_on_the_host,
        "clamp_min.Tensor": lambda _, x, low: torch.clamp(x, min=low),
        "clamp_max.Tensor": lambda _, x, high: torch.clamp(x, max=high),
        # These end the process.
        "nll_loss": _loss_of_one_sample,
        "gather": _gather_by_int32,
        "_grouped_mm": _grouped_product,
        **dict.fromkeys(_BY_A_VECTOR_OF_INDEXES, _by_sorted_indexes),
        # These give other numbers, and say nothing.
        "elu_backward": _elu_backward,
        "cumsum": _cumsum_in_int64,
        "count_nonzero.dim_IntList": lambda _, x, dim: (x != 0).sum(dim),
        "count_nonzero": lambda _, x, dim=None: (x != 0).sum(dim),
        "norm.Scalar": _infinity_norm,
        "norm.ScalarOpt_dim": _infinity_norm,
        "linalg_svdvals": _on_the_host,
        "_pdist_forward": _infinity_distances,
        "upsample_nearest2d": _nearest_by_scale,
        "upsample_bilinear2d": _bilinear_by_scale,
        "avg_pool2d": _pool_with_divisor,
        "avg_pool3d": _pool_with_divisor,
    }
    for name, repair in repairs.items():
        override(name, repair)
    # These have no place in the dispatcher: torch_xla has taken it, or they must come before autocast.
    for axes in (2, 3):
        wrap_builtin(f"max_pool{axes}d", functools.partial(_dilated_max_pool, axes), OPTIONAL)
    wrap_builtin("batch_norm", functools.partial(_unbiased, lambda x: x.numel() // x.shape[1]), Feature.TRAINING)
    wrap_builtin("instance_norm", functools.partial(_unbiased, lambda x: x.shape[2:].numel()), Feature.TRAINING)


def _on_the_host(original: Original, x: Any, *args: Any, **kwargs: Any) -> Any:
    on_the_host = tree_map_only(torch.Tensor, lambda part: part.cpu(), (x, *args))
    return tree_map_only(torch.Tensor, lambda part: part.to(x.device), original(*on_the_host, **kwargs))


def _slice_within_bounds(
    original: Original, x: Any, dim: int = 0, start: Any = None, end: Any = None, *step: int
) -> Any:
    """Lets a slice reach past the start, as that of a sliding window does."""
    start, end = (max(at, -x.size(dim)) if type(at) is int and at < 0 else at for at in (start, end))
    return original(x, dim, start, end, *step)


def normalized_by(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, eps: float) -> Any:
    """Computes a batch norm in eval mode from products and sums."""

    def by_channel(vector: Any) -> Any:
        return vector.view(-1, *[1] * (x.dim() - 2))

    precise = torch.promote_types(x.dtype, torch.float32)
    scale = torch.rsqrt(variance.to(precise) + eps)
    output = (x.to(precise) - by_channel(mean)) * by_channel(scale if weight is None else scale * weight)
    return (output if bias is None else output + by_channel(bias)).to(x.dtype)


def _frozen_batch_norm(original: Original, x: Any, *args: Any) -> Any:
    """Gives a batch norm in eval mode a backward pass."""
    weight, bias, mean, variance, is_training, _, eps, _ = args
    given = [tensor for tensor in (weight, bias, mean, variance) if tensor is not None]
    needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *given))
    if is_training or mean is None or not needs_gradients or any(vector.shape != x.shape[1:2] for vector in given):
        return original(x, *args)
    return normalized_by(x, weight, bias, mean, variance, eps)


def _unbiased(count_of: Callable[[Any], int], original: Original, *args: Any, **kwargs: Any) -> Any:
    """Corrects `running_var`, which XLA updates with the biased variance, and PyTorch with the unbiased one."""
    if (
        kwargs
        or len(args) < 6
        or not (args[5] and getattr(args[4], "is_xla", False))
        or (count := count_of(args[0])) < 2
    ):
        return original(*args, **kwargs)
    variance, correction = args[4], count / (count - 1)
    # The update is linear, so scaling the old value down and the new one up corrects just the batch's share.
    scaled = variance / correction
    output = original(*args[:4], scaled, *args[5:])
    variance.data.copy_(scaled * correction)
    return output


def _int32(indexes: Any) -> Any:
    """Narrows indexes under SPMD, whose partitioner aborts at a scatter of int64 ones that are split unequally."""
    return indexes.int() if indexes.dtype == torch.int64 and torch.is_grad_enabled() and xr.is_spmd() else indexes


def _gather_by_int32(original: Original, x: Any, dim: int, indexes: Any, **options: Any) -> Any:
    return original(x, dim, _int32(indexes) if x.requires_grad else indexes, **options)


def _dense_embedding(original: Original, weight: Any, ids: Any, *args: Any) -> Any:
    if any(args[2:]):
        note("sparse tensors are dense")
    return original(weight, _int32(ids) if weight.requires_grad else ids, *args[:2])


def _complex_abs(original: Original, x: Any) -> Any:
    """Gives the magnitude of a spectrum a real type, and so a gradient."""
    return torch.linalg.vector_norm(torch.view_as_real(x.resolve_conj()), dim=-1) if x.is_complex() else original(x)


def _histogram_of_integers(original: Original, x: Any, bins: int = 100, low: Any = 0, high: Any = 0) -> Any:
    """Counts integers, as a mixture of experts does on a GPU. XLA leaves this to the CPU, which takes only floats."""
    if x.is_floating_point():
        return original(x, bins, low, high)
    if low >= high:  # the values themselves give the range
        return original(x.double(), bins, low, high).to(x.dtype)
    x, places = x.reshape(-1, 1), torch.arange(bins, device=x.device)
    is_in_bin = ((x - low) * bins // (high - low)).clamp(max=bins - 1) == places
    return (is_in_bin & (x <= high)).sum(0).to(x.dtype)


def _pixel_shuffle(original: Original, x: Any, factor: int) -> Any:
    if x.dim() < 3 or factor < 1 or x.shape[-3] % factor**2:
        return original(x, factor)
    *rows, channels, height, width = x.shape
    blocks = x.reshape(math.prod(rows), channels // factor**2, factor, factor, height, width)
    return blocks.permute(0, 1, 4, 2, 5, 3).reshape(*rows, channels // factor**2, height * factor, width * factor)


def _with_a_gradient_on_the_host(original: Original, x: Any) -> Any:
    return _on_the_host(original, x) if x.requires_grad and torch.is_grad_enabled() else original(x)


def _loss_of_one_sample(original: Original, scores: Any, label: Any, *args: Any) -> Any:
    if scores.dim() == 1 and label.numel() == 1:
        return original(scores[None], label.reshape(1), *args).reshape(())
    return original(scores, label, *args)


def _by_sorted_indexes(original: Original, x: Any, dim: int, indexes: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes indexes straight from `sort` or `topk`. XLA aborts on one result of an operation that has two."""
    return original(x, dim, indexes + 0, *args, **kwargs)


def _grouped_product(
    original: Original, x: Any, weights: Any, ends: Any = None, bias: Any = None, dtype: Any = None
) -> Any:
    """Multiplies each group of rows by its expert's matrix. To keep the shapes fixed, every expert gets all rows."""
    if ends is None or bias is not None or (x.dim(), weights.dim()) != (2, 3):
        return _on_the_host(original, x, weights, ends, bias, dtype)
    experts = (torch.arange(len(x), device=x.device)[:, None] >= ends).sum(1, keepdim=True)
    products = (x.masked_fill(experts != at, 0) @ weight for at, weight in enumerate(weights))
    return functools.reduce(torch.add, products).to(dtype or x.dtype)


def _elu_backward(_: Original, gradient: Any, alpha: float, scale: float, rate: float, is_result: bool, x: Any) -> Any:
    """Computes the gradient of ELU, SELU and CELU. XLA takes their input for their output."""
    slope = (x + alpha * scale if is_result else torch.exp(x.clamp(max=0) * rate) * (alpha * scale)) * rate
    return torch.where(x > 0, gradient * scale, gradient * slope)


def _cumsum_in_int64(original: Original, x: Any, dim: int, *, dtype: Any = None) -> Any:
    """Counts a mask's entries. XLA keeps the input's type, so that the sums of booleans stay at True."""
    return original(
        x.long() if dtype is None and x.element_size() < 4 and not x.is_floating_point() else x, dim, dtype=dtype
    )


def _infinity_norm(original: Original, x: Any, p: Any = 2, *args: Any) -> Any:
    if p in (math.inf, -math.inf):
        return torch.linalg.vector_norm(x, p, *args)
    return original(x, p, *args)


def _infinity_distances(original: Original, x: Any, p: float = 2) -> Any:
    return _on_the_host(torch.pdist, x, p) if p in (0, math.inf) else original(x, p)


def _is_rounded(x: Any, size: list[int], scales: tuple[Any, ...]) -> bool:
    """Says whether a scale factor gives no whole size. PyTorch then samples by the factor, and XLA by the size."""
    lengths = zip(x.shape[2:], size, scales, strict=False)
    return x.dim() == 4 and any(scale and abs(before * scale - after) > 1e-6 for before, after, scale in lengths)


def _nearest_by_scale(original: Original, x: Any, size: list[int], *scales: Any) -> Any:
    if not _is_rounded(x, size, scales):
        return original(x, size, *scales)
    for axis, scale in zip((2, 3), (*scales, None), strict=False):
        places = torch.arange(x.shape[axis], dtype=torch.float32, device="cpu")[None, None]
        sources = torch.ops.aten.upsample_nearest1d(places, [size[axis - 2]], scale).flatten()
        x = x.index_select(axis, sources.int().to(x.device))
    return x


def _bilinear_by_scale(original: Original, x: Any, size: list[int], aligns_corners: bool, *scales: Any) -> Any:
    if aligns_corners or not _is_rounded(x, size, scales):
        return original(x, size, aligns_corners, *scales)
    for axis, scale in zip((2, 3), (*scales, None), strict=False):
        places = torch.arange(x.shape[axis], dtype=torch.float32, device="cpu")[None, None]
        sources = torch.ops.aten.upsample_linear1d(places, [size[axis - 2]], False, scale).flatten()
        ends = (sources.floor(), sources.ceil().clamp(max=x.shape[axis] - 1))
        before, after = (x.index_select(axis, end.int().to(x.device)) for end in ends)
        x = before + (after - before) * sources.frac().view(-1, *[1] * (3 - axis)).to(x.device, x.dtype)
    return x


def _pool_with_divisor(original: Original, x: Any, *args: Any) -> Any:
    has_divisor = len(args) == 6 and args[5] is not None
    return _on_the_host(original, x, *args) if has_divisor else original(x, *args)


def _dilated_max_pool(axes: int, original: Original, *args: Any, **kwargs: Any) -> Any:
    """Takes the form with indexes, which torch_xla runs on the host. The other ignores the dilation."""
    dilation = args[4] if len(args) > 4 else kwargs.get("dilation", 1)
    if (
        args
        and getattr(args[0], "is_xla", False)
        and max(dilation if isinstance(dilation, tuple | list) else [dilation]) > 1
    ):
        return getattr(torch._C._nn, f"max_pool{axes}d_with_indices")(*args, **kwargs)[0]
    return original(*args, **kwargs)
