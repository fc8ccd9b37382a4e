"""The matrix products. Their gradients are made of one another."""
