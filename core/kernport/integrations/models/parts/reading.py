"""What a patched model knows of its caller: whether that reads the logits, and so what a call returns."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

_ATTRIBUTE = "_kernport_reading"


class Reading(NamedTuple):
    may_read: bool = False
    """If so, a call that computes no logits returns lazy ones instead of None."""
    in_evaluation: bool = False
    """Whether an evaluation computes no logits either."""
    without_labels: bool = False
    """Nor a call without labels."""


UNREAD, MAY_READ = Reading(), Reading(may_read=True)


def reading_of(model: torch.nn.Module) -> Reading:
    return getattr(model, _ATTRIBUTE, UNREAD)


def set_reading(models: Iterable[torch.nn.Module], reading: Reading) -> None:
    """It is an attribute, so copies have it and torch.compile guards it."""
    for model in models:
        vars(model)[_ATTRIBUTE] = reading


def forget_reading(model: torch.nn.Module) -> None:
    vars(model).pop(_ATTRIBUTE, None)


@contextmanager
def reading_for_now(models: list[torch.nn.Module], reading: Reading) -> Iterator[None]:
    before = [*map(reading_of, models)]
    set_reading(models, reading)
    try:
        yield
    finally:
        for model, each in zip(models, before, strict=True):
            set_reading([model], each)
