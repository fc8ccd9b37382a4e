"""Spares a repeated call the interpreter, whose result depends only on the launch and on its memory."""

import ctypes
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch

from kernport.records import Runner, TensorInfo

_MOST_BYTES = 2**24
# Kernels may branch on an address's alignment, up to this.
_ALIGNMENT = 64
_thread = threading.local()

_Extent = tuple[int, int]


@contextmanager
def replaying() -> Iterator[None]:
    """A launch that finds every byte as it found them before only writes what it wrote then."""
    _thread.written = {}
    try:
        yield
    finally:
        _thread.written = None


def replayable(run: Runner) -> Runner:
    """`run` must be deterministic, and touch nothing but its CPU tensors."""

    def launch(*tensors: torch.Tensor | None) -> None:
        written = getattr(_thread, "written", None)
        infos = [(tensor.data_ptr(), TensorInfo.of(tensor)) for tensor in tensors if tensor is not None]
        extents = [(address, info.span * info.dtype.itemsize) for address, info in infos]
        if written is None or sum(size for _, size in extents) > _MOST_BYTES:
            run(*tensors)
            return
        before = _contents(extents)
        key = run, tuple(info for _, info in infos), _placement(extents), before
        if key not in written:
            run(*tensors)
            written[key] = _contents(extents)
            return
        for (address, size), old, new in zip(extents, before, written[key], strict=True):
            if new != old:
                ctypes.memmove(address, new, size)

    return launch


def _contents(extents: Sequence[_Extent]) -> tuple[bytes, ...]:
    """Past PyTorch, as a kernel goes: no mode sees it, and no version rises."""
    return tuple(ctypes.string_at(address, size) for address, size in extents)


def _placement(extents: Sequence[_Extent]) -> Hashable:
    """Each one's alignment, and where it begins inside any of the others."""
    return tuple(
        (
            address % _ALIGNMENT,
            *(address - start if 0 <= address - start < size else None for start, size in extents),
        )
        for address, _ in extents
    )
