"""Runs a recognised rotation on the kernels, for the calls whose shapes and dtypes they have."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernport.ops import rope, rotary_embedding
from kernport.specs.common import is_autocast, is_floating

Rotated = tuple[Tensor, ...] | None


class Form(NamedTuple):
    pairs: str
    per_pair: bool
    sin_first: bool = False
    clockwise: bool = False
    is_partial: bool = False
    """Whether the code takes tables that cover only a part of a head."""
    at_end: bool = False
    ranks: tuple[int, ...] = (3, 4)
    contiguous: bool = False
    keeps_dtype: bool = False


def is_plain(form: Form, n_inputs: int) -> bool:
    return (
        form.pairs == "halves" and n_inputs == 2 and not (form.per_pair or form.is_partial or form.contiguous)
    )


def has_dtypes(form: Form, inputs: Sequence[Tensor], tables: Sequence[Tensor]) -> bool:
    """The kernels keep the input's dtype. Under autocast, attention would cast a wider result back."""
    q, table = inputs[0], tables[0]
    if not (is_floating(q) and (dtype := q.dtype) == inputs[-1].dtype):
        return False
    if len(tables) == 1:
        return isinstance(table, Tensor) and table.is_complex() and form.keeps_dtype
    return is_floating(*tables) and (
        table.dtype == dtype
        or form.keeps_dtype
        or torch.promote_types(dtype, table.dtype) == dtype
        or is_autocast(q)
    )


def rotate_broadcast(form: Form, inputs: Sequence[Tensor], tables: Sequence[Tensor]) -> Rotated:
    """For tables that broadcast over the heads, wherever that dim is."""
    rank, shape = inputs[0].dim(), tables[0].shape
    if not (
        rank in form.ranks
        and inputs[-1].dim() == rank
        and 2 <= len(shape) <= rank
        and shape == tables[-1].shape
    ):
        return None
    batch, first, second, width = *(1,) * (4 - len(shape)), *shape
    inputs = inputs if rank == 4 else [x[None] for x in inputs]
    heads_first = first == 1 and second == inputs[0].shape[2] and second == inputs[-1].shape[2]
    if not (heads_first or second == 1):
        return None
    tables = [table.reshape(batch, first * second, width) for table in tables]
    results = rotate(
        form, inputs if heads_first else [x.transpose(1, 2) for x in inputs], tables, heads_first
    )
    if results is None:
        return None
    finished = [x if heads_first else x.transpose(1, 2) for x in results]
    finished = [x if rank == 4 else x.squeeze(0) for x in finished]
    return tuple([x.contiguous() if form.contiguous else x for x in finished])


def rotate(form: Form, inputs: Sequence[Tensor], tables: Sequence[Tensor], is_final: bool = True) -> Rotated:
    """For [batch, heads, tokens, head size] and [batch or 1, tokens, width]. Other shapes give None.

    `is_final` says that the caller gets the results in this order of dims.
    """
    q, k, cos, sin = inputs[0], inputs[-1], tables[0], tables[-1]
    q_shape, k_shape, shape = q.shape, k.shape, cos.shape
    if len(q_shape) != 4 or len(k_shape) != 4 or len(shape) != 3 or shape != sin.shape:
        return None
    (batch, _, tokens, size), rotated = q_shape, shape[2] * (1 + form.per_pair)
    if (
        (k_shape[0], k_shape[2], k_shape[3], shape[1]) != (batch, tokens, size, tokens)
        or not (shape[0] == 1 or shape[0] == batch)
        or not (rotated == size or (form.is_partial and 0 < rotated < size))
        or rotated % 2
    ):
        return None
    if form.at_end and rotated < size:
        kept, ends = zip(*(x.split([size - rotated, rotated], -1) for x in inputs), strict=True)
        return tuple(
            [torch.cat(both, -1) for both in zip(kept, rotate(form, ends, tables) or (), strict=True)]
        )
    if len(tables) == 1:
        cos, sin = cos.real, cos.imag
    elif form.sin_first:
        cos, sin = sin, cos
    sin = -sin if form.clockwise else sin
    if is_plain(form, len(inputs)):
        return rope(q, k, cos, sin)
    keys, contiguous = k if len(inputs) == 2 else None, form.contiguous and is_final
    return rotary_embedding(
        q, keys, cos, sin, pairs=form.pairs, per_pair=form.per_pair, contiguous=contiguous
    )
