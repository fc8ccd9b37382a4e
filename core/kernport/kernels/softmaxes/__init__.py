"""softmax and log_softmax. Each schedule serves both ops, forward and backward."""
