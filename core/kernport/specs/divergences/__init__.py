"""kl_div and jsd, between log-probabilities."""
