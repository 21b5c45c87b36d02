"""Lets XLA's CPU backend call Python from inside a graph. The layouts are those of XLA's xla/ffi/api/c_api.h."""

import ctypes
import functools
import math
import mmap
import struct
from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy
import torch

from tpu_magic.backends.xla.native import native
from tpu_magic.backends.xla.packages import BUILDS

# For `_xla_custom_call`.
API_VERSION = 4
_GETTER, _EXPORTED = "_ZN3xla3ffi12GetXlaFfiApiEv", "PyInit__XLAC"
_SYMBOL_TABLE = 2
_SYMBOL = numpy.dtype({"names": ["name", "value"], "formats": ["<u4", "<u8"], "offsets": [0, 8], "itemsize": 24})
_DTYPES = {
    **{1: torch.bool, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64, 6: torch.uint8},
    **{7: torch.uint16, 8: torch.uint32, 9: torch.uint64, 10: torch.float16, 11: torch.float32, 12: torch.float64},
    **{15: torch.complex64, 16: torch.bfloat16, 18: torch.complex128},
}
# Every function of the interface takes one struct, and returns an error or NULL.
_Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
# This keeps the handlers alive, since XLA has only their addresses.
_handlers: list[Any] = []


@functools.cache
def find_api() -> int | None:
    """Returns the address of the interface's table, or None. Its getter is not exported, so it needs the symbols."""
    # Another release may lay the structs out otherwise, and the core would then crash.
    if not any(metadata.version("torch_xla") in build.torch_xla for build in BUILDS):
        return None
    offsets = _symbol_offsets(native.__file__, (_GETTER, _EXPORTED))
    if len(offsets) < 2:
        return None
    base = _address(getattr(ctypes.CDLL(native.__file__), _EXPORTED)) - offsets[_EXPORTED]
    return ctypes.CFUNCTYPE(ctypes.c_void_p)(base + offsets[_GETTER])()


def _symbol_offsets(library: str, wanted: tuple[str, ...]) -> dict[str, int]:
    offsets = {}
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as elf:
        first, count = struct.unpack_from("<40xQ12xH", elf)
        sections = [struct.unpack_from("<4xI16xQQI", elf, first + 64 * index) for index in range(count)]
        for _, start, size, names_at in (section for section in sections if section[0] == _SYMBOL_TABLE):
            symbols = numpy.frombuffer(elf[start : start + size], _SYMBOL)
            _, start, size, _ = sections[names_at]
            for name in wanted:
                place = elf.find(name.encode() + b"\0", start, start + size) - start
                if found := symbols["value"][symbols["name"] == place].tolist():
                    offsets[name] = found[0]
    return offsets


def register(target: str, function: Callable[[list[Any], list[Any]], None]) -> bool:
    """Has XLA call `function(inputs, outputs)` with CPU tensors, on its own thread. Returns whether that worked."""
    if not (api := find_api()):
        return False

    def handler(address: int) -> None:
        frame = _words(address, 15)
        if extension := frame[1]:  # XLA asks which version we speak: its own
            _words(_words(extension, 4)[3], 4)[1:] = _words(api, 5)[2:]
        else:
            function(_tensors(frame[7], frame[9]), _tensors(frame[12], frame[14]))

    _handlers.append(_Function(handler))
    name, platform = target.encode(), b"Host"
    texts = (_address(name), len(name), _address(platform), len(platform))
    request = struct.pack("10QI4x", 88, 0, *texts, 0, 0, 0, _address(_handlers[-1]), 0)
    return not _Function(_words(api, 10)[9])(request)


def _tensors(count: int, buffers: int) -> list[Any]:
    tensors = []
    for buffer in _words(buffers, count):
        code, data, rank, sizes = _words(buffer, 6)[2:]
        dtype, shape = _DTYPES[code & 0xFFFFFFFF], list(_words(sizes, rank)) if rank else []
        size = math.prod(shape) * dtype.itemsize
        flat = torch.frombuffer((ctypes.c_char * size).from_address(data), dtype=dtype) if size else torch.empty(0)
        tensors.append(flat.view(shape).to(dtype))
    return tensors


def _words(address: int, count: int) -> Any:
    return (ctypes.c_uint64 * count).from_address(address)


def _address(value: Any) -> int:
    return ctypes.cast(value, ctypes.c_void_p).value or 0
