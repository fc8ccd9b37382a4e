"""The reductions. They share one stage schema and one set of kernels."""
