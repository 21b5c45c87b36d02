"""Computes checksums of data that are the same in every process. Past 1 GiB, they read evenly spaced blocks."""

import marshal
import os
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from tpu_magic.transfer.models import ATOMS
from tpu_magic.transfer.to_notebook.update_in_place import is_frame
from tpu_magic.units import GIB, MIB

WHOLE, SAMPLE = GIB, 16 * MIB
_BLOCK, _MOST_ITEMS, _DEEPEST = 256 * 1024, 20_000, 8


def digest(value: Any, most: int = WHOLE) -> int:
    """Returns a checksum of the value, reading about `most` bytes of each array at most."""
    total = 0
    for piece in _pieces(value, most, 0):
        total = zlib.crc32(piece, total)
    return total


def _pieces(value: Any, most: int, depth: int) -> Iterator[Any]:
    if type(value) in ATOMS:
        yield marshal.dumps(value, 2)  # later versions show which strings are shared
    elif isinstance(value, torch.Tensor):
        yield from _of_tensor(value, most)
    elif isinstance(value, numpy.ndarray | numpy.generic):
        yield from _of_array(numpy.asarray(value), most, depth)
    elif depth > _DEEPEST:
        return
    elif is_frame(value):
        columns = [column for _, column in value.items()] if value.ndim > 1 else [value]
        yield from _pieces([column.to_numpy() for column in (value.index, *columns)], most, depth + 1)
    elif isinstance(value, set | frozenset):
        yield marshal.dumps(sorted(map(digest, value)), 2)
    elif isinstance(value, dict | list | tuple | deque):
        yield from _of_items(list(value.items() if isinstance(value, dict) else value), most, depth)
    elif isinstance(value, os.PathLike | range):
        yield from _pieces(str(value), most, depth)
    else:
        yield type(value).__name__.encode()
        if type(value).__module__ == "__main__" and not isinstance(value, torch.nn.Module):
            yield from _pieces(getattr(value, "__dict__", None), most, depth + 2)


def _of_items(items: list[Any], most: int, depth: int) -> Iterator[Any]:
    yield str(len(items)).encode()
    try:
        if len(items) > 16:  # far quicker, where they are plain
            yield marshal.dumps(items, 2)
            return
    except ValueError:
        pass
    for item in items[:: len(items) // _MOST_ITEMS + 1]:
        yield from _pieces(item, most, depth + 1)


def _of_tensor(tensor: Any, most: int) -> Iterator[Any]:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return
    yield f"{tensor.dtype} {tuple(tensor.shape)}".encode()
    if tensor.is_meta or tensor.is_quantized or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return
    if not tensor.is_cpu and tensor.nbytes > most:  # it can only be fetched whole
        return
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    if plain.layout != torch.strided:
        plain = plain.to_sparse_coo().coalesce()
        yield from (*_of_tensor(plain.indices(), most), *_of_tensor(plain.values(), most))
    elif plain.numel():
        # Through DLPack, since numpy() would freeze the size of the user's storage.
        flat = torch.from_dlpack(plain.contiguous().view(-1).view(torch.uint8))
        yield from _blocks(flat.numpy(), most)


def _of_array(array: Any, most: int, depth: int) -> Iterator[Any]:
    yield f"{array.dtype} {array.shape}".encode()
    if array.dtype.hasobject:
        yield from _of_items(array.ravel().tolist(), most, depth + 1)
    else:
        yield from _blocks(array, most)


def _blocks(array: Any, most: int) -> Iterator[Any]:
    if not array.nbytes:
        return
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    length = max(1, _BLOCK // array.itemsize)
    for start in range(0, array.size, length * -(-array.nbytes // most)):
        yield numpy.ascontiguousarray(flat[start : start + length]).view("u1")
