"""Profiles: read from the device, or known by name."""

from typing import Any

import torch

from kernport import DeviceProfile

_KIB = 1024
_MIB = 1024 * _KIB
_REGISTER_BYTES = 256 * _KIB  # 65,536 registers an SM, on every architecture that Triton supports


def is_nvidia(device: torch.device) -> bool:
    """A ROCm build of torch calls its devices "cuda" too, so the build decides."""
    return device.type == "cuda" and torch.version.cuda is not None and torch.version.hip is None


def read_profile(device: torch.device) -> DeviceProfile:
    properties: Any = torch.cuda.get_device_properties(device)
    return _profile(
        properties.name,
        capability=10 * properties.major + properties.minor,
        cores=properties.multi_processor_count,
        shared_bytes=properties.shared_memory_per_block_optin,
        cache_bytes=properties.L2_cache_size,
    )


def _profile(name: str, *, capability: int, cores: int, shared_bytes: int, cache_bytes: int) -> DeviceProfile:
    return DeviceProfile(
        name=name,
        device_type="cuda",
        arch=f"sm_{capability}",
        cores=cores,
        warp_size=32,
        max_threads=1024,
        on_chip_bytes=_REGISTER_BYTES + shared_bytes,
        register_bytes=_REGISTER_BYTES,
        shared_bytes=shared_bytes,
        cache_bytes=cache_bytes,
        dtypes=_dtypes(capability),
        launch_options=("maxnreg",),
        has_tf32=capability >= 80,
        dots_read_shared=capability // 10 in (9, 10),
    )


def _dtypes(capability: int) -> tuple[torch.dtype, ...]:
    """Triton supports Ampere and newer; an older GPU gets the reference. fp8 came with Ada."""
    float8 = (torch.float8_e4m3fn, torch.float8_e5m2) if capability >= 89 else ()
    return (torch.float32, torch.float16, torch.bfloat16, *float8) if capability >= 80 else ()


KNOWN_DEVICES = {
    "h100": _profile("h100", capability=90, cores=132, shared_bytes=227 * _KIB, cache_bytes=50 * _MIB),
    "a100": _profile("a100", capability=80, cores=108, shared_bytes=163 * _KIB, cache_bytes=40 * _MIB),
    "rtx4090": _profile("rtx4090", capability=89, cores=128, shared_bytes=99 * _KIB, cache_bytes=72 * _MIB),
}
