"""conv2d's kernels: implicit GEMM, and direct convolution for depthwise filters.

Fprop is the forward, dgrad the input's gradient and wgrad the weight's. Dgrad runs on the fprop kernels, with
a transposed `Geometry`.
"""
