"""Reads what a cell has chosen for its optimizer and schedule, and makes its changes outlast a resume."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from tpu_magic.transfer.models import is_optimizer, is_scheduler, unwrapped

# Training moves these, or they only say how the same thing is computed.
_NOT_SETTINGS = {
    *("params", "param_names", "initial_lr", "foreach", "fused", "capturable", "differentiable", "verbose"),
    *("last_epoch", "base_lrs", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"),
}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str)


def _label(name: str, key: str, group: int = 0, groups: int = 1) -> str:
    return f"{name}'s {key}" + (f" (group {group})" if groups > 1 else "")


def _settings_in(name: str, state: dict[str, Any]) -> dict[str, str]:
    groups = state.get("param_groups", [state])
    settings = {}
    for at, inner in enumerate(state.get("_schedulers", ())):
        settings.update(_settings_in(f"{name}[{at}]", inner))
    for at, group in enumerate(groups):
        # A scheduler keeps the rate that the cell gave under the second name.
        values = {**group, **({"lr": group["initial_lr"]} if "initial_lr" in group else {})}
        for key, value in values.items():
            if key not in _NOT_SETTINGS and not key.startswith("_") and _is_plain(value):
                shown = sorted(value) if isinstance(value, dict) else value
                settings[_label(name, key, at, len(groups))] = repr(shown)
    return settings


def settings_of(stateful: dict[str, Any], states: dict[str, Any] | None = None) -> dict[str, str]:
    """Returns the settings of the optimizers and schedulers, as the objects have them or as `states` has them."""
    settings = {}
    for name, value in stateful.items():
        if is_optimizer(value := unwrapped(value)) or is_scheduler(value):
            own = {"param_groups": value.param_groups} if is_optimizer(value) else value.state_dict()
            if states is None or name in states:
                settings.update(_settings_in(name, own if states is None else states[name]))
    return settings


@contextlib.contextmanager
def keeping_changed(stateful: Mapping[str, Any], saved: dict[str, str] | None = None) -> Iterator[None]:
    """Keeps the settings that the cell has changed while the block loads states, and makes schedules follow them.

    `saved` are the settings that the checkpoint's training began with, where its states no longer show those.
    """
    objects = {name: unwrapped(value) for name, value in stateful.items()}
    optimizers = {name: value for name, value in objects.items() if is_optimizer(value)}
    schedulers = {name: value for name, value in objects.items() if is_scheduler(value)}
    groups = {name: [dict(group) for group in value.param_groups] for name, value in optimizers.items()}
    states, chosen = (
        {name: copy.deepcopy(value.state_dict()) for name, value in schedulers.items()},
        settings_of(objects),
    )
    yield
    saved = settings_of(objects) if saved is None else saved
    changed = {label for label, value in chosen.items() if saved.get(label, value) != value}
    # A schedule that depends on the step alone is run again. Its rate at this step may depend on any of its settings.
    is_replayed = bool(schedulers) and all(
        state.get("last_epoch") == 0 and "best" not in state for state in states.values()
    )
    for name, optimizer in optimizers.items():
        for at, (group, own) in enumerate(zip(optimizer.param_groups, groups[name], strict=True)):
            keys = {key for key in own if _label(name, key, at, len(groups[name])) in changed}
            keys |= {"lr"} if is_replayed else set()
            group.update({key: own[key] for key in own if key in keys or ("lr" in keys and key.endswith("_lr"))})
    for name, scheduler in schedulers.items():
        if is_replayed:
            _replay(scheduler, states[name])
        else:
            vars(scheduler).update({key: v for key, v in states[name].items() if _label(name, key) in changed})


def _replay(scheduler: Any, first_state: dict[str, Any]) -> None:
    steps = scheduler.last_epoch
    scheduler.load_state_dict(first_state)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the optimizer has not stepped
        for _ in range(steps):
            scheduler.step()
