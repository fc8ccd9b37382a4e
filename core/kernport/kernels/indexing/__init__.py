"""Gather, scatter, stream compaction and strided copies, on the addressing of `kernport.kernels.walks`."""
