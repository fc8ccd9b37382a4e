"""The indexing and shape ops. Their gradients call one another."""
