"""torch_xla's names, for a kernel whose own torch cannot load it. Each becomes the real thing on the cores."""

from __future__ import annotations

import os
import pkgutil
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import version
from types import ModuleType
from typing import Any, NoReturn

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import SetupError


def _refuse(name: str) -> NoReturn:
    message = (
        f"`{name}` cannot run in this kernel, which imported its torch before `%tpu_setup` installed the one "
        "that torch_xla needs."
    )
    fix = (
        "put `%%tpu_train` at the top of the cell. To use torch_xla in the kernel itself, run "
        "`%tpu_reset --kernel`, or move `%tpu_setup` above the first import of torch."
    )
    raise SetupError(finding("version-mismatch", message, fix=fix))


class _MissingBase:
    """Libraries derive classes from torch_xla's as they are imported, so only making one is refused."""

    def __new__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse(cls.__name__)


class Placeholder(ModuleType):
    """A module of torch_xla, or anything in one, known only by its dotted name."""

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


class PlaceholderFinder:
    """Finds torch_xla's modules as usual, so that a misspelt one is an error, and runs none of them."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "torch_xla" or not (real := PathFinder.find_spec(name, path)):
            return None
        loader: Any = self
        spec = ModuleSpec(name, loader, origin=real.origin)
        if real.submodule_search_locations is not None:
            spec.submodule_search_locations = list(map(os.fspath, real.submodule_search_locations))
        return spec

    def create_module(self, spec: ModuleSpec) -> Placeholder:
        return Placeholder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass
