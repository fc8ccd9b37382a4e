"""What `enable()` does on a device that has no operator library: it serves every ATen op."""

from kernport.integrations.bare.registration import bare_keys, serve
from kernport.integrations.bare.routes import Route, route_of

__all__ = ["Route", "bare_keys", "route_of", "serve"]
