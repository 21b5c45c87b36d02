"""Restarts the kernel from inside, keeping the variables."""

import os
from pathlib import Path
from typing import Any

from tpu_magic.errors import BadUsage
from tpu_magic.ipython.notebook import notebook_of
from tpu_magic.ipython.saved_variables import restore_variables, save_variables, set_aside
from tpu_magic.machine.platform import home
from tpu_magic.run.platform_secrets import known_secrets
from tpu_magic.transfer.secret_filter import SecretFilter
from tpu_magic.views import html as h
from tpu_magic.views.checklist import Checklist
from tpu_magic.views.live.screens import is_attended
from tpu_magic.views.text import listed, with_reasons


class KernelRestarting(Exception):
    """Ends the cell, so that queued cells do not run in a kernel that is going away."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def _variables_file(shell: Any) -> Path | None:
    """Returns the file for the saved variables, or None outside a Jupyter kernel.

    It is named after the connection file, whose name a restart keeps and no other notebook has.
    """
    connection = getattr(getattr(getattr(shell, "kernel", None), "parent", None), "connection_file", None)
    if not connection:
        return None
    # The new kernel starts where the old one did, wherever that has moved to since.
    folder = home() if os.environ.get("TPU_MAGIC_HOME") else Path(shell.starting_dir, ".tpu_magic")
    return folder / "restart" / f"{Path(connection).stem}.variables"


def restart(shell: Any) -> str:
    """Saves the variables and asks for a restart. Returns what to tell the user; the kernel exits a moment later."""
    path = _variables_file(shell)
    if path is None:
        raise BadUsage("only a Jupyter kernel can be restarted. Leave IPython and start it again.")
    waiting = _take_back_unrestored(path, shell)
    notebook = notebook_of(shell)
    try:
        secrets = SecretFilter(known_secrets(notebook.visible(), notebook.history))
        saved = save_variables(path, notebook.namespace, notebook.hidden, secrets)
    except OSError as error:
        raise BadUsage(
            f"the kernel was not restarted, because its variables could not be saved: {error}. "
            "Free some disk space, or set TPU_MAGIC_HOME to a folder that has room."
        ) from None
    shell.kernel.do_shutdown(restart=True)
    lost = (f" Could not be saved: {with_reasons(saved.left)}." if saved.left else "") + waiting
    return (
        "Restarting the kernel. Jupyter may say that it has died or crashed, and that is expected. "
        f"Run `%load_ext tpu_magic` and `%tpu_setup` to get your variables back.{lost}"
    )


def _take_back_unrestored(path: Path, shell: Any) -> str:
    """Restores the variables that still wait from the last restart, before their file is replaced."""
    try:
        if path.exists() and (left := restore_variables(path, shell.user_ns).left):
            return f" Not kept from before the last restart: {with_reasons(left)}."
    except (OSError, ValueError) as error:
        return f" Those from before the last restart are in {set_aside(path)}, since {error}."
    return ""


def offer_restart(shell: Any, reason: str) -> None:
    if not is_attended(shell):
        return print(f"{reason} A batch run cannot restart, so move `%tpu_setup` to the very first cell.")
    import ipywidgets
    from IPython.display import display

    print(f"{reason} Click `Restart kernel`, or run `%tpu_reset --kernel`; your variables are kept.")
    button, status = ipywidgets.Button(description="Restart kernel", button_style="warning"), ipywidgets.HTML()

    def on_click(_: Any) -> None:
        button.disabled = True
        try:
            status.value = h.prose(restart(shell))
        except BadUsage as error:
            status.value, button.disabled = h.plain(error), False

    button.on_click(on_click)
    display(ipywidgets.HBox([button, status]))


def restore_after_restart(shell: Any, checklist: Checklist) -> None:
    path = _variables_file(shell)
    if path is None or not path.exists():
        return
    try:
        saved = restore_variables(path, shell.user_ns)
    except (OSError, ValueError) as error:
        return checklist.caution(f"The variables in {path} were not restored: {error}.")
    checklist.passed(f"Restored from before the restart: {listed(saved.returned) or 'nothing'}")
    if saved.left:
        checklist.caution(f"Not restored: {with_reasons(saved.left)}")
    if saved.masked:
        checklist.caution(f"Secrets are not stored, so set them again in: {listed(saved.masked)}")
