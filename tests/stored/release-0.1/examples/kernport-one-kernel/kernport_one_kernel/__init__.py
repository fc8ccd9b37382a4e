"""Replaces swiglu's forward wherever the CUDA backend runs. All else stays that backend's."""

import kernport


@kernport.hookimpl
def kernport_backend() -> kernport.Backend:
    return kernport.Backend(name="one_kernel", api_version=1, extends="cuda")


@kernport.hookimpl
def kernport_kernels(profile: kernport.DeviceProfile) -> list[kernport.Kernel]:
    return [kernport.Kernel(name="swiglu_even", op="swiglu", code="kernport_one_kernel.swiglu:Even")]
