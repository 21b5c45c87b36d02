"""Reads a split tensor shard by shard. torch_xla would compile a new program to join it, at every read."""

from typing import Any

import torch

from tpu_magic.backends.xla.native import native, unwatched


def is_split(tensor: Any) -> bool:
    return bool(native._get_xla_sharding_spec(tensor).startswith("{devices="))


class Joined(torch.autograd.Function):
    """Joins a computed tensor, all of whose shards are on this host, into one tensor on the CPU."""

    @staticmethod
    def forward(context: Any, tensor: Any) -> Any:
        context.device = tensor.device
        unwatched.sync_multi([tensor], [])  # until its graph has been launched, it has no shards
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        (shards,), (places,) = native._get_local_shards([tensor]), native._get_local_shard_replica_and_indices([tensor])
        for (shard, _), (_, place) in zip(shards, places, strict=True):
            part = whole[tuple(place)]
            part.copy_(shard[tuple(map(slice, part.shape))])  # the last ones of a slice may be padded
        return whole

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient.to(context.device)
