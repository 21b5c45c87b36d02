"""Keeps secrets out of a checkpoint's texts, such as a config that is saved with the weights."""

import copy
from collections.abc import Callable
from typing import Any

from tpu_magic.masking import as_text
from tpu_magic.transfer.secret_filter import Gap, SecretFilter, put_back

_GAPS = "__gaps__"


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if (changed := change(value)) is not value:
        return changed
    if isinstance(value, dict):
        items = [(key, _mapped(item, change)) for key, item in value.items()]
        value = copy.copy(value)  # with the versions of a model's layers
        dict.update(value, items)
    elif type(value) in (list, tuple):
        value = type(value)(_mapped(item, change) for item in value)
    return value


def without_secrets(contents: dict[str, Any], secrets: SecretFilter) -> dict[str, Any]:
    def masked(value: Any) -> Any:
        if type(value) not in (str, bytes) or not secrets.is_in(as_text(value)):
            return value
        data, gaps = secrets.take_out(value if type(value) is bytes else value.encode(errors="surrogatepass"))
        return {_GAPS: list(map(tuple, gaps)), "masked": bytes(data), "is_text": type(value) is str}

    return {**_mapped(contents, masked), "has_gaps": True} if secrets else contents


def with_secrets(contents: dict[str, Any], secrets: SecretFilter) -> dict[str, Any]:
    """Puts the secrets back into a checkpoint's texts. A secret that is not known in the same place stays asterisks."""

    def filled(value: Any) -> Any:
        if type(value) is not dict or _GAPS not in value:
            return value
        put_back(data := bytearray(value["masked"]), 0, secrets.fillings(map(Gap._make, value[_GAPS])))
        return data.decode(errors="surrogatepass") if value["is_text"] else bytes(data)

    return dict(_mapped(contents, filled)) if contents.get("has_gaps") else contents
