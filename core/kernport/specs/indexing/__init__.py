"""The indexing and shape ops. Their gradients are made of one another."""
