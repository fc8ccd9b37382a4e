"""`copy_`, for a device whose own copy moves only contiguous bytes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernport.integrations.bare.forms import Call
from kernport.specs.catalog import core_operators
from kernport.specs.pointwise.layouts import is_dense
from kernport.specs.walks import REAL_DTYPES

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_route(move: Call) -> Call:
    """`move(dst, src, non_blocking)` is the device's own copy."""
    copy = core_operators()["copy"].function

    def on_device(dst: Tensor, src: Tensor) -> None:
        if dst.dtype == src.dtype and dst.dtype not in REAL_DTYPES:
            dst, src = _as_integers(dst), _as_integers(src)
        copy(dst, src, out=dst)

    def transfer(dst: Tensor, src: Tensor, non_blocking: bool) -> None:
        """The host's side takes the other's dtype and layout, and so casts and broadcasts."""
        if dst.is_cpu:
            src = src if is_dense(src) else src.contiguous()
            staged = dst if _are_alike(dst, src) else _empty_on_host(src)
            move(_flat(staged), _flat(src), non_blocking and staged is dst)
            if staged is not dst:
                dst.copy_(staged)
        elif not is_dense(dst) or src.numel() < dst.numel():
            on_device(dst, torch.empty(src.shape, dtype=dst.dtype, device=dst.device).copy_(src))
        else:
            staged = src if _are_alike(dst, src) else _empty_on_host(dst).copy_(src)
            move(_flat(dst), _flat(staged), non_blocking and staged is src)

    def copy_(dst: Tensor, src: Tensor | complex, non_blocking: bool = False) -> Tensor:
        if not isinstance(src, Tensor):
            return dst.fill_(src)
        if src.is_meta:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        if dst.shape != src.shape:
            src.expand(dst.shape)  # raises if it does not broadcast
        if not dst.numel():
            return dst
        if src.is_neg() or src.is_conj() or dst.is_neg() or dst.is_conj():
            return _copy_lazy(dst, src)
        if dst.is_cpu or src.is_cpu:
            transfer(dst, src, non_blocking)
        elif _are_alike(dst, src) and is_dense(dst) and abs(dst.data_ptr() - src.data_ptr()) >= dst.nbytes:
            move(_flat(dst), _flat(src), non_blocking)
        elif dst.device != src.device:
            on_device(dst, src.contiguous().to(dst.device))
        else:
            on_device(dst, src)
        return dst

    return copy_


def _are_alike(dst: Tensor, src: Tensor) -> bool:
    return (
        dst.dtype == src.dtype
        and dst.shape == src.shape
        and (dst.stride() == src.stride() or (dst.is_contiguous() and src.is_contiguous()))
    )


def _flat(dense: Tensor) -> Tensor:
    return dense if dense.is_contiguous() else dense.as_strided((dense.numel(),), (1,))


def _empty_on_host(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")


def _as_integers(tensor: Tensor) -> Tensor:
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_INTEGERS[real.itemsize])


def _copy_lazy(dst: Tensor, src: Tensor) -> Tensor:
    """Between views that are negated or conjugated only by a flag."""
    stored: Sequence[Tensor] = [x._neg_view() if x.is_neg() else x for x in (dst, src)]
    target, source = (x.conj() if x.is_conj() else x for x in stored)
    target.copy_(source)
    parts = torch.view_as_real(target) if target.is_complex() else target
    if dst.is_neg() != src.is_neg():
        parts.neg_()
    if dst.is_conj() != src.is_conj() and target.is_complex():
        parts[..., 1].neg_()
    return dst
