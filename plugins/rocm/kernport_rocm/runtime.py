"""How to drive ROCm's torch and Triton."""

import os
import re
from collections.abc import Mapping
from typing import Any

import torch

from kernport import Runtime

_SPIN_CYCLES = 2_000_000
_TF32_IS_OPT_IN = torch.__version__ < "2.10"  # torch's version compares by its numbers


class RocmRuntime(Runtime):
    direct_launch = compiles_in_threads = True

    def allows_tf32(self, kind: str) -> bool:
        """MIOpen ignores cuDNN's flag, and hipBLASLt needs a variable as well before torch 2.10."""
        if _TF32_IS_OPT_IN and os.environ.get("HIPBLASLT_ALLOW_TF32") != "1":
            return False
        return super().allows_tf32(kind)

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
