"""ROCm's plumbing."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from kernport import Runtime

_SPIN_CYCLES = 2_000_000


class RocmRuntime(Runtime):
    direct_launch = True

    def compile_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("hip", self.profile.arch, self.profile.warp_size)

    def resources(self, binary: Any) -> Mapping[str, int]:
        usage = dict(re.findall(r"\.(vgpr_count|private_segment_fixed_size):\s+(\d+)", binary.asm["amdgcn"]))
        return {
            **super().resources(binary),
            "registers": int(usage["vgpr_count"]),
            "spilled_bytes": int(usage["private_segment_fixed_size"]),
        }

    def stall(self) -> None:
        torch.cuda._sleep(_SPIN_CYCLES)
