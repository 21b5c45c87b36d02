"""Keeps the batch as the first axis wherever torch would merge it with the time axis before it.

The partitioner cannot split such a merged axis by rows, so every chip would do all the work from there on.
`nn.MultiheadAttention` merges them in this order even with `batch_first=True`.
"""

import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from tpu_magic.backends.xla.single.splitting import BatchSplitter
from tpu_magic.patching import OPTIONAL, wrap
from tpu_magic.worker.core import current
from tpu_magic.worker.torch_patching.builtin_functions import wrap_builtin

_SIGNATURE = inspect.signature(functional.multi_head_attention_forward)
_RARE_OPTIONS = ("bias_k", "bias_v", "static_k", "static_v")
_linear = functional.linear


def install() -> None:
    wrap("torch.nn.functional:multi_head_attention_forward", _multi_head_attention, OPTIONAL)
    wrap_builtin("nn.functional.linear", _linear_by_rows, OPTIONAL)


def _linear_by_rows(linear: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if args and type(x := args[0]) is torch.Tensor and x.is_xla and current().state(BatchSplitter).is_time_first(x):
        return linear(x.transpose(0, 1), *args[1:], **kwargs).transpose(0, 1)
    return linear(*args, **kwargs)


def _multi_head_attention(attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    bound = _SIGNATURE.bind(*args, **kwargs)
    bound.apply_defaults()
    call = SimpleNamespace(**bound.arguments)
    return _attend_by_rows(call) if _is_usual(call) else attend(*args, **kwargs)


def _is_usual(call: Any) -> bool:
    """Returns whether we can compute this call. All else goes to torch, which has the messages for wrong shapes."""
    inputs = call.query, call.key, call.value
    if call.add_zero_attn or any(getattr(call, name) is not None for name in _RARE_OPTIONS):
        return False
    if not all(x.is_xla and x.dim() == 3 for x in inputs) or call.key.shape[:2] != call.value.shape[:2]:
        return False
    (targets, rows, width), (sources, key_rows, _) = call.query.shape, call.key.shape
    mask, padding = call.attn_mask, call.key_padding_mask
    return (
        (rows, width) == (key_rows, call.embed_dim_to_check)
        and all(own is None or own.dtype == torch.bool or own.is_floating_point() for own in (mask, padding))
        and (padding is None or padding.shape == (rows, sources))
        and (
            not call.is_causal
            if mask is None
            else mask.shape in ((targets, sources), (rows * call.num_heads, targets, sources))
        )
    )


def _additive_mask(call: Any) -> Any:
    """Returns the mask to add to scores of the shape [rows, heads, targets, sources], or None."""
    mask, padding, parts = call.attn_mask, call.key_padding_mask, []
    if mask is not None:
        parts.append(mask.unflatten(0, (-1, call.num_heads)) if mask.dim() == 3 else mask)
    if padding is not None:
        parts.append(padding[:, None, None])
    total = None
    for part in parts:
        if part.dtype == torch.bool:
            part = torch.zeros_like(part, dtype=call.query.dtype).masked_fill(part, -math.inf)
        total = part if total is None else total + part
    return total


def _attend_by_rows(call: Any) -> tuple[Any, Any]:
    own_weights = call.q_proj_weight, call.k_proj_weight, call.v_proj_weight
    weights = own_weights if call.use_separate_proj_weight else call.in_proj_weight.chunk(3)
    biases = [None] * 3 if call.in_proj_bias is None else call.in_proj_bias.chunk(3)
    query, key, value = (
        _linear(x.transpose(0, 1), weight, bias).unflatten(2, (call.num_heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((call.query, call.key, call.value), weights, biases, strict=True)
    )
    mask, dropout, shares = _additive_mask(call), call.dropout_p if call.training else 0.0, None
    if call.need_weights:
        scores = query / math.sqrt(query.shape[-1]) @ key.transpose(2, 3)
        shares = functional.dropout((scores if mask is None else scores + mask).softmax(-1), dropout, dropout > 0)
        heads, shares = shares @ value, shares.mean(1) if call.average_attn_weights else shares
    elif call.is_causal and call.key_padding_mask is None:  # torch trusts the hint over the mask
        heads = functional.scaled_dot_product_attention(query, key, value, None, dropout, True)
    else:
        heads = functional.scaled_dot_product_attention(query, key, value, mask, dropout)
    output = _linear(heads.transpose(1, 2).flatten(2), call.out_proj_weight, call.out_proj_bias)
    return output.transpose(0, 1), shares
