"""Attention on Hopper: the core's kernels, whose steps the copy engine reads through tensor descriptors.

That frees the registers and instructions of every address and bound, which pays for larger tiles.
"""

from dataclasses import replace

import torch

from kernport import Descriptor, Launch, TensorInfo
from kernport.kernels.attention.launches import mask_fills_tile, widest_head
from kernport.kernels.attention.schedules import Attention, Gradients, Split, Tiled
from kernport_cuda.hopper import old_triton


def _view(info: TensorInfo) -> TensorInfo:
    """A descriptor wants a stride even for a dim of one."""
    strides = [
        stride if size > 1 else info.strides[2] for size, stride in zip(info.shape, info.strides, strict=True)
    ]
    return replace(info, strides=(*strides[:-1], 1))


class _Described(Attention):
    def cannot(self, launch: Launch) -> str | None:
        read = [info for name in ("q", "k", "v", "dy") if (info := launch.tensors.get(name))]
        if not all(Descriptor.can_describe(_view(info)) for info in read):
            return "a tensor is broadcast, or its rows are not aligned"
        return old_triton() or super().cannot(launch)

    def source_layout(self, info: TensorInfo, rows: int, width: int) -> TensorInfo:
        return Descriptor.over(_view(info), 1, 1, rows, width)


class DescribedTiled(_Described, Tiled):
    def preferred_tile(self, launch: Launch) -> tuple[int, int, int, int]:
        """Two programs an SM, where they fit: one's softmax then hides under the other's products."""
        width, mask = widest_head(launch), launch.tensors["mask"]
        if width > 128:
            return 128, 64, 8, 2
        if self.tile_axes(launch)["BLOCK_M"] < 64:  # memory is the limit, and small programs fill one wave
            return 64, 64, 4, 2
        if width <= 64:
            return (64, 64, 4, 3) if mask else (64, 128, 4, 2)
        if not mask:
            return 64, 64, 4, 3
        # Small tiles skip more of what a mask hides, and a bias must be read whatever it holds.
        return (64, 64, 4, 2) if mask.dtype == torch.bool and mask_fills_tile(launch) else (128, 64, 8, 3)

    def cannot(self, launch: Launch) -> str | None:
        if Split().cannot(launch) is None:
            return "its few tiles are better split, and then memory is the limit"
        return super().cannot(launch)


class DescribedGradients(_Described, Gradients):
    def preferred_tile(self, launch: Launch) -> tuple[int, int, int, int]:
        width = widest_head(launch)
        if width > 128:
            return 128, 32, 8, 2
        if width <= 64:
            return 64, 64, 4, 3
        return 64, 32 if mask_fills_tile(launch) else 64, 4, 2  # the sums leave no room for more of a mask
