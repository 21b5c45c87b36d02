"""Recognises the service that the notebook runs on, and finds tpu_magic's home folder."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from tpu_magic.machine.files import make_private_folder

_OWN_ENTRIES = {"runs", "checkpoints", "tensorboard", "compile-cache", "restart", "elsewhere.json"}
Platform = Literal["Kaggle", "Colab", "other"]


def detect_platform(environment: Mapping[str, str]) -> Platform:
    # Kaggle first: some of its images are built on Colab's.
    if "KAGGLE_KERNEL_RUN_TYPE" in environment:
        return "Kaggle"
    if "COLAB_RELEASE_TAG" in environment or environment.get("VERTEX_PRODUCT") == "COLAB_ENTERPRISE":
        return "Colab"
    return "other"


def is_kaggle_batch(environment: Mapping[str, str]) -> bool:
    return environment.get("KAGGLE_KERNEL_RUN_TYPE") == "Batch"


def home() -> Path:
    """Returns the folder in which records, checkpoints and the compile cache are kept."""
    return Path(os.environ.get("TPU_MAGIC_HOME") or ".tpu_magic").expanduser().absolute()


def make_home_folder(folder: Path) -> None:
    """Makes a private folder that git ignores, since people publish their working directory.

    The whole home is ignored if it holds only our files.
    """
    make_private_folder(folder)
    top = next((level for level in (folder, *folder.parents) if level.name == ".tpu_magic" or level == home()), folder)
    with contextlib.suppress(OSError):
        if top.name != ".tpu_magic" and folder != top and set(os.listdir(top)) - {*_OWN_ENTRIES, ".gitignore"}:
            top /= folder.relative_to(top).parts[0]
        with open(top / ".gitignore", "x") as file:
            file.write("*\n")
