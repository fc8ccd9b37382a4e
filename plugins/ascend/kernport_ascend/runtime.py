"""How to drive Ascend's torch and Triton."""

from collections.abc import Mapping
from typing import Any

import torch

from kernport import Runtime
from kernport_ascend import planner

# ACL's numbers. NCHW, NHWC, ND and NCDHW are the formats that torch_npu itself reads by strides.
_STRIDED_FORMATS = (0, 1, 2, 30)
_FORMAT_NAMES = {3: "NC1HWC0", 4: "FRACTAL_Z", 29: "FRACTAL_NZ"}


class AscendRuntime(Runtime):
    def allows_tf32(self, kind: str) -> bool:
        """Its switches are for HF32, another format, which no kernel uses."""
        return False

    def internal_format(self, tensor: torch.Tensor) -> str | None:
        import torch_npu

        number = int(torch_npu.get_npu_format(tensor))
        return None if number in _STRIDED_FORMATS else _FORMAT_NAMES.get(number, f"ACL format {number}")

    def launch_options(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Its JIT prints a warning for `num_warps`, `num_stages` and `enable_fp_fusion`."""
        return {"multibuffer": options.get("num_stages", 1) > 1}

    def does_not_fit(self, error: Exception) -> bool:
        # An overflow comes as the `MLIRCompilationError` of any other fault, so only its text tells.
        return planner.OVERFLOW in str(error) or super().does_not_fit(error)

    def compile_target(self) -> Any:
        if not planner.is_installed():
            return None
        from triton.backends.compiler import GPUTarget

        return GPUTarget("npu", self.profile.arch, 0)

    def compile(self, source: Any, options: Mapping[str, Any]) -> int:
        return planner.plan_buffer(source, self.compile_target(), options)

    def resources(self, binary: int) -> Mapping[str, int]:
        return {"on_chip_bytes": binary}
