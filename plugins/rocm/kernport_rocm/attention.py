"""Attention on Radeons, whose WMMA wants each operand in both halves of a wave, and so in twice the VGPRs."""

from kernport import Launch
from kernport.kernels.attention import schedules
from kernport.kernels.attention.launches import padded_widths

_WIDEST_IN_TRAINING = 64


class _ShortSteps(schedules.Attention):
    def cannot(self, launch: Launch) -> str | None:
        if launch.tensors["stats"] and max(padded_widths(launch)) > _WIDEST_IN_TRAINING:
            return f"the gradients of heads over {_WIDEST_IN_TRAINING} do not fit a Radeon's VGPRs"
        return super().cannot(launch)

    def preferred(self, launch: Launch) -> tuple[int, int, int, int]:
        held, _, warps, _ = super().preferred(launch)
        return held, launch.least_tile, warps, 1


class Split(_ShortSteps, schedules.Split):
    pass


class Tiled(_ShortSteps, schedules.Tiled):
    pass


class Gradients(_ShortSteps, schedules.Gradients):
    pass
