"""How a kernel is launched: candidate configs, and the limits that they must keep."""
