"""Refuses what a traced cell must not do: a write that `scratch_files.py` has not redirected, or using the network.

An audit hook sees what Python does, and refuses other programs too. Landlock, on the kernels that have it, also stops
libraries that write or connect from native code.
"""

import ctypes
import errno
import os
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# By audit event: where its paths stand, each with the place of its folder's descriptor.
_CHANGES: dict[str, dict[int, int | None]] = {
    **dict.fromkeys(("os.remove", "os.rmdir"), {0: 1}),
    **dict.fromkeys(("os.mkdir", "os.chmod"), {0: 2}),
    **dict.fromkeys(("os.rename", "os.link"), {0: 2, 1: 3}),
    **dict.fromkeys(("os.truncate", "os.chown", "os.utime"), {0: None}),
    "os.symlink": {1: 2},
}
_PROGRAMS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38
# Writing, removing and making; from version 2 on also moving, and from version 3 on truncating.
_ACCESS = {1: 0x1FF2, 2: 0x3FF2, 3: 0x7FF2}
_MOVE, _CONNECT_TCP, _FIRST_WITH_TCP = 0x2000, 2, 4
_SENDING = ("socket.connect", "socket.sendto", "socket.sendmsg")
_libc = ctypes.CDLL(None, use_errno=True)
REFUSAL = "An estimate changes no file and starts no program"


def refuse_writes(folders: list[str], is_free: Callable[[str], bool]) -> None:
    def check(path: Any, folder: Any = None) -> None:
        if not isinstance(path, int):
            base = f"{os.readlink(f'/proc/self/fd/{folder}')}" if isinstance(folder, int) and folder >= 0 else ""
            if not is_free(os.path.join(base, os.fsdecode(path))):
                raise PermissionError(errno.EACCES, REFUSAL, os.fsdecode(path))

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & WRITING:
            check(args[0])
        elif event in _CHANGES:
            for at, folder in _CHANGES[event].items():
                check(args[at], folder and args[folder])
        elif event in _PROGRAMS:
            raise PermissionError(errno.EACCES, REFUSAL, os.fsdecode(args[0]))

    sys.addaudithook(audit)
    if (version := _landlock_version()) >= 1:
        access = _ACCESS[min(version, 3)]
        _restrict(struct.pack("Q", access), dict.fromkeys([*folders, "/dev", "/proc"], access))


def refuse_the_network() -> None:
    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in _SENDING and args[0].family != socket.AF_UNIX:
            raise OSError(errno.ENETUNREACH, "This estimate uses no network")

    sys.addaudithook(audit)
    if _landlock_version() >= _FIRST_WITH_TCP:
        # Every ruleset forbids moves between folders, except where it allows them.
        _restrict(struct.pack("QQ", _MOVE, _CONNECT_TCP), {"/": _MOVE})


def _landlock_version() -> int:
    return int(_libc.syscall(_CREATE_RULESET, None, 0, 1))


def _restrict(forbidden: bytes, allowed_in: dict[str, int]) -> None:
    ruleset = _libc.syscall(_CREATE_RULESET, forbidden, len(forbidden), 0)
    for folder in filter(os.path.isdir, allowed_in):
        opened = os.open(folder, os.O_PATH)
        _libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed_in[folder], opened), 0)
        os.close(opened)
    _libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    _libc.syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
