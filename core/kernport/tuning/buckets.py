"""Calls that are alike enough to share a tuning result."""

from collections.abc import Mapping
from typing import Any

from kernport.errors import TableError
from kernport.records import Launch, TensorInfo, dtype_name
from kernport.records.tensor import ALIGNMENT_BYTES
from kernport.tuning.sizes import next_power_of_two


def bucket_of(launch: Launch) -> dict[str, Any]:
    """The sizes, rounded up to powers of two, and the tensors' dtypes and layouts.

    Caches and exported tables store this, so its keys and their spelling are a file format.
    """
    infos = [info for info in launch.tensors.values() if info]
    return {
        **{name: next_power_of_two(size) for name, size in launch.sizes.items()},
        "dtype": _one_or_each([dtype_name(info.dtype) for info in infos]),
        "layout": _one_or_each(list(map(_layout, infos))),
    }


def is_in_bucket(launch: Launch, when: Mapping[str, Any]) -> bool:
    """Whether the call has every value that `when` names."""
    bucket = bucket_of(launch)
    if unknown := sorted(when.keys() - bucket.keys()):
        raise TableError(f"a table's `when` names {', '.join(unknown)}; choose from {', '.join(bucket)}")
    return all(
        bucket[key] == (next_power_of_two(value) if isinstance(value, int) else value)
        for key, value in when.items()
    )


def _one_or_each(values: list[str]) -> str:
    return values[0] if len(set(values)) == 1 else "/".join(values)


def _layout(info: TensorInfo) -> str:
    """Which axis is contiguous, and whether its runs can be moved as whole vectors."""
    axis = max((axis for axis, stride in enumerate(info.strides) if stride == 1), default=None)
    if axis is None:
        return "strided"
    steps = [info.shape[axis], *(stride for stride in info.strides if stride != 1)]
    aligned = info.aligned and all(step * info.dtype.itemsize % ALIGNMENT_BYTES == 0 for step in steps)
    return ("inner" if axis == len(info.strides) - 1 else f"axis{axis}") + ("" if aligned else "-unaligned")
