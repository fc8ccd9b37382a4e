"""Buckets: calls that are similar enough to share a tuning result."""

import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kernport.records import Launch, TensorInfo, dtype_name
from kernport.records.config import ConfigKey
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


def is_in_bucket(bucket: Mapping[str, Any], when: Mapping[str, Any]) -> bool:
    """Whether the bucket has every value that `when` names."""
    return all(
        bucket[key] == (_one_or_each(value.split("/")) if key in _STRING_KEYS else next_power_of_two(value))
        for key, value in when.items()
    )


def condition_fault(key: str, value: Any) -> str | None:
    """Why this part of a `when` can never match."""
    if key not in _STRING_KEYS:
        return ConfigKey().fault(f"when's {key}", value)
    is_valid, examples = _STRING_KEYS[key]
    if isinstance(value, str) and all(map(is_valid, value.split("/"))):
        return None
    return f"when's {key} must be such as {examples}, or several joined with /, not {reprlib.repr(value)}"


def _is_dtype(name: str) -> bool:
    dtype = vars(torch).get(name)
    return isinstance(dtype, torch.dtype) and dtype_name(dtype) == name


_STRING_KEYS: Mapping[str, tuple[Callable[[str], object], str]] = {
    "dtype": (_is_dtype, "float32 or bfloat16"),
    "layout": (
        re.compile(r"strided|(inner|axis\d+)(-unaligned)?").fullmatch,
        "inner, inner-unaligned, axis0 or strided",
    ),
}


def _one_or_each(values: list[str]) -> str:
    return values[0] if len(set(values)) == 1 else "/".join(values)


def _layout(info: TensorInfo) -> str:
    """Which axis is contiguous, and whether it is aligned for vectorized access."""
    axis = max((axis for axis, stride in enumerate(info.strides) if stride == 1), default=None)
    if axis is None:
        return "strided"
    steps = [info.shape[axis], *(stride for stride in info.strides if stride != 1)]
    aligned = info.aligned and all(step * info.dtype.itemsize % ALIGNMENT_BYTES == 0 for step in steps)
    return ("inner" if axis == len(info.strides) - 1 else f"axis{axis}") + ("" if aligned else "-unaligned")
