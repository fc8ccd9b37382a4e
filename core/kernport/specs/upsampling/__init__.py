"""Image resampling."""
