"""Carries the state that a cell relies on without naming it: loggers, warning filters, random state, default dtype."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import random
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle

from tpu_magic.protocol.frames import is_library
from tpu_magic.transfer.to_cores.module_settings import ModuleSettings, apply_module_settings, capture_module_settings

# The kernel's own loggers.
_NOT_THE_USERS = ("IPKernelApp", "TerminalIPythonApp", "traitlets", "tornado", "ipykernel", "Comm", "Colab")


@dataclass
class _Handler:
    """Holds enough of a logging handler to build it again."""

    # "stdout", "stderr", the path of a file, or None for a handler that discards.
    destination: str | None
    level: int
    # The formatter and the filters.
    pickled: bytes


@dataclass
class _Logger:
    """Holds enough of a logger to set it up again."""

    name: str
    level: int
    propagate: bool
    disabled: bool
    # None for a library's logger, which the library sets up by itself.
    handlers: list[_Handler] | None


@dataclass
class ProcessState:
    """Holds the notebook's settings that no variable has."""

    loggers: list[_Logger]
    logging_floor: int
    warning_filters: list[tuple[Any, ...]]
    random_states: dict[str, Any]
    default_dtype: str
    # A multiprocessing manager of the notebook's answers only those who have it.
    authkey: bytes
    has_wandb_run: bool
    module_settings: ModuleSettings

    def apply_to_process(self) -> None:
        for saved in self.loggers:
            logger = logging.getLogger(saved.name)
            if logger.level != saved.level:  # each change goes through all loggers
                logger.setLevel(saved.level)
            logger.propagate, logger.disabled = saved.propagate, saved.disabled
            if saved.handlers is not None:
                logger.handlers = [_rebuild(handler) for handler in saved.handlers]
        multiprocessing.current_process().authkey = self.authkey
        apply_module_settings(self.module_settings)
        logging.disable(self.logging_floor)
        for rule in reversed(self.warning_filters):
            warnings.filterwarnings(*rule)
        if self.default_dtype:
            torch = sys.modules["torch"]
            torch.set_default_dtype(getattr(torch, self.default_dtype))


def capture_process_state(history: list[str], variables: Mapping[str, Any]) -> bytes:
    known = logging.root.manager.loggerDict.values()
    loggers = [logging.root, *(logger for logger in known if isinstance(logger, logging.Logger))]
    filters = [
        (
            action,
            getattr(text, "pattern", text or ""),
            category,
            getattr(module, "pattern", module or ""),
            line,
        )
        for action, text, category, module, line in warnings.filters
        if category.__module__ == "builtins"
    ]
    torch = sys.modules.get("torch")
    return pickle.dumps(
        ProcessState(
            [_describe_logger(logger) for logger in loggers if _is_configured(logger)],
            logging.root.manager.disable,
            filters,
            random_states(),
            str(torch.get_default_dtype()).removeprefix("torch.") if torch else "",
            bytes(multiprocessing.current_process().authkey),
            getattr(sys.modules.get("wandb"), "run", None) is not None,
            capture_module_settings(history, variables),
        )
    )


def notebook_seed() -> int | None:
    """Returns the seed that the notebook gave torch, or None. One that torch has drawn itself fills all 64 bits."""
    seed = torch.initial_seed() if (torch := sys.modules.get("torch")) else 2**63
    return seed % 2**32 if seed < 2**44 else None


def random_states() -> dict[str, Any]:
    """Returns the states of the random generators that are imported, as plain Python values."""
    states: dict[str, Any] = {"python": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        name, keys, *rest = numpy_random.get_state()
        states["numpy"] = (name, keys.tolist(), *rest)
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().tolist()
    return states


def seed_generators(seed: int) -> None:
    import numpy
    import torch

    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def restore_random_states(states: dict[str, Any]) -> None:
    import numpy
    import torch

    random.setstate(states["python"])
    if "numpy" in states:
        numpy.random.set_state(states["numpy"])
    if "torch" in states:
        torch.set_rng_state(torch.tensor(states["torch"], dtype=torch.uint8, device="cpu"))


def _is_configured(logger: logging.Logger) -> bool:
    changed = logger.level or logger.handlers or logger.disabled or not logger.propagate
    return logger is logging.root or (bool(changed) and not logger.name.startswith(_NOT_THE_USERS))


def _describe_logger(logger: logging.Logger) -> _Logger:
    owner = getattr(sys.modules.get(logger.name.partition(".")[0]), "__file__", None)
    handlers = None
    if logger is logging.root or not (owner and is_library(owner)):
        handlers = [_describe_handler(handler) for handler in logger.handlers]
    name = "" if logger is logging.root else logger.name
    return _Logger(name, logger.level, logger.propagate, logger.disabled, handlers)


def _describe_handler(handler: logging.Handler) -> _Handler:
    destination: str | None = "stderr"  # also for kinds that cannot follow, so that no record is lost
    if isinstance(handler, logging.NullHandler):
        destination = None
    elif isinstance(handler, logging.FileHandler):
        destination = handler.baseFilename
    elif getattr(handler, "stream", None) in (sys.stdout, sys.__stdout__):
        destination = "stdout"
    try:
        pickled = cloudpickle.dumps((handler.formatter, handler.filters))
    except Exception:  # whatever the objects' own methods raise
        pickled = b""
    return _Handler(destination, handler.level, pickled)


def _rebuild(saved: _Handler) -> logging.Handler:
    handler: logging.Handler
    if saved.destination is None:
        handler = logging.NullHandler()
    elif os.path.isdir(os.path.dirname(saved.destination)):  # another host of a pod may lack it
        handler = logging.FileHandler(saved.destination, encoding="utf-8", delay=True)
    else:
        handler = logging.StreamHandler(sys.stdout if saved.destination == "stdout" else sys.stderr)
    handler.setLevel(saved.level)
    with contextlib.suppress(Exception):  # a record in the default format is better than none
        handler.formatter, handler.filters = pickle.loads(saved.pickled)
    return handler
