"""GEMM on AMD GPUs: tiles remapped by chiplet (XCD), and shaped for MFMA and 64 KiB of LDS."""

from dataclasses import replace
from typing import Any

from kernport import Config, Launch, clamp_to_power_of_two
from kernport.kernels.matmul.tiled import Tiled
from kernport_rocm.devices import count_chiplets


class Chiplets(Tiled):
    """It takes any call."""

    def max_tile_elements(self, launch: Launch) -> int:
        # A lane has at most 256 VGPRs, which must also stage the next operands on their way to LDS.
        return min(super().max_tile_elements(launch), 512 * launch.profile.warp_size)

    def configs(self, launch: Launch) -> list[Config]:
        (config,) = super().configs(launch)
        (rows, columns), profile = self.tile(launch, config), launch.profile
        # The tiles that one chiplet runs at once then form roughly a square.
        group_m = clamp_to_power_of_two(round((profile.cores / count_chiplets(profile)) ** 0.5), 1, 8)
        # 16x16 instructions draw less power than 32x32 ones, and two of them share one 16-byte read of LDS.
        options = {"matrix_instr_nonkdim": 16, "kpack": 2 if config.meta["BLOCK_K"] >= 64 else 1}
        waves = clamp_to_power_of_two(rows * columns // (32 * profile.warp_size), 1, 8)
        return [
            replace(config.with_meta(GROUP_M=group_m), num_warps=max(waves, 4), num_stages=2, options=options)
        ]

    def arguments(self, launch: Launch, config: Config) -> dict[str, Any]:
        return super().arguments(launch, config) | {"CHIPLETS": count_chiplets(launch.profile)}
