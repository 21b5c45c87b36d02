"""Reads what is installed from metadata alone, since a mismatched build crashes when it is imported."""

import contextlib
import importlib
import os
import platform
import sys
import sysconfig
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from tpu_magic.machine.platform import Platform, detect_platform
from tpu_magic.protocol.frames import is_library

PACKAGES = (
    *("torch", "torch_xla", "torchvision", "torchaudio", "torchcodec", "libtpu", "libtpu-nightly"),
    *("tensorflow", "tensorflow-cpu", "tensorflow-tpu", "torch-tpu", "jax", "jaxlib"),
)


@dataclass(frozen=True)
class Installed:
    """Holds all facts about a Python environment that a plan depends on."""

    python: tuple[int, int]
    packages: dict[str, str] = field(default_factory=dict)
    machine: str = "linux x86_64"
    # "" if the loader finds it, else the folder that has it, or None if none has.
    libpython: str | None = ""
    loader_path: str = ""
    # TPU_LIBRARY_PATH, unless it just points at the libtpu package, as importing that makes it do.
    preset_libtpu: str = ""
    preset_libtpu_exists: bool = False
    platform: Platform = "other"
    # Its version; "" if unknown.
    glibc: str = ""


def versions(names: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError, KeyError):
            if version := metadata.version(name):
                found[name] = version
    return found


def inspect_environment() -> Installed:
    importlib.invalidate_caches()
    preset = os.environ.get("TPU_LIBRARY_PATH", "")
    return Installed(
        python=sys.version_info[:2],
        packages=versions(PACKAGES),
        machine=f"{sys.platform} {platform.machine()}",
        libpython=_find_libpython(),
        loader_path=os.environ.get("LD_LIBRARY_PATH", ""),
        preset_libtpu="" if _is_packaged_libtpu(preset) else preset,
        preset_libtpu_exists=os.path.isfile(preset),
        platform=detect_platform(os.environ),
        glibc=platform.libc_ver()[1],
    )


def _is_packaged_libtpu(path: str) -> bool:
    return os.path.isfile(path) and any(Path(path).parent == Path(entry, "libtpu") for entry in sys.path)


def _find_libpython() -> str | None:
    name = "libpython{}.{}.so.1.0".format(*sys.version_info)
    # Loading it to find out would put a second interpreter into this process.
    for listing in ("/proc/self/maps", "/etc/ld.so.cache"):
        with contextlib.suppress(OSError):
            if name.encode() in Path(listing).read_bytes():
                return ""
    if any(Path(folder, name).exists() for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder):
        return ""
    beside = (sysconfig.get_config_var("LIBDIR") or "", os.path.join(sys.base_prefix, "lib"))
    return next((folder for folder in beside if folder and Path(folder, name).exists()), None)


def installed_state() -> dict[str, int]:
    """Returns the times of the package folders, which change when a package is installed or removed."""
    folders = [entry for entry in sys.path if is_library(os.path.join(entry, "")) and os.path.isdir(entry)]
    return {folder: os.stat(folder).st_mtime_ns for folder in folders if folder.endswith("-packages")}
