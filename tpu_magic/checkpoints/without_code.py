"""Opens the pickles of other libraries' checkpoints, and runs none of the code that they name."""

import argparse
import pickle
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.utils._pytree import tree_leaves


class Inert:
    """Takes the place of any class or function. It only keeps what it is given."""

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        made = super().__new__(cls)
        vars(made)["arguments"] = arguments
        return made

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if type(state) is dict else {})

    def __deepcopy__(self, _: Any) -> "Inert":
        return self


class _InertUnpickler(pickle.Unpickler):
    """Unpickles with Inert in place of every class and function."""

    def find_class(self, module: str, name: str) -> Any:
        return Inert


def load_inert(path: Path) -> Any:
    with open(path, "rb") as file:
        return _InertUnpickler(file).load()


def _harmless() -> list[Any]:
    """Returns what Trainers store beside tensors: NumPy's random state and numbers, paths, and arguments."""
    array, scalar = numpy.zeros(1).__reduce__()[0], numpy.float64().__reduce__()[0]
    dtypes = [type(numpy.dtype(code)) for code in "?bBhHiIlLefd"]
    return [array, scalar, numpy.ndarray, numpy.dtype, *dtypes, argparse.Namespace, type(Path())]


def load_weights_only(path: Path | str, *, unread: tuple[str, ...] = ()) -> Any:
    """Loads a file without running its code.

    Raises for a file that needs any other class, except under the keys `unread`, where it gets Inerts.
    """
    with torch.serialization.safe_globals(_harmless()):
        others = torch.serialization.get_unsafe_globals_in_checkpoint(path) if unread else []
        places = (name.rpartition(".") for name in others)
        stand_ins = [type(name, (Inert,), {"__module__": module}) for module, _, name in places]
        with torch.serialization.safe_globals(stand_ins):
            loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    for key in loaded.keys() - unread if stand_ins else ():
        for leaf in tree_leaves(loaded[key]):
            if isinstance(leaf, Inert):
                raise pickle.UnpicklingError(f"its {key} need the class {type(leaf).__name__}")
    return loaded
