"""Stands in for torch_xla in a kernel that cannot load it. Each name becomes the real thing on the cores."""

import functools
import importlib
import pkgutil
import signal
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import version
from types import ModuleType
from typing import Any, NoReturn

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import SetupError
from tpu_magic.install.keep_imported_torch import has_another_torch
from tpu_magic.machine.processes import try_in_a_fork

_SECONDS_TO_IMPORT = 60
# By diagnosis: why the kernel cannot, and what to do after a restart.
_OBSTACLES = {
    "version-mismatch": (
        "imported its torch before `%tpu_setup` installed the one that torch_xla needs",
        "run `%tpu_setup` before importing torch",
    ),
    "tensorflow-conflict": (
        "would crash if it loaded torch_xla after TensorFlow",
        "import torch_xla before TensorFlow",
    ),
}


def _refuse(name: str) -> NoReturn:
    code = "version-mismatch" if has_another_torch() else "tensorflow-conflict"
    obstacle, remedy = _OBSTACLES[code]
    fix = f"put `%%tpu_train` at the top of the cell. To use torch_xla in the kernel itself, restart it and {remedy}."
    raise SetupError(finding(code, f"`{name}` cannot run in this kernel, which {obstacle}.", fix=fix))


class _MissingBase:
    """Stands in for a base class. Libraries derive from torch_xla's on import, so only an instance is refused."""

    def __new__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse(cls.__name__)


class Placeholder(ModuleType):
    """Stands in for a module of torch_xla, or anything in one, and knows only its dotted name."""

    def __getattr__(self, name: str) -> Any:
        if name == "__version__":
            return version("torch_xla")
        if name.startswith("__"):
            raise AttributeError(name)
        return Placeholder(f"{self.__name__}.{name}")

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        _refuse(self.__name__)

    def __mro_entries__(self, _: Any) -> tuple[type]:
        return (_MissingBase,)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.__name__,)


@functools.cache
def _loading_crashes() -> bool:
    def load() -> None:
        sys.meta_path.remove(finder)
        importlib.import_module("torch_xla")

    return try_in_a_fork(load, _SECONDS_TO_IMPORT) in (-signal.SIGSEGV, -signal.SIGABRT)


class _Finder:
    """Finds torch_xla's modules as usual, so that a misspelt one is an error, and runs none of them."""

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def _is_needed(self) -> bool:
        if "torch_xla" in sys.modules:
            return isinstance(sys.modules["torch_xla"], Placeholder)
        return has_another_torch() or ("tensorflow" in sys.modules and _loading_crashes())

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "torch_xla" or not (real := PathFinder.find_spec(name, path)):
            return None
        if not self._is_needed():
            return None
        loader: Any = self
        spec = ModuleSpec(name, loader, origin=real.origin)
        if real.submodule_search_locations is not None:
            spec.submodule_search_locations = list(real.submodule_search_locations)
        return spec

    def create_module(self, spec: ModuleSpec) -> Placeholder:
        return Placeholder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


finder = _Finder()
