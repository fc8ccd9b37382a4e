"""Multi-tensor kernels: an optimizer's step and its gradient norm."""
