"""Tells the kernel of the secrets that only a core knows, so that the record can mask them."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from tpu_magic.masking import Masker, secret_values
from tpu_magic.patching import Feature, wrap
from tpu_magic.protocol import events as e
from tpu_magic.worker import vaults
from tpu_magic.worker.seat import Seat, current, seats


def tell_secrets(seat: Seat, *scopes: Mapping[Any, Any]) -> None:
    if values := {value for scope in scopes for value in secret_values(scope)}:
        seat.emit(e.SecretsSeen(frozenset(values)))


def known_secrets(seat: Seat) -> Masker:
    variables = dict(vars(seat.module))
    masker = Masker([*seat.cell.secrets, *vaults.fetched, *secret_values(os.environ), *secret_values(variables)])
    texts = (value for value in variables.values() if type(value) is str and len(value) < 1000)
    masker("\n".join([seat.cell.program.source, *texts]))  # it learns those that have a form
    return masker


def watch_the_environment() -> None:
    def assign(original: Callable[..., None], environment: Any, name: Any, value: Any) -> None:
        original(environment, name, value)
        if seats() and environment is os.environ:
            current().fuses.call("looking for secrets", tell_secrets, current(), {name: value})

    wrap("os:_Environ.__setitem__", assign, Feature.TRAINING)
