"""Cambricon's plumbing."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from kernport import Runtime


class MluRuntime(Runtime):
    def allows_tf32(self, kind: str) -> bool:
        backends: Any = torch.backends
        if not hasattr(backends, "cnnl"):  # planned without torch_mlu, so as with its defaults
            return kind == "conv" or super().allows_tf32(kind)
        return bool((backends.cnnl if kind == "conv" else backends.mlu.matmul).allow_tf32)

    def without_tf32(self) -> AbstractContextManager[Any]:
        backends: Any = torch.backends
        context: AbstractContextManager[Any] = backends.cnnl.flags(allow_tf32=False)
        return context
