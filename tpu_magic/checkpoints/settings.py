"""What a cell has chosen for its optimizer and schedule, to tell when a resume overrides it."""

from typing import Any

from tpu_magic.transfer.models import is_optimizer, is_scheduler

# Training moves these, or they only say how the same thing is computed.
_NOT_SETTINGS = {
    *("params", "param_names", "initial_lr", "foreach", "fused", "capturable", "differentiable", "verbose"),
    *("last_epoch", "base_lrs", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"),
}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str)


def _settings_in(name: str, state: dict[str, Any]) -> dict[str, str]:
    groups = state.get("param_groups", [state])
    settings = {}
    for at, group in enumerate(groups):
        # A scheduler keeps the rate that the cell gave under the second name.
        values = {**group, **({"lr": group["initial_lr"]} if "initial_lr" in group else {})}
        for key, value in values.items():
            if key not in _NOT_SETTINGS and not key.startswith("_") and _is_plain(value):
                shown = sorted(value) if isinstance(value, dict) else value
                settings[f"{name}'s {key}" + (f" (group {at})" if len(groups) > 1 else "")] = repr(shown)
    return settings


def settings_of(stateful: dict[str, Any], states: dict[str, Any] | None = None) -> dict[str, str]:
    """As the objects have them now, or as `states` has them."""
    settings = {}
    for name, value in stateful.items():
        if is_optimizer(value) or is_scheduler(value):
            own = {"param_groups": value.param_groups} if is_optimizer(value) else value.state_dict()
            settings.update(_settings_in(name, own if states is None else states[name]))
    return settings


def overridden(chosen: dict[str, str], saved: dict[str, str]) -> list[str]:
    return [f"{key} = {value} with {saved[key]}" for key, value in chosen.items() if saved.get(key, value) != value]
