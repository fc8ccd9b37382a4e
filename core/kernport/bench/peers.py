"""The implementations that a benchmark compares. Liger and FlagGems are optional imports."""

import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from kernport.ops.catalog import find_operator
from kernport.runtime.scope import strict

Function = Callable[..., Any]
OURS = "kernport"


@contextmanager
def _kernport(op: str, args: tuple[Any, ...]) -> Iterator[Function | None]:
    with strict():  # the table shows our kernel's own time
        yield find_operator(op).function


@contextmanager
def _eager(op: str, args: tuple[Any, ...]) -> Iterator[Function | None]:
    # `torch.softmax` costs the host less than its wrapper in `torch.nn.functional`.
    yield getattr(torch, op, None) or find_operator(op).spec.reference


@contextmanager
def _compile(op: str, args: tuple[Any, ...]) -> Iterator[Function | None]:
    torch.compiler.reset()  # or the later shapes would hit the recompile limit and run eagerly
    yield torch.compile(find_operator(op).spec.reference, dynamic=False, fullgraph=True)


@contextmanager
def _liger(op: str, args: tuple[Any, ...]) -> Iterator[Function | None]:
    if op == "softmax" and args[1] in (-1, args[0].dim() - 1):
        from liger_kernel.ops.softmax import LigerSoftmaxFunction

        yield lambda input, dim: LigerSoftmaxFunction.apply(input)
    else:
        yield None


@contextmanager
def _flag_gems(op: str, args: tuple[Any, ...]) -> Iterator[Function | None]:
    import flag_gems

    with flag_gems.use_gems(include=[op, f"{op}_backward"]), _eager(op, args) as function:
        yield function if op in flag_gems.all_registered_ops() else None


IMPLEMENTATIONS: dict[str, Callable[[str, tuple[Any, ...]], AbstractContextManager[Function | None]]] = {
    OURS: _kernport,
    "eager": _eager,
    "compile": _compile,
    "liger": _liger,
    "flaggems": _flag_gems,
}
"""Each gives a function of the op's arguments, or None for a call that it does not have."""

_PACKAGES = {"liger": "liger_kernel", "flaggems": "flag_gems"}


def is_installed(name: str) -> bool:
    return name not in _PACKAGES or importlib.util.find_spec(_PACKAGES[name]) is not None


def versions() -> dict[str, str]:
    found = {}
    for package in ("torch", "triton", *_PACKAGES.values()):
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found
