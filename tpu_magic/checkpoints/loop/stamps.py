"""Sums up one value of a training loop: as a stamp that changes with it, or as a short text to compare and show."""

import os
import random
import re
import sys
import time
from types import ModuleType
from typing import Any

import numpy
import torch

from tpu_magic.checkpoints.loop.digests import SAMPLE, WHOLE, digest
from tpu_magic.transfer.models import ATOMS, is_model, is_optimizer
from tpu_magic.transfer.pickle_file import PickleTarget
from tpu_magic.transfer.pickling import Pickler

# Their objects show, log or prepare things, and what use changes in them does not matter.
_CHANGED_BY_USE = tuple(
    "builtins torch tpu_magic transformers tokenizers accelerate lightning pytorch_lightning datasets evaluate optuna "
    "wandb tensorboard tqdm rich fastprogress logging matplotlib PIL IPython ipywidgets datetime".split()
)
_DEVICE = re.compile(r"(cuda|cpu|xla|tpu)(:\d+)?")


def is_large(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and value.nbytes > SAMPLE


def generator_state(generator: Any) -> Any:
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def weights_digest(model: Any) -> int:
    """Returns a checksum of a few small tensors from all over the model.

    Reading a whole teacher model at each checkpoint would take too long.
    """
    tensors = [tensor for tensor in model.state_dict().values() if isinstance(tensor, torch.Tensor)]
    small = [tensor for tensor in tensors if not is_large(tensor)]
    return digest([*small[:: len(small) // 8 + 1], *small[-1:]])


def state_stamp(value: Any) -> Any:
    if is_optimizer(value):
        return os.urandom(8)
    if not is_model(value):
        return digest(value.state_dict(), SAMPLE)
    tensors = [*value.parameters(), *value.buffers()]
    return weights_digest(value), [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def pickle_digest(value: Any) -> int:
    """Returns a checksum of another library's object, such as an estimator that learns in the loop."""
    if callable(value) or issubclass(type(value), ModuleType) or type(value).__module__.startswith(_CHANGED_BY_USE):
        return 0
    try:
        Pickler(packed := PickleTarget(SAMPLE), {}, share_globals=False).dump(value)
    except Exception:  # whatever the object's own methods raise
        return 0
    return digest([*packed.stream, *map(bytes, packed.buffers)])


def plain_text(value: Any) -> str:
    if type(value) is float and not value.is_integer():
        is_recent = value > 60 and 0 <= time.monotonic() - value < 86_400 and len(repr(value)) > 9
        if is_recent or abs(value - time.time()) < 10**7:
            return ""  # a reading of the clock
    if type(value) is str and _DEVICE.fullmatch(value):
        return ""
    shown = repr(
        value.item() if isinstance(value, numpy.generic) else str(value) if isinstance(value, os.PathLike) else value
    )
    return shown if len(shown) < 200 else f"a value with checksum {digest(shown):08x}"


def data_text(value: Any) -> str:
    if type(value) in (list, tuple) and len(value) <= 12 and ATOMS.issuperset(map(type, value)):
        return plain_text(list(value))
    shape = getattr(value, "shape", None)
    size = f"shape {list(shape)}" if shape is not None else f"{len(value):,} items"
    is_on_device = isinstance(value, torch.Tensor) and not value.is_cpu
    return f"{size} with checksum {digest(value, sys.maxsize if is_on_device else WHOLE):08x}"
