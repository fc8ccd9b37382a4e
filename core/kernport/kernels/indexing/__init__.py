"""The indexing and shape ops, on the strided addressing of `kernport.kernels.walks`."""
