"""kl_div and jsd: one elementwise pass each way. A second launch reduces the forward's partial sums."""
