"""The direct launch path, with a stand-in for a compiled kernel, for what one GPU or none cannot show."""

from contextlib import contextmanager

import torch

from fakes import chip
from kernport import Runtime, TensorInfo
from kernport.launch.binding import Binding
from kernport.launch.launcher import load_on_device


class TwoDevices(Runtime):
    direct_launch = True
    current = 0

    def current_device(self):
        return self.current

    def current_stream(self, index):
        return f"stream {index}"

    @contextmanager
    def device_guard(self, index):
        outer, self.current = self.current, index
        yield
        self.current = outer


class Compiled:
    function, packed_metadata = "handle", "metadata"

    def __init__(self, runtime):
        self.runtime, self.events = runtime, []

    def warmup(self, *args, **kwargs):
        self.events.append(("compile", self.runtime.current))
        return self

    def __getitem__(self, grid):
        return None

    def run(self, *args):
        self.events.append(("launch", self.runtime.current, args[3], args[9:]))


def test_device_that_is_not_current_is_entered_to_compile_and_to_launch():
    runtime, x = TwoDevices(chip()), torch.zeros(4)
    function = Compiled(runtime)
    binding = Binding(
        function=function, grid=(1, 1, 1), tensors=[TensorInfo.of(x), None], scalars={"n": 4}, options={}
    )
    load_on_device(runtime, 1, binding)(x, None)
    assert function.events == [("compile", 1), ("launch", 1, "stream 1", (x.data_ptr(), None, 4))]
    assert runtime.current == 0
