"""Attention on Radeons. WMMA duplicates each operand in both halves of a wave, which doubles its VGPRs."""

from kernport import Launch
from kernport.kernels.attention import varlen
from kernport.kernels.attention.launches import max_head_dim
from kernport.kernels.attention.schedules import Attention, Tile
from kernport.kernels.attention.schedules import Split as PortableSplit
from kernport.kernels.attention.schedules import Tiled as PortableTiled
from kernport.kernels.attention.schedules import TiledBackward as PortableBackward

_MAX_TRAINING_HEAD_DIM = 64


class _Wmma(Attention):
    def cannot(self, launch: Launch) -> str | None:
        if launch.tensors["stats"] and max_head_dim(launch) > _MAX_TRAINING_HEAD_DIM:
            return f"the gradients of head dims over {_MAX_TRAINING_HEAD_DIM} do not fit a Radeon's VGPRs"
        return super().cannot(launch)

    def preferred_tile(self, launch: Launch) -> Tile:
        return super().preferred_tile(launch)._replace(block_n=launch.least_tile, num_stages=1)


class Split(_Wmma, PortableSplit):
    pass


class Tiled(_Wmma, PortableTiled):
    pass


class TiledBackward(_Wmma, PortableBackward):
    pass


class VarlenTiled(_Wmma, varlen.VarlenTiled):
    pass


class VarlenBackward(_Wmma, varlen.VarlenBackward):
    pass
