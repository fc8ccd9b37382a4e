"""kl_div and jsd, between log-probabilities."""

from kernport.ops.divergences.jensen_shannon import jsd
from kernport.ops.divergences.kullback_leibler import kl_div

__all__ = ["jsd", "kl_div"]
