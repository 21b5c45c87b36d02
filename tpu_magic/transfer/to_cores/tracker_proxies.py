"""Lets the cores call objects that must stay in the notebook: trackers, and Optuna's trials."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from types import SimpleNamespace
from typing import Any

# The key of the module's own `log`.
WANDB = "wandb"
# By a class's package and name: the attributes that its stand-in has too.
_TRACKERS = {
    ("torch", "SummaryWriter"): ("log_dir",),
    ("tensorboardX", "SummaryWriter"): ("logdir",),
    ("wandb", "Run"): ("id", "name", "dir"),
}
_FORWARDED = ("add_", "log", "define_metric", "flush", "close", "finish")


def _lineage(kind: type) -> list[tuple[str, str]]:
    return [(str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__]


def tracker_attributes(kind: type) -> tuple[str, ...] | None:
    return next((_TRACKERS[base] for base in _lineage(kind) if base in _TRACKERS), None)


def is_trial(kind: type) -> bool:
    return ("optuna", "Trial") in _lineage(kind)


def is_remote(value: Any) -> bool:
    return bool(tracker_attributes(type(value))) or is_trial(type(value))


def trial_key(trial: Any) -> Hashable:
    return trial.study.study_name, trial.number


class StandIn:
    """Takes a tracker's place on a core, and sends its logging calls to the notebook."""

    # The worker sets it. It takes the key, the method's name and the arguments.
    send: Callable[..., None]

    def __init__(self, key: Hashable, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _key=key)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(_FORWARDED):
            raise AttributeError(f"On the cores, the notebook's tracker only takes values; it has no `{name}`.")
        return functools.partial(StandIn.send, self._key, name)


@contextlib.contextmanager
def without_storing(trial: Any) -> Iterator[None]:
    """Lets the trial change only its own memory inside the block, and not its study's, which may be a database."""
    storage = trial.storage
    writes = ("set_trial_param", "set_trial_intermediate_value", "set_trial_user_attr")
    ignored = dict.fromkeys(writes, lambda *_: None)
    trial.storage = SimpleNamespace(get_trial_system_attrs=storage.get_trial_system_attrs, **ignored)
    try:
        yield
    finally:
        trial.storage = storage


def impose(trial: Any, name: str, value: Any) -> None:
    """Makes the trial return this value for the parameter, in place of the one that it has drawn."""
    trial._cached_frozen_trial.params[name] = value


def replay(target: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Repeats in the notebook a call that core 0 has made."""
    if method != "_suggest":
        getattr(target, method)(*args, **kwargs)
        return
    name, distribution, value = args
    if name not in target.params:  # or an earlier attempt has drawn it
        with without_storing(target):
            target._suggest(name, distribution)  # the sampler moves on, or the next trial would draw the same
        impose(target, name, value)
        target.storage.set_trial_param(target._trial_id, name, distribution.to_internal_repr(value), distribution)
