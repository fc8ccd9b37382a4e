"""What squared_relu is, whoever runs it. The forward hands its backward the input."""

import math

from torch import Tensor

import kernport
from kernport import Backward, ErrorSample, OpSpec, Problem, Sample, Stage, TensorInfo


def squared_relu(input: Tensor) -> Tensor:
    """`relu(input) ** 2`."""
    return input.relu().square().contiguous()


def _gradient(upstream: Tensor, input: Tensor) -> Tensor:
    return (2 * input.relu() * upstream).contiguous()


def _flat_problem(**inputs: Tensor) -> Problem:
    """The kernels see flat tensors, so the runtime copies any input that is not contiguous."""
    x = inputs["x"]
    copied = tuple(name for name, tensor in inputs.items() if not tensor.is_contiguous())
    result = TensorInfo.dense(x.shape, x.dtype)
    infos = {name: result if name in copied else TensorInfo.of(tensor) for name, tensor in inputs.items()}
    return Problem(
        sizes={"count": x.numel()}, tensors={**infos, "out": result}, outputs=(result,), copied=copied
    )


SPEC = OpSpec(
    name="squared_relu",
    reference=squared_relu,
    arguments=lambda input: ((input,), ()) if isinstance(input, Tensor) else "the input is no tensor",
    forward=Stage(
        schema="(Tensor input) -> Tensor", reference=squared_relu, describe=lambda x: _flat_problem(x=x)
    ),
    backward=Backward(
        schema="(Tensor upstream, Tensor input) -> Tensor",
        reference=_gradient,
        describe=lambda dy, x: _flat_problem(dy=dy, x=x),
        save=lambda tensors, options, outputs, needs_grad: (tensors, ()),
    ),
    kernels=kernport.kernel_family(["squared_relu"], flat="kernport_new_op.kernel:Flat"),
    samples=[
        Sample(name="no elements", arguments=lambda make: (make(0, 8),)),
        Sample(name="odd count", arguments=lambda make: (make(5, 1027),), upstream="broadcast"),
        Sample(name="transposed", arguments=lambda make: (make(70, 33).t(),)),
        Sample(name="storage offset", arguments=lambda make: (make(641)[1:],)),
        Sample(name="special values", arguments=lambda make: (make().new_tensor([math.nan, -math.inf, 0]),)),
    ],
    error_samples=[ErrorSample(name="a list", arguments=lambda make: ([1.0],))],
    benchmarks=[kernport.Benchmark(shape=(8192, 16384))],
    traffic=lambda input: (2 * input.nbytes, 3 * input.nbytes),
)
