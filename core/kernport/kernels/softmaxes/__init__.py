"""softmax and log_softmax: one module a schedule, each serving both ops in both directions."""
