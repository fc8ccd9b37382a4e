"""Profiles: read from torch_npu, or known by name."""

from typing import Any

import torch

from kernport import DeviceProfile

_MAX_PROGRAMS = 65535
_LARGE_BUFFERS = ("Ascend910_95", "Ascend950")


def read_profile(device: torch.device) -> DeviceProfile:
    import torch_npu  # noqa: F401 - it registers `torch.npu`

    try:
        import triton.backends.ascend.driver
    except ImportError as error:
        raise ImportError(f"an NPU needs triton-ascend: {error}") from error
    npu: Any = vars(torch)["npu"]
    index = npu.current_device() if device.index is None else device.index
    properties = npu.get_device_properties(index)
    # Older releases of torch_npu report no cores, and no release reports the unified buffer.
    cores = getattr(properties, "vector_core_num", 0)
    cores = cores or triton.runtime.driver.active.utils.get_device_properties(index)["num_vectorcore"]
    return _profile(properties.name, properties.name, cores, getattr(properties, "L2_cache_size", 0))


def _profile(name: str, soc: str, vector_cores: int, cache_bytes: int = 0) -> DeviceProfile:
    return DeviceProfile(
        name=name,
        device_type="npu",
        arch=soc,
        cores=vector_cores,
        matrix_cores=max(1, vector_cores // 2),  # a cube core serves two vector cores
        warp_size=1,
        max_threads=1,
        max_grid=(_MAX_PROGRAMS,) * 3,
        max_programs=_MAX_PROGRAMS,
        on_chip_bytes=(256 if soc.startswith(_LARGE_BUFFERS) else 192) * 1024,
        cache_bytes=cache_bytes,
        # For any other mask, its compiler reads the whole tile and selects, and writes the whole tile back.
        any_masks=False,
    )


KNOWN_DEVICES = {"ascend910b": _profile("ascend910b", "Ascend910B2", 48)}
