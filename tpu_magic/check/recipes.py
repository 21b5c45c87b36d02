"""Finds install recipes and settings that no longer work, in a notebook's shell commands."""

import re
from collections.abc import Iterator

from tpu_magic.check.cells import CodeCell, Command
from tpu_magic.check.findings import Edit, Finding
from tpu_magic.diagnosis.catalogue import finding

STALE = re.compile(
    r"[\w-]*env-setup\.py|cloud[-_]tpu[-_]client|tpu-pytorch/wheels|torch[-_]xla[^\s/]*\.whl|pytorch-xla-releases/wheels"
)
_XRT = re.compile(r"\b(?:env|set_env|export)\s+(XRT_\w+)")
_PIP_INSTALL = re.compile(r"\bpip3?\s+(?:-\S+\s+)*install\b")
_PIN = re.compile(r"(?<![\w-])(torch|torch[-_]xla|torchvision|torchaudio)(?:\[\w+\])?\s*[=~]=\s*(\d+)\.(\d+)")
_WORD = re.compile(r"""(?:-f|--find-links)[ =]\S+|(?:"[^"]*"|'[^']*'|\S)+""")
# What `%tpu_setup` installs by itself.
_OURS = re.compile(r"""["']?(torch|torch[-_]xla|torchvision|torchaudio|libtpu[\w-]*)(?![\w-])|-\S+[ =]\S*libtpu""")


def check_commands(cells: list[CodeCell]) -> Iterator[Finding]:
    # By package: its pin, and the release of torch that the pin belongs to.
    pins: dict[str, tuple[str, tuple[int, int]]] = {}
    commands = [(cell, c) for cell in cells for c in cell.commands if not c.text.startswith(("echo ", "printf "))]
    for cell, command in commands:
        diagnosis = None
        if stale := STALE.search(command.text):
            diagnosis = finding(
                "stale-install-recipe", f"`{stale[0]}` belongs to an install recipe that no longer works."
            )
        elif setting := _XRT.search(command.text):
            diagnosis = finding("legacy-xrt", f"{setting[1]} is for the XRT runtime, which torch_xla dropped in 2.1.")
        elif _PIP_INSTALL.search(command.text) and (own := list(_PIN.finditer(command.text))):
            pins.update({pin[1].replace("-", "_"): (pin[0], _torch_release(pin)) for pin in own})
            if len({release for _, release in pins.values()}) > 1:
                named = " and ".join(f"`{text}`" for text, _ in pins.values())
                diagnosis = finding("version-mismatch", f"{named} come from different releases.")
                pins.clear()
        if diagnosis:
            yield Finding(cell.number, command.first_line, diagnosis, removal(cell, command))


def _torch_release(pin: re.Match[str]) -> tuple[int, int]:
    major, minor = int(pin[2]), int(pin[3])
    if pin[1] != "torchvision":
        return major, minor
    return (2, minor - 15) if minor >= 15 else (1, minor - 1)


def installs_torch(command: Command) -> bool:
    install = _PIP_INSTALL.search(command.text)
    return bool(install and any(map(_OURS.match, _WORD.findall(command.text[install.end() :]))))


def removal(cell: CodeCell, command: Command) -> Edit:
    """Comments the command out. What else it installed is still installed."""
    lines = cell.lines[command.first_line - 1 : command.last_line]
    indent = lines[0][: len(lines[0]) - len(lines[0].lstrip())]
    kept = [f"{indent}{':' if cell.is_shell else 'pass'}"] if indent else []
    if install := _PIP_INSTALL.search(command.text):
        words = _WORD.findall(re.split(r"&&|[;|>]|\s\d>", command.text[install.end() :].replace(">=", "≥"))[0])
        rest = [word.replace("≥", ">=") for word in words if not (_OURS.match(word) or STALE.search(word))]
        if any(not word.startswith(("-", "http")) for word in rest):
            kept = [f"{indent}{'' if cell.is_shell else '%'}pip install {' '.join(rest)}"]
    text = "\n".join([*(f"{indent}# {line.strip()}" for line in lines), *kept])
    return Edit((command.first_line, 0), (command.last_line, len(lines[-1])), text)
