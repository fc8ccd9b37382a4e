"""For a lowering whose ATen op is one stage of an op, such as its backward."""

from typing import Any

from kernport.backends.scope import current_token
from kernport.dispatch.execution import execute
from kernport.records import Options, Tensors
from kernport.specs.catalog import built_in


def run_forward(op: str, tensors: Tensors, options: Options) -> Any:
    """All of the stage's outputs, with those that it keeps for the backward."""
    spec = built_in[op].spec
    return execute(spec, spec.forward, current_token(), tensors, options)


def run_backward(op: str, tensors: Tensors, options: Options) -> Any:
    spec = built_in[op].spec
    assert spec.backward
    return execute(spec, spec.backward, current_token(), tensors, options)
