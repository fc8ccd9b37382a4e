"""Attributes that `patch` sets on one trainer, and `unpatch` takes back."""

from typing import Any

_RECORD = "_kernport_overrides"
_ABSENT = object()


def override(trainer: Any, name: str, value: Any) -> None:
    vars(trainer).setdefault(_RECORD, []).append((name, value, vars(trainer).get(name, _ABSENT)))
    vars(trainer)[name] = value


def is_overridden(trainer: Any) -> bool:
    return _RECORD in vars(trainer)


def undo_overrides(trainer: Any) -> None:
    """What other code has set since then stays."""
    for name, value, before in reversed(vars(trainer).pop(_RECORD, [])):
        if vars(trainer).get(name) is value:
            del vars(trainer)[name]
            vars(trainer).update({} if before is _ABSENT else {name: before})
