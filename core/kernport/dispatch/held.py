"""A warm path for a caller that repeats one call on a long list of its own tensors, as an optimizer does."""

import math
from collections.abc import Callable, Sequence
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


class HeldCall:
    """Holds the last call's plan, but none of its tensors. It reads each address once, for check and launch.

    It is for an op that has no backward. The caller vouches that no tensor has become nested since the last
    call, because the guards abort on one.
    """

    def __init__(self, operator: Operator[..., Any]) -> None:
        self._operator = operator
        self._key: object = None
        self._alignments: list[int | None] | None = None

    def __call__(self, singles: Tensors, listed: Tensors, options: Options, written: Sequence[Any]) -> Any:
        """The stage's leading tensors and its list. Only the versions of the `written` ones need to rise."""
        token, present = current_token(), [tensor for tensor in singles if tensor is not None]
        key = (
            token,
            options,
            [tensor is None for tensor in singles],
            len(listed),
            _epoch.setdefault(0, object()),
        )
        if key == self._key and not is_intercepted():
            try:
                addresses = tuple(map(_address_of, (*present, *listed)))
            except (RuntimeError, TypeError):  # no storage, or no tensor
                addresses = ()
            if addresses and _alignments(addresses) == self._alignments and self._guards(*present, *listed):
                increment_version(written)
                return self._run(*singles, *(addresses[len(present) :] if self._takes_addresses else listed))

        self._key, tensors, spec = None, (*singles, *listed), self._operator.spec
        present += listed
        if not is_eager(tensors) or unaddressable(present) or format_reader(present[0].device):
            return self._operator.call_staged(token, tensors, options)
        run = find_run(spec, spec.forward, token, tensors, options, shortcut=None, wrap=self._hold)
        self._guards: Callable[..., bool] = TensorGuards(
            *present, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        self._alignments, self._key = _alignments(tuple(map(_address_of, present))), key
        increment_version(written)
        return run(*tensors)

    def _hold(self, settled: Settled) -> Run:
        self._run, self._takes_addresses = settled.run, settled.takes_addresses
        return settled.run


def _alignments(addresses: tuple[int, ...]) -> list[int | None] | None:
    """None where all are aligned, which is found sooner."""
    if all(addresses) and math.gcd(*addresses) % ALIGNMENT_BYTES == 0:
        return None
    return [address % ALIGNMENT_BYTES if address else None for address in addresses]
