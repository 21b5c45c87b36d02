"""As Colab's does, `get` works only in the kernel. The file `vault.json` takes the place of the page."""

import json
from pathlib import Path

from IPython import get_ipython


class SecretNotFoundError(Exception):
    def __init__(self, key):
        super().__init__(f"Secret {key} does not exist.")


class NotebookAccessError(Exception):
    pass


def get(key):
    vars(get_ipython().kernel.shell.user_module).setdefault("asked_for", []).append(key)
    vault = json.loads(Path("vault.json").read_text())
    if key not in vault:
        raise SecretNotFoundError(key)
    if vault[key] is None:
        raise NotebookAccessError(key)
    return vault[key]
