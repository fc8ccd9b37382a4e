"""kl_div and jsd: one pass each way."""
