"""Sends core 0's calls of the notebook's trackers and trials to the notebook."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from tpu_magic.patching import OPTIONAL, Feature, substitute, wrap
from tpu_magic.protocol import events as e
from tpu_magic.transfer.cpu_pickling import Message
from tpu_magic.transfer.to_cores.tracker_proxies import WANDB, StandIn, impose, trial_key, without_storing
from tpu_magic.worker.core import current
from tpu_magic.worker.training.step import gather

# The trials of a study that runs inside the cell. The others have come from the notebook.
_own_trials: weakref.WeakSet[Any] = weakref.WeakSet()


def install_forwarding() -> None:
    StandIn.send = _send
    wrap("optuna.trial._trial:Trial.__init__", _note_own, Feature.TRAINING)
    wrap("optuna.trial._trial:Trial._suggest", _suggest, Feature.TRAINING)
    for name in ("report", "set_user_attr"):
        wrap(f"optuna.trial._trial:Trial.{name}", _tell_the_notebook, Feature.TRAINING)


def forward_wandb() -> None:
    """Forwards `wandb.log` to a notebook that has called `wandb.init`. Calling that in the cell undoes this."""
    substitute("wandb:log", lambda _: functools.partial(_send, WANDB, "log"), OPTIONAL)


def _send(key: Hashable, method: str, /, *args: Any, **kwargs: Any) -> None:
    core = current()
    # On every core, since this reads tensors, and a read on one core alone may hang.
    message = Message.of((args, kwargs), vars(core.module))
    if core.rank == 0:
        core.emit(e.Forwarded(key, method, message))


def _note_own(initialize: Callable[..., None], trial: Any, *args: Any, **kwargs: Any) -> None:
    initialize(trial, *args, **kwargs)
    _own_trials.add(trial)


def _suggest(suggest: Callable[..., Any], trial: Any, name: str, distribution: Any) -> Any:
    if trial in _own_trials or name in trial.distributions:
        return suggest(trial, name, distribution)
    if current().job.map_slot:  # all items have the sampler in the same state
        trial.study.sampler.reseed_rng()
    with without_storing(trial):
        value = gather(current(), f"trial.suggest of {name!r}", suggest(trial, name, distribution))[0]
    impose(trial, name, value)
    _send(trial_key(trial), "_suggest", name, distribution, value)
    return value


def _tell_the_notebook(method: Callable[..., None], trial: Any, *args: Any, **kwargs: Any) -> None:
    if trial in _own_trials:
        return method(trial, *args, **kwargs)
    with without_storing(trial):
        method(trial, *args, **kwargs)
    _send(trial_key(trial), method.__name__, *args, **kwargs)
