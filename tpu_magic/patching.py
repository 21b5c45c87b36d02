"""The one way in which we change other libraries. docs/patches.md lists every target."""

import functools
from collections.abc import Callable
from typing import Any

import wrapt

from tpu_magic.faults import log

# As "module:attribute", all that this process has asked for.
targets: set[str] = set()
# In a wrapper, `sys._getframe(CALLER)` is the code that has called the target.
CALLER = 2


def substitute(target: str, make: Callable[[Any], Any]) -> Callable[[], None]:
    """Puts `make(original)` in its place, now or when the module is imported. Returns what undoes that."""
    module, attribute = target.split(":")
    targets.add(target)
    replaced = []

    def apply(loaded: Any) -> None:
        try:
            replaced.append(wrapt.resolve_path(loaded, attribute))
        except AttributeError:
            return log.info("This release has no %s, so it is not patched.", target)
        owner, name, original = replaced[0]
        wrapt.apply_patch(owner, name, make(original))

    def undo() -> None:
        for patch in replaced:
            wrapt.apply_patch(*patch)

    wrapt.register_post_import_hook(apply, module)
    return undo


def wrap(target: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Calls of the target become `wrapper(original, *args, **kwargs)`."""

    def make(original: Any) -> Any:
        # A plain function under the target's name: wrapt's own proxy cannot be pickled.
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        patched.__module__, patched.__qualname__ = target.split(":")
        return patched

    return substitute(target, make)
