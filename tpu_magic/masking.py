"""Keeps secrets out of what is stored or shared: by their values where those are known, and by their forms."""

import functools
import keyword
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, pairwise
from typing import Any

MASK = "[masked]"
_PASSWORD = r"pass(?:w(?:or)?d|phrase)|(?<![a-z])(?:pwd|pass)(?![a-z])"
_NAME = (
    rf"(?:(?<![bep][oa][sd]_)token(?!s|iz|_id|_type|_class)|secret|{_PASSWORD}|credential"
    r"|(?:api|access|private|[a-z][_-])key(?![a-z_])|auth(?!or))"
)
_NAMES = re.compile(_NAME, re.I)
_NAME_WORDS = "token secret pass pwd credential key auth"
# A shorter one is masked only where it stands beside its name.
SHORTEST = 6
_HEXADECIMAL = "a b c d e f"
_MOST_VALUES, _MOST_PARTS = 500, 500
_NO_SECRET = {*keyword.kwlist, *"true false none null str bytes Optional Any required [masked]".split()}
# Each captures the secret itself, and is tried only on text that has one of its words.
_FORMS = [
    (words.split(), re.compile(pattern, flags))
    for words, flags, pattern in (
        (
            "hf_ gh github_pat kgat wandb_v1 api_org",
            0,
            r"\b((?:hf|gh[pousr]|github_pat|KGAT|wandb_v1|api_org)_\w{12,})",
        ),
        ("sk- glpat- xox pypi-", 0, r"\b((?:sk|glpat|xox[abprs]|pypi)-[A-Za-z0-9_-]{12,})"),
        ("akia asia aiza ya29", 0, r"\b((?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|ya29\.[\w.-]{20,})"),
        ("eyj", 0, r"\b(eyJ[\w-]{8,4000}\.[\w-]{8,}\.[\w-]*)"),
        # Kaggle's and Weights & Biases' keys.
        (_HEXADECIMAL, 0, r"\b([0-9a-f]{32}(?:[0-9a-f]{8})?)\b"),
        ("-----begin", re.S, r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.{0,8000}?-----END)"),
        ("://", 0, r"://[^/\s:@]{0,100}:([^/\s@]{1,200})@"),
        ("bearer basic", re.I, r"\b(?:bearer|authorization: basic)\s+([\w.~+/=-]{8,})"),
        (_NAME_WORDS, re.I, rf"""{_NAME}\w{{0,30}}["']?\]?(?:: str)?\s*[:=]\s*[rbf]?(?:"([^"\n]+)"|'([^'\n]+)')"""),
        (_NAME_WORDS, re.I, rf"""(?:{_NAME}\w{{0,30}}["']\s*,|\bkey["']?\s*[:=])\s*["']([^"'\s]{{8,}})["']"""),
        (_NAME_WORDS, re.I, rf"""--[\w-]{{0,30}}{_NAME}[= ](?:"([^"\n]+)"|'([^'\n]+)'|([^\s"'-]\S*))"""),
        ("pass pwd", re.I, rf"""(?:{_PASSWORD})(?:: +|=(?=\S{{0,99}}\d))([^\s"'/][^\s"'()\[]*)(?<![,:])(?![^\s"',])"""),
        (
            f"{_NAME_WORDS} sig",
            re.I,
            rf"(?:{_NAME}\w{{0,30}}(?:\s*[:=]\s*| is | )|[?&](?:key|sig\w*)=)(?=[\w+/-]{{0,99}}\d)([\w+/-]{{12,}}=*)",
        ),
        ("login(", re.I, r"""\blogin\(\s*["']([^"'\s]{8,})["']"""),
    )
]


@functools.lru_cache(maxsize=4096)
def names_a_secret(name: str) -> bool:
    return bool(_NAMES.search(name))


def _is_worth_masking(value: str) -> bool:
    # A path to a file of credentials is no secret, and is useful in a traceback.
    is_a_path = value.startswith("/") and "\0" not in value and os.path.exists(value)
    return value not in _NO_SECRET and value.lower() not in ("true", "false") and not is_a_path


def parts_of(value: Any) -> dict[Any, Any]:
    """Returns the items of a dict, or the attributes of a settings object. None of the user's code runs."""
    if type(value) is not dict:
        is_settings = isinstance(value, type) or type(value).__name__.endswith(("Namespace", "Config", "Arguments"))
        is_settings |= hasattr(type(value), "__dataclass_fields__")
        value = getattr(value, "__dict__", {}) if is_settings else {}
    return dict(islice(value.items(), _MOST_PARTS))


def secret_values(named: Mapping[Any, Any]) -> Iterator[str]:
    """Yields the strings among these variables whose names suggest a secret. It does not look inside containers."""
    for name, value in list(named.items()):
        if type(value) in (str, bytes) and type(name) is str and len(value) < 10_000 and names_a_secret(name):
            if _is_worth_masking(text := as_text(value)):
                yield text.strip()


def as_text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")


def tokens_in(text: str) -> list[str]:
    """Returns the secrets that their form gives away, except bare hexadecimal numbers, which are mostly ids."""
    lower = text.lower()
    forms = (form for words, form in _FORMS if words != _HEXADECIMAL.split() and any(word in lower for word in words))
    found = (match[match.lastindex or 0] for form in forms for match in form.finditer(text))
    return list(filter(_is_worth_masking, found))


def secret_arguments(words: list[str]) -> Iterator[str]:
    """Yields the values of those command-line arguments whose names suggest a secret."""
    pairs = (word.split("=", 1) if "=" in word else (word, after) for word, after in pairwise([*words, ""]))
    return secret_values({name: value for name, value in pairs if not value.startswith("--") and len(name) < 60})


class Masker:
    """Masks secrets in text. It remembers each one that it recognises, and then masks that value everywhere."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._values: list[str] = []
        self.add(values)

    def __len__(self) -> int:
        return len(self._values)

    def add(self, values: Iterable[str]) -> None:
        # Also as `repr` and JSON escape it, as text or as bytes.
        forms = {
            form
            for value in values
            if len(value) >= SHORTEST
            for form in (value, repr(value)[1:-1], ascii(value)[1:-1], repr(value.encode(errors="replace"))[2:-1])
        }
        if (new := forms.difference(self._values)) and len(self._values) < _MOST_VALUES:
            self._values = sorted([*self._values, *islice(new, _MOST_VALUES)], key=len, reverse=True)

    def by_value(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, MASK)
        return text

    def __call__(self, text: str) -> str:
        found, text = list[str](), self.by_value(text)

        def hide(match: re.Match[str]) -> str:
            group = match.lastindex or 0
            if not _is_worth_masking(secret := match[group]) or MASK in secret:
                return match[0]
            found.append(secret)
            return match[0][: match.start(group) - match.start()] + MASK + match[0][match.end(group) - match.start() :]

        lower = text.lower()
        for words, form in _FORMS:
            text = form.sub(hide, text) if any(word in lower for word in words) else text
        self.add(found)
        return self.by_value(text) if found else text
