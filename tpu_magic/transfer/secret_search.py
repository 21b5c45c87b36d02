"""Finds the secrets among variables, however deep they lie. No code of the user's runs."""

import contextlib
import functools
import re
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from tpu_magic.masking import as_text, names_a_secret, secret_values, tokens_in
from tpu_magic.transfer.models import ATOMS, is_machinery
from tpu_magic.transfer.places import LONGEST, is_own, is_own_module, places_of_a_function

# By value: where it was found, such as `CFG.hf_token`.
Secrets = dict[str, str]
IN_THE_CODE = "a token in the code"
_MOST_OBJECTS, _DEEPEST, _LONGEST_TEXT = 10_000, 8, 2_000
_FETCHED = re.compile(r"(\w+)\s*(?::\s*str\s*)?=[^=\n]*\b(?:get_secret|userdata\.get|getpass)\(")
_TOKEN = re.compile(
    r"(hf_|gh[pousr]_|github_pat_|KGAT_|wandb_v1_|sk-|glpat-|xox.-|AKIA|AIza|ya29\.|eyJ)\S+\s*|.*://.*@"
)


def find_secrets(variables: Mapping[Any, Any], sources: list[str]) -> Secrets:
    """Finds secrets by their names, by their forms, and by the calls in `sources` that have fetched them."""
    found = {token: IN_THE_CODE for source in sources for token in _tokens_in(source)}
    fetched = {name for source in sources for name in _fetched_in(source)}
    pending = deque((name, name, value, 0) for name, value in list(variables.items()) if _is_searched(name))
    seen: dict[int, Any] = {}
    while pending:
        path, name, value, depth = pending.popleft()
        if type(value) in (str, bytes):
            for secret in _secrets_in("secret" if name in fetched else name, value):
                found[secret] = path if found.get(secret, IN_THE_CODE) == IN_THE_CODE else found[secret]
        elif id(value) not in seen and depth < _DEEPEST and len(seen) < _MOST_OBJECTS:
            seen[id(value)] = value
            with contextlib.suppress(AttributeError, RuntimeError):  # an odd native type, or another thread's change
                for key, part in _parts(value):
                    if type(part) in (str, bytes) or type(part) not in ATOMS:
                        pending.append((f"{path}.{key}" if key else path, key or name, part, depth + 1))
    return found


def _is_searched(name: Any) -> bool:
    return type(name) is str and not name.startswith("__")


@functools.lru_cache(maxsize=1024)
def _tokens_in(source: str) -> list[str]:
    return tokens_in(source)


@functools.lru_cache(maxsize=1024)
def _fetched_in(source: str) -> list[str]:
    return _FETCHED.findall(source) if "get" in source else []


def _secrets_in(name: str, value: str | bytes) -> list[str]:
    if names_a_secret(name):
        return list(secret_values({name: value}))
    return tokens_in(text) if len(value) < _LONGEST_TEXT and _TOKEN.match(text := as_text(value)) else []


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yields what the value holds, each part with its name or ""."""
    kind = type(value)
    if is_machinery(value):
        return
    if issubclass(kind, dict):
        items = list(islice(dict.items(value), LONGEST))
        yield from ((key if type(key) is str and len(key) < 60 else "", item) for key, item in items)
    elif issubclass(kind, tuple) and type(fields := getattr(kind, "_fields", None)) is tuple:
        yield from zip(fields, tuple.__iter__(value), strict=False)
    elif kind in (list, tuple, set):
        yield from (("", item) for item in list(islice(value, LONGEST)))
    elif kind is FunctionType:
        yield from ((place.name, place.get()) for place in places_of_a_function(value, with_globals=False))
    elif kind is functools.partial:
        yield from (("", value.func), ("", value.args), ("", value.keywords))
    elif kind in (MethodType, staticmethod, classmethod):
        yield "", value.__func__
    if issubclass(kind, type | ModuleType):
        own = is_own(value) if issubclass(kind, type) else kind is ModuleType and is_own_module(value)
        yield from ((name, item) for name, item in list(vars(value).items()) if own and _is_searched(name))
    elif kind not in (dict, list, tuple, FunctionType, CodeType):
        yield from _attributes(value)


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind.__dictoffset__:
        attributes = object.__getattribute__(value, "__dict__")  # a proxy must not be asked
        yield from (
            (name, item) for name, item in list(attributes.items()) if type(name) is str and not _is_empty(item)
        )
    if kind.__module__ == "__main__":
        yield from (("", base) for base in kind.__mro__[:-1])
        for name, slot in vars(kind).items():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    yield name, slot.__get__(value)


def _is_empty(value: Any) -> bool:
    """Says whether the value is an empty dict or set, of which each layer of a model has a dozen."""
    return type(value) in (dict, OrderedDict, set) and not value
