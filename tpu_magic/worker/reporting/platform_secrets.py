"""Gets Colab's and Kaggle's Secrets from the kernel. Only it can ask Colab's page, and it masks what it passes on."""

import functools
import os
import pkgutil
import time
from collections.abc import Callable
from typing import Any

from tpu_magic.patching import OPTIONAL, Feature, wrap
from tpu_magic.protocol import events as e
from tpu_magic.worker.core import Core, current, local_cores

_GLANCE = 0.01
# The secrets that this process has fetched in any cell, each with where it is from.
fetched: dict[str, str] = {}


class _SecretClient:
    """Asks the kernel for secrets. It caches them for one cell only, so that the next finds one that was added."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self.ask = functools.cache(self._ask)

    def _ask(self, store: e.SecretStore, name: str) -> dict[str, str]:
        core, request = self._core, os.urandom(16).hex()
        core.emit(e.SecretWanted(request, store, name))
        deadline = time.monotonic() + core.job.limits.secret
        while (answer := core.context.channels.read_reply(request)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"The notebook did not pass on the secret {name!r}. Ask for it while a cell runs.")
            time.sleep(_GLANCE)
        fetched.update(dict.fromkeys(filter(None, [answer.get("value")]), f"the secret {name}"))
        return answer


def _fetch(store: e.SecretStore, name: str) -> str:
    answer = current().state(_SecretClient).ask(store, str.__str__(name))
    if "value" in answer:
        return answer["value"]
    # Not by calling the class, which would word the message a second time.
    kind = pkgutil.resolve_name(answer["error"])
    raise kind.__new__(kind, answer["message"])


def _from_colab(get: Callable[[Any], str], key: Any) -> str:
    return _fetch("colab", key) if local_cores() and isinstance(key, str) else get(key)


def _from_kaggle(get: Callable[..., str], client: Any, label: Any) -> str:
    return _fetch("kaggle", label) if local_cores() and isinstance(label, str) else get(client, label)


def _token_for_the_hub(get_token: Callable[[], str | None]) -> str | None:
    """Falls back on Colab's Secrets for the token.

    huggingface_hub looks there last, and only from Colab's own shell.
    """
    if (token := get_token()) or not (local_cores() and current().cell.is_on_colab):
        return token
    return current().state(_SecretClient).ask("hub", "HF_TOKEN").get("value", "").strip() or None


def forward_secret_requests() -> None:
    wrap("google.colab.userdata:get", _from_colab, OPTIONAL)
    wrap("kaggle_secrets:UserSecretsClient.get_secret", _from_kaggle, OPTIONAL)
    wrap("huggingface_hub.utils._auth:get_token", _token_for_the_hub, Feature.SECRETS)
