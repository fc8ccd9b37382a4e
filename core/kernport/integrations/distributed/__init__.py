"""Runs ops on DTensors, each rank on its own shard."""

import sys
from typing import Any

from kernport.dispatch.operator import Operator
from kernport.records import Options, Tensors


def call_on_shards(operator: Operator[..., Any], token: str, tensors: Tensors, options: Options) -> Any:
    """`NotImplemented` leaves the call to the reference, which DTensor shards by its own rules."""
    if "torch.distributed.tensor" not in sys.modules:  # slow to import, and then there is no DTensor
        return NotImplemented
    from kernport.integrations.distributed import cross_entropy, rows, token_logprobs

    if operator.spec.name in rows.ROW_DIMS:
        return rows.call(operator, token, tensors, options)
    if operator.spec.name in cross_entropy.OPS:
        return cross_entropy.call(operator, token, tensors, options)
    if operator.spec.name == "token_logprobs":
        return token_logprobs.call(operator, token, tensors, options)
    return NotImplemented
