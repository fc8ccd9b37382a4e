"""The matmul ops. Their gradients are computed with these same ops."""
