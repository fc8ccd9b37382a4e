"""Adds `kernport.ops.squared_relu`. Every backend that takes the portable kernels runs it."""

import kernport
from kernport_new_op.spec import SPEC


@kernport.hookimpl
def kernport_backend() -> kernport.Backend:
    return kernport.Backend(name="new_op", api_version=1)


@kernport.hookimpl
def kernport_ops() -> list[kernport.OpSpec[..., object]]:
    return [SPEC]
