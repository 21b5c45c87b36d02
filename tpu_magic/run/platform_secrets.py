"""Fetches Colab's and Kaggle's Secrets for the cores, and remembers every one that this kernel has seen."""

import contextlib
import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any

from tpu_magic.patching import OPTIONAL, wrap
from tpu_magic.protocol import events as e

# Each fetched secret's name, by its value. No file may have it, whichever variable the user puts it in.
fetched: dict[str, str] = {}
# The secrets that the user has refused Hugging Face's hub. Each run would otherwise open Colab's dialog again.
_refused: set[str] = set()


def _remember(get: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if type(value := get(*args, **kwargs)) is str:
        fetched.update(dict.fromkeys((value, value.strip()), str([*args, *kwargs.values()][-1])))
    return value


def watch_secret_stores() -> contextlib.ExitStack:
    """Notes each secret that the notebook fetches from Colab or Kaggle, until the returned stack is closed."""
    undo = contextlib.ExitStack()
    for target in ("google.colab.userdata:get", "kaggle_secrets:UserSecretsClient.get_secret"):
        undo.callback(wrap(target, _remember, OPTIONAL))
    return undo


def known_secrets(variables: Mapping[str, Any], history: list[str]) -> dict[str, str]:
    """Returns all secrets that this kernel has, each with where it was found."""
    from tpu_magic.transfer.secret_search import find_secrets  # loading the extension imports next to nothing

    found = find_secrets({**variables, "os.environ": dict(os.environ)}, history)
    return {**found, **{secret: f"the secret {name}" for secret, name in fetched.items()}}


def _fetch(store: e.SecretStore, name: str) -> Any:
    if store == "kaggle":
        return importlib.import_module("kaggle_secrets").UserSecretsClient().get_secret(name)
    return importlib.import_module("google.colab.userdata").get(name)


class Answers:
    """Answers the cores' requests for secrets in one run. Each is fetched once, however many cores ask."""

    def __init__(self) -> None:
        self._known: dict[tuple[e.SecretStore, str], dict[str, str]] = {}

    def to(self, wanted: e.SecretWanted) -> dict[str, str]:
        """Returns a dict with the `value`, or the `error`'s class and its `message`. It is empty after a refusal."""
        key = (wanted.store, wanted.name)
        if wanted.store == "hub" and wanted.name in _refused:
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
