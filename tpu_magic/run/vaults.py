"""Fetches Colab's and Kaggle's Secrets for the cores, and remembers every one that this kernel has seen."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

from tpu_magic.patching import OPTIONAL, wrap
from tpu_magic.protocol import events as e

# Whatever variable the user then gives one to, no record may have it.
fetched: set[str] = set()
# What the user has refused the hub. Each run would otherwise open Colab's dialog again.
_refused: set[str] = set()


def _remember(get: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if type(value := get(*args, **kwargs)) is str:
        fetched.update((value, value.strip()))
    return value


def watch_vaults() -> contextlib.ExitStack:
    """Closing what it returns ends that."""
    undo = contextlib.ExitStack()
    for target in ("google.colab.userdata:get", "kaggle_secrets:UserSecretsClient.get_secret"):
        undo.callback(wrap(target, _remember, OPTIONAL))
    return undo


def _fetch(vault: e.Vault, name: str) -> Any:
    if vault == "kaggle":
        return importlib.import_module("kaggle_secrets").UserSecretsClient().get_secret(name)
    return importlib.import_module("google.colab.userdata").get(name)


class Answers:
    """Those of one run. Each secret is fetched once, however many cores ask."""

    def __init__(self) -> None:
        self._known: dict[tuple[e.Vault, str], dict[str, str]] = {}

    def to(self, wanted: e.SecretWanted) -> dict[str, str]:
        """It has the `value`, or the `error`'s class and its `message`."""
        key = (wanted.vault, wanted.name)
        if wanted.vault == "hub" and wanted.name in _refused:
            return {}
        if key not in self._known:
            try:
                self._known[key] = {"value": _remember(_fetch, *key)}
            except Exception as error:  # the core raises it, as the call would have in the notebook
                kind = type(error)
                self._known[key] = {"error": f"{kind.__module__}:{kind.__qualname__}", "message": str(error)}
                if kind.__name__ == "NotebookAccessError":
                    _refused.add(wanted.name)
            else:
                _refused.discard(wanted.name)
        return self._known[key]
