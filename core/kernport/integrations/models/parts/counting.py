"""Counts a batch's targets before the model's forward, so that dropping the ignored stalls nothing."""

from typing import Any

from torch import Tensor

from kernport.backends.device_runtime import runtime_of
from kernport.specs.linear_losses.ignored import KEPT_MULTIPLE, can_count

_IGNORED = -100


class TargetCount:
    """The count travels to the host while the device runs the layers."""

    def __init__(self, labels: Tensor, event: Any) -> None:
        self._labels, self._version, self._event = labels, labels._version, event
        self._count = (labels != _IGNORED).sum().to("cpu", non_blocking=True)
        if event is not None:
            event.record()

    def bound_for(self, labels: Any, ignore_index: Any) -> int | None:
        """None unless these are the labels that were counted, unchanged."""
        if not (labels is self._labels and labels._version == self._version and ignore_index == _IGNORED):
            return None
        if self._event is not None:
            self._event.synchronize()
        return int(self._count)


def count_ahead(labels: Any) -> TargetCount | None:
    if (
        not (isinstance(labels, Tensor) and can_count(labels) and labels.numel() > KEPT_MULTIPLE)
        or labels.is_inference()
    ):
        return None
    if labels.is_cpu:
        return TargetCount(labels, None)
    runtime = runtime_of(labels.device)
    if runtime is None or not (runtime.has_operator_library and hasattr(runtime.module, "Event")):
        return None
    with runtime.device_guard(labels.device.index):
        return TargetCount(labels, runtime.module.Event())
