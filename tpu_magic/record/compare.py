"""What changed between the last good run and one that went wrong. Pure."""

import difflib

from tpu_magic.record.store import Record


def last_good_before(record: Record, records: list[Record]) -> Record | None:
    good = (other for other in records if other.status == "succeeded" and other.started < record.started)
    return None if record.status in ("succeeded", "running") else next(good, None)


def differences(good: Record, bad: Record) -> str:
    lines = []
    for old, new in ((good.versions, bad.versions), (good.settings, bad.settings)):
        changed = (name for name in {**old, **new} if old.get(name) != new.get(name))
        lines += [f"{name}: {old.get(name, 'not set')} -> {new.get(name, 'not set')}" for name in changed]
    old, new = ({"the cell": record.source, **record.definitions} for record in (good, bad))
    for name in {**old, **new}:
        before, after = old.get(name, "").splitlines(), new.get(name, "").splitlines()
        if changes := list(difflib.unified_diff(before, after, n=1, lineterm=""))[2:]:
            lines += [f"In {name}:", *changes]
    return "\n".join(lines) or "The code, the versions and the settings are the same."
