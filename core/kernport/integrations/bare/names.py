"""Finds the op that serves an ATen op, from any usual spelling of its name."""

import torch

from kernport.errors import UnknownNameError
from kernport.integrations.bare.routes import route_of

_WITHOUT_AN_OP = {
    "device": "it only allocates, copies or makes a view",
    "decomposition": "PyTorch decomposes it into other ops",
    "missing": "PyTorch has no decomposition of it either",
}


def op_serving(name: str) -> str | None:
    """None if ATen has no such op. A name without an overload stands for any of them."""
    short = name.removeprefix("torch.ops.").removeprefix("aten::").removeprefix("aten.")
    packet_name, _, overload = short.partition(".")
    packet = getattr(torch.ops.aten, packet_name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return None
    overloads = [getattr(packet, each) for each in packet.overloads() if overload in ("", each)]
    # A packet also holds TorchScript's builtins, which the dispatcher does not know.
    routes = [route_of(op) for op in overloads if torch._C._dispatch_has_kernel(op.name())]
    if not routes:
        return None
    if served := next((route.op for route in routes if route.op), None):
        return served
    raise UnknownNameError(f"Kernport has no op for aten::{short}; {_WITHOUT_AN_OP[routes[0].kind]}")
