"""Decides whether a checkpoint is from the same training as the one that is about to resume it.

It only compares texts.
"""

import difflib
import re
from collections.abc import Mapping
from typing import NamedTuple

LOOP, COUNT = "the loop", "the number of epochs"
# These say how long or where a training runs, and not what it computes.
_NO_SETTING = re.compile(
    r"epochs|max_(steps|iters?|epoch)|(num|n)_(workers|epoch)|verbose|(log|logging|print)_(every|freq|interval|steps)"
    r"|(out|output|save|log|ckpt|checkpoint|run|exp|experiment)_?(dir|path|folder|name|id)|^training$",
    re.I,
)
# With another number of epochs, these are expected to follow.
_OF_A_SCHEDULE = re.compile(r"t_max|t_0|total|steps|iters|warmup|milestones|step_size", re.I)
_MOST_LINES = 12


class Differences(NamedTuple):
    """Holds lines for a message: what has changed, and what has only followed the number of epochs."""

    changed: list[str]
    rescheduled: list[str]


def is_a_setting(key: object, count_words: frozenset[str]) -> bool:
    return key not in count_words and not (_NO_SETTING.search(str(key)) and "warmup" not in str(key).lower())


def compare(saved: Mapping[str, str], own: Mapping[str, str]) -> Differences:
    """Returns the settings that differ.

    What only one side has is no difference, since the code that reads it would differ.
    """
    found = Differences([], [])
    is_longer = saved.get(COUNT) != own.get(COUNT)
    for name, text in own.items():
        if (old := saved.get(name, text)) == text or name == COUNT:
            continue
        if "\n" in old + text or name == LOOP:
            found.changed.append(f"The code of {_worded(name)} has changed:\n{_diff(old, text)}")
        else:
            is_of_a_schedule = is_longer and _OF_A_SCHEDULE.search(re.split(r"[.\[]|'s ", name)[-1])
            lines = found.rescheduled if is_of_a_schedule else found.changed
            subject = _worded(name)
            lines.append(f"{subject[0].upper()}{subject[1:]} was {old}, and is now {text}.")
    return found


def _worded(name: str) -> str:
    owner, has_owner, key = name.partition("'s ")
    return name if name.startswith("the ") else f"the {key} of `{owner}`" if has_owner else f"`{name}`"


def _diff(old: str, new: str) -> str:
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), n=0, lineterm="")
    changed = [f"    {line[0]} {line[1:].strip()}" for line in list(lines)[2:] if line[0] in "+-"]
    return "\n".join([*changed[:_MOST_LINES], *["    ..."] * (len(changed) > _MOST_LINES)])
