"""One small softmax forward, with faults to switch on."""

import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from kernport import Config, Footprint, Schedule, TensorInfo, next_power_of_two


@triton.jit
def _softmax(x_ptr, y_ptr, width, row_stride, BLOCK_N: tl.constexpr, FAULT: tl.constexpr):
    cols = tl.arange(0, BLOCK_N)
    at = tl.program_id(0) * row_stride + cols
    x = tl.load(x_ptr + at, cols < width + (FAULT == "ReadsTooFar"), float("-inf")).to(tl.float32)
    if FAULT == "OverwritesInput":
        tl.store(x_ptr + at, x - 1, cols < width)
    terms = tl.exp(x - tl.max(x, 0))
    total = tl.sum(terms, 0)
    if FAULT == "RoundsTheSum":
        total = total.to(tl.float16).to(tl.float32)
    written = width + (FAULT == "WritesTooFar") - (FAULT == "SkipsAColumn")
    tl.store(y_ptr + tl.program_id(0) * width + cols, terms / total, cols < written)


class Sound(Schedule):
    def cannot(self, launch):
        x = launch.tensor("x")
        if x.strides[2] != 1 or x.shape[0] > 1 or x.shape[1] > 64 or x.shape[2] > 4096:
            return "only a few contiguous rows"
        return None if len(set(launch.dtypes)) == 1 else "only one dtype"

    def configs(self, launch):
        return [Config(meta={"BYTES": 1024})]

    def tile(self, launch, config):
        return (next_power_of_two(launch.sizes["width"]),)

    def footprint(self, launch, config):
        return Footprint(held=config.meta["BYTES"])

    def prepare(self, launch, config, bind):
        return bind(
            _softmax,
            self.grid(launch),
            self.tensors(launch),
            width=launch.sizes["width"],
            row_stride=launch.tensor("x").strides[1],
            BLOCK_N=2 * self.tile(launch, config)[0],
            FAULT=type(self).__name__,
        )

    def grid(self, launch):
        return (launch.sizes["rows"],)

    def tensors(self, launch):
        return list(launch.tensors.values())


class ReadsTooFar(Sound):
    pass


class WritesTooFar(Sound):
    pass


class SkipsAColumn(Sound):
    pass


class OverwritesInput(Sound):
    pass


class RoundsTheSum(Sound):
    pass


class BindsAnAlignedInput(Sound):
    def tensors(self, launch):
        return [TensorInfo.dense(info.shape, info.dtype) for info in launch.tensors.values()]


class RejectedByTheCompiler(Sound):
    def prepare(self, launch, config, bind):
        if config.meta["BYTES"] > 100:
            raise OutOfResources(config.meta["BYTES"], 100, "shared memory")
        return super().prepare(launch, config, bind)


class FailsToCompile(Sound):
    def prepare(self, launch, config, bind):
        raise ValueError("bad IR")
