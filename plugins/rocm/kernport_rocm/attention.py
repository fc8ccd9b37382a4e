"""Attention on Radeons, whose WMMA wants each operand in both halves of a wave, and so in twice the VGPRs."""

from kernport import Launch
from kernport.kernels.attention.launches import widest_head
from kernport.kernels.attention.schedules import Attention
from kernport.kernels.attention.schedules import Gradients as PortableGradients
from kernport.kernels.attention.schedules import Split as PortableSplit
from kernport.kernels.attention.schedules import Tiled as PortableTiled

_WIDEST_IN_TRAINING = 64


class _ShortSteps(Attention):
    def cannot(self, launch: Launch) -> str | None:
        if launch.tensors["stats"] and widest_head(launch) > _WIDEST_IN_TRAINING:
            return f"the gradients of heads over {_WIDEST_IN_TRAINING} do not fit a Radeon's VGPRs"
        return super().cannot(launch)

    def preferred_tile(self, launch: Launch) -> tuple[int, int, int, int]:
        held, _, warps, _ = super().preferred_tile(launch)
        return held, launch.least_tile, warps, 1


class Split(_ShortSteps, PortableSplit):
    pass


class Tiled(_ShortSteps, PortableTiled):
    pass


class Gradients(_ShortSteps, PortableGradients):
    pass
