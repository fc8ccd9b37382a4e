"""Image resampling. Forward and backward are both gathers into a dense output, so neither has atomics."""
