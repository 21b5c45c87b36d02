"""Gives each thread of a process its own copy of a spawned function and all that it reaches."""

import io
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any

from tpu_magic.transfer.pickle_file import PickleTarget
from tpu_magic.transfer.pickling import Pickler, Unpickler, supplied


class _ThreadCopier(Pickler):
    """Pickles for another thread. Large data stay shared, as does what cannot be copied, such as a lock or queue."""

    def __init__(self, target: PickleTarget, namespace: dict[str, Any]) -> None:
        super().__init__(target, namespace)
        self.shared: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if self._stays_shared(value):
            self.shared.append(value)
            return supplied, (len(self.shared) - 1,)
        reduced = super().reducer_override(value)
        own_reducer = isinstance(value, type | FunctionType) or type(value) in self.dispatch_table
        if reduced is not NotImplemented or own_reducer:
            return reduced
        try:
            return value.__reduce_ex__(5)
        except (TypeError, RuntimeError, ValueError, NotImplementedError, pickle.PicklingError):
            self.shared.append(value)
            return supplied, (len(self.shared) - 1,)

    @staticmethod
    def _stays_shared(value: Any) -> bool:
        torch, numpy = sys.modules["torch"], sys.modules["numpy"]
        if type(value) is torch.Tensor:
            return value.numel() * value.element_size() >= 2**20
        if isinstance(value, numpy.ndarray):
            return value.nbytes >= 2**20
        return isinstance(value, ModuleType | io.IOBase) or type(value).__module__.startswith("multiprocessing")


def copy_for_thread(value: Any, namespace: dict[str, Any], new_namespace: dict[str, Any]) -> Any:
    """Returns a copy of the value, in which the functions of `namespace` have `new_namespace` as their globals."""
    target = PickleTarget()
    copier = _ThreadCopier(target, namespace)
    copier.dump(value)
    copier.dump(copier.named_definitions())
    unpickler = Unpickler(
        b"".join(target.stream),
        [bytearray(buffer) for buffer in target.buffers],
        lambda key: new_namespace if key == "globals" else copier.shared[key],
    )
    copy = unpickler.load()
    new_namespace.update(unpickler.load())
    for name, original in namespace.items():
        new_namespace.setdefault(name, original)
    return copy
