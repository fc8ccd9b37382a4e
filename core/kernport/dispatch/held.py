"""A warm path for a caller that repeats one call on a long list of its own tensors, as an optimizer does."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch.autograd.graph import increment_version

from kernport.backends import caches
from kernport.backends.formats import format_reader
from kernport.backends.scope import current_token
from kernport.dispatch.execution import Run, find_run, unaddressable
from kernport.dispatch.interception import is_eager, is_intercepted
from kernport.dispatch.operator import Operator
from kernport.planning.plan_cache import Settled
from kernport.records import Options, Tensors
from kernport.records.tensor import ALIGNMENT_BYTES

_address_of = torch.Tensor.data_ptr
_epoch = caches.new_cache()
"""Its one entry is new whenever the plans have been dropped."""


class HeldCall:
    """Holds the last call's plan, but none of its tensors. It reads each address once, for check and launch.

    It is for an op that has no backward and whose results nobody needs. The caller vouches that no tensor has
    become nested since the last call, because the guards abort on one.
    """

    def __init__(self, operator: Operator[..., Any]) -> None:
        self._operator = operator
        self._key: object = None

    def __call__(self, singles: Tensors, listed: Tensors, options: Options, written: Sequence[Any]) -> None:
        """The stage's leading tensors and its list. Only the versions of the `written` ones need to rise."""
        if self.repeat(singles, listed, options, written):
            return
        token, tensors, spec, self._key = current_token(), (*singles, *listed), self._operator.spec, None
        present = (*listed, *(tensor for tensor in singles if tensor is not None))
        if not is_eager(tensors) or unaddressable(list(present)) or format_reader(present[0].device):
            self._operator.call_staged(token, tensors, options)
            return
        run = find_run(spec, spec.forward, token, tensors, options, shortcut=None, wrap=self._hold)
        self._guards = TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self._addresses = tuple(map(_address_of, present))
        self._alignments, self._key = _alignments(self._addresses), _key_of(singles, listed, options)
        increment_version(written)
        run(*tensors)

    def repeat(self, singles: Tensors, listed: Tensors, options: Options, written: Sequence[Any]) -> bool:
        """Makes the call only if the held plan is its own, and tells whether it did."""
        if _key_of(singles, listed, options) != self._key or is_intercepted():
            return False
        present = listed + tuple([tensor for tensor in singles if tensor is not None])
        try:
            addresses = tuple(map(_address_of, present))
        except (RuntimeError, TypeError):  # no storage, or no tensor
            return False
        if addresses != self._addresses:
            if _alignments(addresses) != self._alignments:
                return False
            self._addresses = addresses
        if not self._guards(*present):
            return False
        increment_version(written)
        self._run(*singles + (self._addresses[: len(listed)] if self._takes_addresses else listed))
        return True

    def _hold(self, settled: Settled) -> Run:
        self._run, self._takes_addresses = settled.run, settled.takes_addresses
        return settled.run


def _key_of(singles: Tensors, listed: Tensors, options: Options) -> object:
    absent = [tensor is None for tensor in singles]
    return current_token(), options, absent, len(listed), _epoch.get(0) or _epoch.setdefault(0, object())


def _alignments(addresses: tuple[int, ...]) -> list[int | None] | None:
    """None where all are aligned, which is found sooner."""
    if all(addresses) and math.gcd(*addresses) % ALIGNMENT_BYTES == 0:
        return None
    return [address % ALIGNMENT_BYTES if address else None for address in addresses]
