"""Matmul kernels. Every call is a batched GEMM: `a` [batches, M, K] times `b` [batches, K, N]."""
