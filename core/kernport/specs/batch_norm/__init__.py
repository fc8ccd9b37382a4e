"""The norms that have a statistic and a scale for each channel."""
