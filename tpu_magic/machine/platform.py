"""Which service the notebook runs on."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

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
    """Where records, checkpoints and the compile cache are kept."""
    return Path(os.environ.get("TPU_MAGIC_HOME") or ".tpu_magic").expanduser().absolute()
