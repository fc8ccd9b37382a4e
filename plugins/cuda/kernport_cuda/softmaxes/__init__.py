"""softmax and log_softmax along contiguous rows, scheduled for the register file and L2."""
