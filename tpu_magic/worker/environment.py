"""Gives a job the notebook's environment."""

import functools
import os
import sys
import tempfile
from collections.abc import Callable, Mapping

from tpu_magic.patching import CALLER, OPTIONAL, wrap
from tpu_magic.protocol.frames import is_library

_LONGEST_SOCKET_PATH = 107


def adopt_environment(environment: Mapping[str, str], withheld: Mapping[str, str]) -> None:
    """`withheld` are the notebook's variables that would break the runtime's start.

    The runtime does not find them. The user's code can still read or remove one by its name, as TPU tutorials do.
    """
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
    if not withheld:
        return

    class Environment(os._Environ):
        """Has the withheld variables for the user's code alone."""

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


def use_temp_folder(folder: str) -> Callable[[], None]:
    """For whatever gets a random name, until what this returns is called."""
    tempfile.tempdir = None

    def choose(usual: Callable[[], str]) -> str:
        # Code that asks for the folder itself means the one that the notebook has too.
        makes_a_name = sys._getframe(CALLER).f_globals.get("__name__") in ("tempfile", "multiprocessing.util")
        return folder if makes_a_name and usual() == os.path.dirname(folder) else usual()

    return wrap("tempfile:gettempdir", choose, OPTIONAL)


def shorten_socket_paths() -> None:
    """Loader workers pass tensors through a socket in the temporary folder, and a socket's path is limited."""

    def choose(usual: Callable[[str], str], family: str) -> str:
        address = usual(family)
        if family != "AF_UNIX" or len(os.fsencode(address)) <= _LONGEST_SOCKET_PATH:
            return address
        folder, name = os.path.split(address)
        return f"/proc/{os.getpid()}/fd/{_opened(folder)}/{name}"

    wrap("multiprocessing.connection:arbitrary_address", choose, OPTIONAL)


@functools.cache
def _opened(folder: str) -> int:
    return os.open(folder, os.O_PATH)
