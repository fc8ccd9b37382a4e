"""Tells a typo from a different name."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import lru_cache

_MAX_EDITS = 2
_MIN_SIMILARITY = 0.75


def meant_by(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is a misspelling of."""
    return next((other for other in known if name != other and _is_typo(name, other)), None)


@lru_cache(maxsize=4096)
def _is_typo(name: str, other: str) -> bool:
    """They differ in case, separators, the order of their words, or a letter or two."""
    words, others = (re.findall("[^\\W_]+", text.lower()) for text in (name, other))
    matcher = SequenceMatcher(None, "".join(words), "".join(others))
    edits = sum(max(b - a, d - c) for kind, a, b, c, d in matcher.get_opcodes() if kind != "equal")
    return sorted(words) == sorted(others) or (edits <= _MAX_EDITS and matcher.ratio() >= _MIN_SIMILARITY)
