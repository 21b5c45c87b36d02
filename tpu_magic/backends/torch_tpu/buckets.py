"""Takes many tensors through a few collectives."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

# Bounds the device memory that a collective takes beside its tensors.
_BUCKET_BYTES = 64 * 2**20


def _buckets(tensors: list[Any]) -> Iterator[list[Any]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket, size = list[Any](), 0
        for tensor in (tensor for tensor in tensors if tensor.dtype == dtype):
            if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket


@torch.no_grad()
def in_buckets(tensors: list[Any], collective: Callable[[Any], object]) -> None:
    """`collective` changes a flat tensor in place."""
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        parts = flat.split([tensor.numel() for tensor in bucket])
        torch._foreach_copy_(bucket, [part.view(tensor.shape) for part, tensor in zip(parts, bucket, strict=True)])
