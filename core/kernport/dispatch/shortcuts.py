"""Recognizes a repeated call by PyTorch's C++ tensor guards, far sooner than Python builds a plan's key."""

import itertools
from collections.abc import Callable, Hashable

import torch
from torch._C._dynamo.guards import TensorGuards

from kernport.backends import caches
from kernport.backends.formats import format_reader
from kernport.launch.codegen import listed, numbered, unrolled
from kernport.planning import plan_cache
from kernport.records import Tensors

_MAX_SHORTCUTS = 4
_turns = itertools.cycle([False] * 60 + [True])  # a prime, so as not to fall in step with a model's layers


def add_shortcut(key: Hashable, tensors: Tensors, run: Callable[..., object], *, is_new: bool) -> None:
    """Any plan but one fresh from selection gets a shortcut only now and then.

    Calls with many shapes or scalars then do not keep building checks, and a decoding step's plan comes back
    after the prompts' plans have pushed it out.
    """
    if (is_new or next(_turns)) and (matches := _matcher(tensors)):
        others = plan_cache.shortcuts.get(key, ())[: _MAX_SHORTCUTS - 1]
        caches.keep(plan_cache.shortcuts, key, ((matches, run), *others))


def _matcher(tensors: Tensors) -> Callable[..., bool] | None:
    """Tells whether other tensors are like these in all but their values, `requires_grad` included."""
    present = [tensor for tensor in tensors if tensor is not None]
    # The guards know no alignment, and refuse a tensor that is given twice.
    if len(set(map(id, present))) < len(present) or not all(map(_is_aligned, present)):
        return None
    names, kinds = numbered("tensor", len(tensors)), numbered("kind", len(tensors))
    given = [name for name, tensor in zip(names, tensors, strict=True) if tensor is not None]
    telling = next((at for at, tensor in enumerate(tensors) if tensor is not None and tensor.dim()), None)
    # The guards come last, because they abort the process on a tensor that has no sizes or strides.
    conditions = [
        *(f"type({name}) is {kind}" for name, kind in zip(names, kinds, strict=True)),
        # Most calls of another size fail here, before the costly checks.
        *([] if telling is None else [f"{names[telling]}.numel() == numel"]),
        *(f"(address := {name}.data_ptr()) and not (address & 15 or {name}.is_nested)" for name in given),
        f"guards({listed(given)})",
    ]
    if read_formats := format_reader(present[0].device):
        conditions.append(f"read_formats(({listed(given)})) == formats")
    return unrolled(
        f"""
        def unrolled({listed(names)}):
            try:
                return {" and ".join(conditions)}
            except RuntimeError:  # no storage
                return False
        """,
        guards=TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None).check,
        numel=None if telling is None else tensors[telling].numel(),
        read_formats=read_formats,
        formats=read_formats and read_formats(present),
        **dict(zip(kinds, map(type, tensors), strict=True)),
    )


def _is_aligned(tensor: torch.Tensor) -> bool:
    address = tensor.data_ptr()
    return address != 0 and address % 16 == 0
