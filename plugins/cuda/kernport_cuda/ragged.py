"""TMA descriptors for rows that are split into groups or sequences."""

from dataclasses import replace

from kernport import Descriptor, TensorInfo
from kernport.kernels.attention.addressing import RAGGED_ROWS


def ragged_descriptor(parts: TensorInfo, *block: int) -> Descriptor:
    """[parts, rows, columns] as a window of 2^30 rows that slides, and ends where a group does.

    The dims are a constant, the group's end, the part, the row in the window and the column. The first one's
    coordinate of 2^30 wraps the address around, to 2^30 rows before that end.
    """
    (n_parts, _, columns), (part_stride, stride, _), window = parts.shape, parts.strides, RAGGED_ROWS.value
    shape = window + 1, window + 1, n_parts, window, columns
    strides = 2**34 - stride, stride, part_stride if n_parts > 1 else stride, stride, 1
    return Descriptor.over(replace(parts, shape=shape, strides=strides), 1, 1, 1, *block)
