"""Finds the secrets that only a core knows, and tells the kernel before one of them can reach a log."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from tpu_magic.masking import secret_values
from tpu_magic.patching import Feature, wrap
from tpu_magic.protocol import events as e
from tpu_magic.protocol.frames import is_library
from tpu_magic.transfer.secret_filter import SecretFilter
from tpu_magic.transfer.secret_search import Secrets, find_secrets
from tpu_magic.worker.core import Core, current, local_cores
from tpu_magic.worker.reporting import platform_secrets
from tpu_magic.worker.reporting.stacks import local_variables

# Printing may spend so many seconds on deep searches, and this share of the run's time on top.
_FOR_SEARCHING, _SHARE_FOR_SEARCHING = 0.2, 0.003


class KnownSecrets:
    """Holds the secrets that one core has met. They stay secret when their variables are gone."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._known: Secrets = {}
        self._told: tuple[Any, set[str]] = (None, set())
        self._began, self._spent = time.monotonic(), 0.0

    def search(self, *scopes: Mapping[Any, Any]) -> None:
        """Looks for secrets among the cell's variables, the environment, and these scopes."""
        core = self._core
        sources = [source for _, source in core.cell.sources.cells.values()]
        for scope in (*scopes, {**vars(core.module), "os.environ": dict(os.environ)}):
            self.add(find_secrets(scope, sources))

    def add(self, secrets: Secrets) -> None:
        self._known.update(secrets)
        if self._told[0] is not self._core.cell:  # each run has a record of its own
            self._told = (self._core.cell, set(self._core.cell.secrets))
        if news := self._known.keys() - self._told[1]:
            self._told[1].update(news)
            self._core.emit(e.SecretsSeen(frozenset(news)))

    def before_printing(self) -> None:
        """Looks for secrets before a print.

        The kernel may be killed at any moment, and could then not take a secret out of its log again.
        """
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        own = next((frame for frame in frames if not is_library(frame.f_code.co_filename)), None)
        scope, began = local_variables(own) if own else {}, time.monotonic()
        if self._spent < _FOR_SEARCHING + (began - self._began) * _SHARE_FOR_SEARCHING:
            self.search(scope)
            self._spent += time.monotonic() - began
        else:
            self.add(dict.fromkeys([*secret_values(scope), *secret_values(vars(self._core.module))], "a variable"))

    def filter(self, *scopes: Mapping[Any, Any]) -> SecretFilter:
        """Returns the filter for a file that is about to be written."""
        self._core.fault_guard.call("looking for secrets", self.search, *scopes)
        return SecretFilter({**self._known, **self._core.cell.secrets, **platform_secrets.fetched})


def watch_the_environment() -> None:
    def assign(original: Callable[..., None], environment: Any, name: Any, value: Any) -> None:
        original(environment, name, value)
        if local_cores() and environment is os.environ:
            secrets = dict.fromkeys(secret_values({name: value}), f"os.environ.{name}")
            current().fault_guard.call("looking for secrets", current().lasting_state(KnownSecrets).add, secrets)

    wrap("os:_Environ.__setitem__", assign, Feature.TRAINING)
