"""Warns when the magic is called from a function whose variables the cell seems to mean."""

import re
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any

from tpu_magic.diagnosis.catalogue import Diagnosis, finding
from tpu_magic.views.text import listed


def overlooked_locals(names_read: Callable[[], Collection[str]], namespace: Mapping[str, Any]) -> list[Diagnosis]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    magic = next((frame for frame in frames if frame.f_code.co_name == "run_cell_magic"), None)
    if magic is None or (caller := magic.f_back) is None or caller.f_locals is caller.f_globals:
        return []
    if caller.f_globals is not namespace:
        return []
    # IPython has filled these in, from the notebook's variables.
    in_flags = re.findall(r"[{$](\w+)", str(magic.f_locals.get("line", "")))
    read = names_read()
    own = {name: value for name, value in caller.f_locals.items() if name in read or name in in_flags}
    if not (names := [f"`{name}`" for name, value in own.items() if namespace.get(name, own) is not value]):
        return []
    message = f"The cell gets the notebook's variables, and not {listed(names)} of {caller.f_code.co_name}()."
    return [finding("cannot-send", message, fix="declare them `global` in the function, before it sets them.")]
