"""Gives a job the notebook's environment."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from tpu_magic.wire.frames import is_library


def adopt_environment(environment: Mapping[str, str], withheld: Mapping[str, str]) -> None:
    """`withheld` are the notebook's variables that would break the runtime's start.

    The runtime does not find them. The user's code can still read or remove one by its name, as TPU tutorials do.
    """
    os.environ.clear()
    os.environ.update(environment)
    if not withheld:
        return

    class Environment(os._Environ):
        def __getitem__(self, name: str) -> str:
            try:
                return super().__getitem__(name)
            except KeyError:
                if name in withheld and not is_library(sys._getframe(1).f_code.co_filename):
                    return withheld[name]
                raise

        def __delitem__(self, name: str) -> None:
            if name in self or name not in withheld:
                super().__delitem__(name)

        def pop(self, name: str, /, *default: object, **keyword: object) -> object:  # type: ignore[override]
            if name in withheld and name not in self:
                return withheld[name]
            return super().pop(name, *default, **keyword)

    os.environ.__class__ = Environment
