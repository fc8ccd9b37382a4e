"""The norms that have a statistic and a scale for each channel."""

from kernport.ops.channel_norms.activations import batch_norm, instance_norm
from kernport.ops.channel_norms.weights import weight_norm

__all__ = ["batch_norm", "instance_norm", "weight_norm"]
