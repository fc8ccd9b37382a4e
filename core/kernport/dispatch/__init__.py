"""From a Python call to its plan: autograd, tracing and the warm path."""
