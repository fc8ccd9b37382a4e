"""Fast Triton kernels under PyTorch ops, with each hardware vendor in a plugin of its own."""

import lazy_loader
import torch

if torch.__version__ < "2.7.0.dev0":  # vendors often ship a pre-release
    raise ImportError(f"Kernport needs torch 2.7 or newer, and this is {torch.__version__}")

__version__ = "0.2.0"

# `__init__.pyi` lists the public names. Each is imported on first use, to keep this import quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Except what hooks into torch on import: the ops for tracers, the scope for checkpoints, and DTensor's rules.
from kernport import integrations, ops  # noqa: E402, F401
