"""Temporary changes to other packages' modules and classes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def restored(*namespaces: Any) -> Iterator[None]:
    """Undo whatever is set on these modules, classes or objects meanwhile, by whomever."""
    snapshots = [(namespace, dict(vars(namespace))) for namespace in namespaces]
    try:
        yield
    finally:
        for namespace, before in snapshots:
            for name, value in list(vars(namespace).items()):
                original = before.get(name, _ABSENT)
                if original is _ABSENT:
                    delattr(namespace, name)
                elif original is not value:
                    setattr(namespace, name, original)
