"""A backend for the CPU whose timer says that the configs with two warps are the fastest."""

from contextlib import nullcontext

import kernport
from fakes import chip
from kernport.simulator.interpreter import load_in_interpreter

FASTEST = {"num_warps": 2}


class Clock:
    def __init__(self):
        self.timed, self.last, self.capturing, self.advantage = [], None, False, 0.5


clock = Clock()


class TimedRuntime(kernport.Runtime):
    def device_guard(self, index):
        return nullcontext()

    def is_capturing(self):
        return clock.capturing

    def device_time(self, call, repeats):
        assert not clock.capturing
        call()
        clock.timed.append(clock.last)
        return 1e-5 * (1 - clock.advantage * (FASTEST.items() <= clock.last.items()))


def load(runtime, index, binding):
    """Stands in for compiling and launching."""
    interpreted = load_in_interpreter(binding)

    def launch(*tensors):
        clock.last = {**binding.scalars, **binding.options}
        interpreted(*tensors)

    return launch


@kernport.hookimpl
def kernport_match_device(device):
    return chip(device_type="cpu") if device.type == "cpu" else None


@kernport.hookimpl
def kernport_runtime(profile):
    return TimedRuntime(profile)
